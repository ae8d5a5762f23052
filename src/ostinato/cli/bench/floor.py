"""The least time a workload could take: the largest of its arithmetic, its bytes and its chain of steps."""

from dataclasses import dataclass

import torch

from ostinato.backends.registry import backend_for
from ostinato.cli.bench.timing import time_eager
from ostinato.cli.bench.workloads import DTYPES, Workload

# The fastest exchange between blocks measured on an H200: st.async and an mbarrier, in a cluster of four.
EXCHANGE_MICROSECONDS = 0.11
# float16 has TF32's significand, so it can carry such a product; with TF32 off, split operands need three.
PRODUCTS_WITHOUT_TF32 = 3


@dataclass(frozen=True)
class Ceilings:
    teraflops: float
    terabytes_per_second: float
    exchange_microseconds: float = EXCHANGE_MICROSECONDS
    is_cpu: bool = False  # whose floor is the arithmetic alone, since its caches hold much of the rest


@dataclass(frozen=True)
class Floor:
    ms: float
    bound: str


def measure_ceilings() -> Ceilings:
    """The GPU's rates on a large float16 product and a large copy, on random data."""
    side = 8192
    left, right = torch.randn(2, side, side, device="cuda", dtype=torch.float16)
    product_ms = time_eager(lambda: left @ right, seconds=0.03)
    source, target = torch.randn(2, 2**27, device="cuda")
    copy_ms = time_eager(lambda: target.copy_(source), seconds=0.03)
    return Ceilings(2 * side**3 / product_ms / 1e9, 2 * source.nbytes / copy_ms / 1e9)


def measure_cpu_ceilings() -> Ceilings | None:
    """The float32 rate of multiply-adds in registers, on all of PyTorch's threads."""
    backend = backend_for(torch.device("cpu"), torch.float32, "simd", torch.get_num_threads())
    if isinstance(backend, str) or not (peak := backend.peak_call()):
        return None
    call, operations = peak
    return Ceilings(operations / min(time_eager(call, seconds=0.03) for _ in range(3)) / 1e9, 0.0, 0.0, is_cpu=True)


def floor_of(workload: Workload, ceilings: Ceilings, *, training: bool) -> Floor:
    operations = 2 * workload.positions * workload.matrix_elements
    if ceilings.is_cpu:
        factor = (3 if training else 1) * (2 if workload.dtype == "float64" else 1)
        return Floor(factor * operations / ceilings.teraflops / 1e9, "arithmetic")
    if workload.dtype == "float32" and not workload.tf32:
        operations *= PRODUCTS_WITHOUT_TF32
    elements = workload.positions * (workload.input + workload.output_width) + workload.matrix_elements
    # Layers can overlap a step apart, unless each must wait for the reverse direction of the one below.
    chain = workload.steps * workload.layers if workload.bidirectional else workload.steps + workload.layers - 1
    if training:  # each product has two gradients; each tensor has one; the chain is walked back
        operations, elements, chain = 3 * operations, 2 * elements, 2 * chain
    times = {
        "arithmetic": operations / ceilings.teraflops / 1e9,
        "bytes": elements * DTYPES[workload.dtype].itemsize / ceilings.terabytes_per_second / 1e9,
        "steps": chain * ceilings.exchange_microseconds / 1e3,
    }
    bound = max(times, key=times.__getitem__)
    return Floor(times[bound], bound)
