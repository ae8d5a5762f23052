"""Finding a device's facts."""

import os
from dataclasses import replace

import torch
import triton
import triton.language as tl

from ostinato.backends import blas
from ostinato.backends.cards import CARDS, EMULATION_VARIABLE, Rates
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.mma.teams import MAX_CLUSTER
from ostinato.backends.triton.rates import H200_RATES, with_rates
from ostinato.backends.triton.runtime import interpreter
from ostinato.backends.triton.runtime.constants import Constants
from ostinato.backends.triton.runtime.driver import build_launcher, resident_clusters
from ostinato.backends.triton.runtime.emulation import emulated
from ostinato.backends.triton.runtime.launch import Kernel
from ostinato.cells import LSTM
from ostinato.cells.tracing import trace
from ostinato.compat.threads import FreshThreads

INTERPRETING = bool(interpreter.INTERPRETING)
INTERPRETER = Device.of("interpreter", "cpu", 132, 227 * 1024)
LAPTOP_GIGABYTES_PER_SECOND = 200.0


@triton.jit
def _probe(CONSTANTS: tl.constexpr) -> None:
    pass


def gpu_facts(index: int) -> Device:
    """It tries each part of the toolchain, so that a missing one raises here and not in the middle of a call."""
    trace(LSTM)
    with torch.cuda.device(index):
        with FreshThreads(2) as pool:  # Triton hashes its own library, and may run a C compiler twice
            pool.submit(getattr(triton.runtime.cache, "triton_key", str))
            driver = triton.runtime.driver.active
            target, facts = driver.get_current_target(), driver.utils.get_device_properties(index)
            device = Device.of(target.backend, target.arch, facts["multiprocessor_count"], facts["max_shared_mem"])
            pool.submit(build_launcher, kernel := Kernel(_probe, Constants(), device, num_warps=8), ())
        kernel((0, 1, 1), torch.device("cuda", index))  # an empty grid goes as far as Triton's launcher
        if device.platform != "cuda":
            return device
        blas._cublas()
        if target.arch >= 90:
            device = replace(device, resident_clusters=_count_clusters(kernel))
    if name := os.environ.get(EMULATION_VARIABLE):
        if name not in CARDS:
            raise ValueError(f"{EMULATION_VARIABLE} is {name!r}, which is none of {', '.join(CARDS)}")
        return emulated(CARDS[name], device)
    return device if device.has_run else with_rates(device, _rates(index, facts))


def _count_clusters(kernel: Kernel) -> tuple[int, ...]:
    """Clusters cannot span groups of processors, whose sizes differ from chip to chip: only the driver knows."""
    probe = kernel.compile(())
    probe.run  # noqa: B018 (reading it loads the kernel)
    return tuple(resident_clusters(probe, width, kernel.device.shared_bytes) for width in range(1, MAX_CLUSTER + 1))


def _rates(index: int, facts: dict[str, int]) -> Rates:
    """The driver gives clocks in kHz, and memory moves data twice a cycle. A GPU that shares the CPU's may give 0."""
    properties = torch.cuda.get_device_properties(index)
    gigabytes_per_second = 2 * facts["mem_clock_rate"] * facts["mem_bus_width"] / 8 / 1e6 or LAPTOP_GIGABYTES_PER_SECOND
    megahertz = facts["sm_clock_rate"] / 1e3 or H200_RATES.megahertz
    return Rates(megahertz, gigabytes_per_second, properties.L2_cache_size, "GeForce" in properties.name)
