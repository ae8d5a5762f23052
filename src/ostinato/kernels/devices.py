"""Finding a device's facts."""

from functools import cache
from subprocess import CalledProcessError

import torch
import triton
import triton.language as tl

from ostinato.errors import UnsupportedError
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
    try:
        return _ask_triton(index)
    except (OSError, CalledProcessError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "C compiler" not in str(error):
            raise
        raise UnsupportedError(f"Triton needs a C compiler and a writable TRITON_CACHE_DIR: {error}") from error


def _ask_triton(index: int) -> Device:
    with torch.cuda.device(index):
        target = triton.runtime.driver.active.get_current_target()
        properties = triton.runtime.driver.active.utils.get_device_properties(index)
        device = Device(target.backend, target.arch, properties["multiprocessor_count"], properties["max_shared_mem"])
        if device.arch != 90:
            return device
        # Clusters cannot span groups of processors, whose sizes differ from chip to chip: only the driver knows.
        probe = Kernel(_probe, Constants(), device, num_warps=8).compile(())
        probe._init_handles()
        counts = tuple(resident_clusters(probe, width, device.shared_bytes) for width in range(1, MAX_CLUSTER + 1))
        return device._replace(resident_clusters=counts)
