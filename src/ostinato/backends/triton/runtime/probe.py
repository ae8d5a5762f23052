"""Finding a device's facts."""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from ostinato.backends import blas
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.mma.teams import MAX_CLUSTER
from ostinato.backends.triton.runtime import interpreter
from ostinato.backends.triton.runtime.constants import Constants
from ostinato.backends.triton.runtime.driver import resident_clusters
from ostinato.backends.triton.runtime.launch import Kernel
from ostinato.cells import LSTM
from ostinato.cells.tracing import trace
from ostinato.compat.threads import FreshThreads

INTERPRETING = bool(interpreter.INTERPRETING)
INTERPRETER = Device.of("interpreter", "cpu", 132, 227 * 1024)


@triton.jit
def _probe(CONSTANTS: tl.constexpr) -> None:
    pass


def gpu_facts(index: int) -> Device:
    """It tries each part of the toolchain, so that a missing one raises here and not in the middle of a call."""
    trace(LSTM)
    with FreshThreads() as pool:  # Triton hashes its own library, and may run a C compiler for its driver
        pool.submit(getattr(triton.runtime.cache, "triton_key", str))
        driver = triton.runtime.driver.active
    with torch.cuda.device(index):
        target, facts = driver.get_current_target(), driver.utils.get_device_properties(index)
        device = Device.of(target.backend, target.arch, facts["multiprocessor_count"], facts["max_shared_mem"])
        kernel = Kernel(_probe, Constants(), device, num_warps=8)
        kernel((0, 1, 1), torch.device("cuda", index))  # an empty grid goes as far as Triton's launcher
        if device.platform == "cuda":
            blas._cublas()
        if not device.has_wgmma:
            return device
        # Clusters cannot span groups of processors, whose sizes differ from chip to chip: only the driver knows.
        probe = kernel.compile(())
        probe.run  # noqa: B018 (reading it loads the kernel)
        counts = tuple(resident_clusters(probe, width, device.shared_bytes) for width in range(1, MAX_CLUSTER + 1))
        return replace(device, resident_clusters=counts)
