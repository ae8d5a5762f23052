"""Finding a device's facts."""

from functools import cache
from importlib import import_module

import torch
import triton
import triton.language as tl

from ostinato import matmul
from ostinato.cells import LSTM
from ostinato.cells.tracing import trace
from ostinato.kernels.clusters import resident_clusters
from ostinato.kernels.constants import Constants
from ostinato.kernels.launch import Kernel
from ostinato.plan import Device
from ostinato.plan.teams import MAX_CLUSTER

INTERPRETER = Device("interpreter", "cpu", processors=132, shared_bytes=227 * 1024)


@triton.jit
def _probe(CONSTANTS: tl.constexpr) -> None:
    pass


@cache
def gpu_facts(index: int) -> Device:
    """It tries each part of the toolchain, so that a missing one raises here and not in the middle of a call."""
    import_module("ostinato.kernels.scans")
    trace(LSTM)
    with torch.cuda.device(index):
        target = triton.runtime.driver.active.get_current_target()
        properties = triton.runtime.driver.active.utils.get_device_properties(index)
        device = Device(target.backend, target.arch, properties["multiprocessor_count"], properties["max_shared_mem"])
        kernel = Kernel(_probe, Constants(), device, num_warps=8)
        kernel((0, 1, 1), torch.device("cuda", index))  # an empty grid goes as far as Triton's launcher
        if device.backend == "cuda":
            matmul._cublas()
        if device.arch != 90:
            return device
        # Clusters cannot span groups of processors, whose sizes differ from chip to chip: only the driver knows.
        probe = kernel.compile(())
        probe.run  # noqa: B018 (reading it loads the kernel)
        counts = tuple(resident_clusters(probe, width, device.shared_bytes) for width in range(1, MAX_CLUSTER + 1))
        return device._replace(resident_clusters=counts)
