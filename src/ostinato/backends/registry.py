"""Finding the back end for a device. Each is imported when it is first wanted, since its toolchain may be missing."""

import importlib.util
import os
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ostinato.backends.interface import Backend
from ostinato.compat.forking import LOADING_LOCK

ALGORITHMS = ("persistent", "stepwise", "simd")
GPU_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
OFF_GPU = "the kernels need a GPU (or TRITON_INTERPRET=1), and the input is on {}"
NEEDS = {
    "cuda": "Triton, a C compiler, a writable TRITON_CACHE_DIR, and for NVIDIA libcublas.so and cuda-bindings",
    "cpu": "llvmlite, and leave to run generated code",
}
PASSING_CAUSES = ("out of memory", "stream is capturing")  # these must not decide the route for good


def backend_for(where: torch.device, dtype: torch.dtype, algorithm: str, threads: int = 1) -> Backend | str:
    """The one whose kernels serve this algorithm, or why there is none."""
    if where.type == "cpu" and algorithm in ("auto", "simd"):
        make = _ask(_simd_backends, where)
        return make if isinstance(make, str) else make(dtype, threads)
    if algorithm == "simd":
        return f"it runs on a CPU, and the input is on {where}"
    if dtype not in GPU_DTYPES:
        return f"the kernels do not take {dtype}"
    if where.type not in ("cuda", "cpu"):
        return OFF_GPU.format(where)
    backend = _ask(_triton_backend, where)
    is_interpreted = not isinstance(backend, str) and backend.device.platform == "interpreter"
    return "Triton's interpreter runs only a forced algorithm" if is_interpreted and algorithm == "auto" else backend


def _ask(load: Callable[[torch.device], Any], where: torch.device) -> Any:
    with LOADING_LOCK:
        return _loaded(load, where)


@cache
def _loaded(load: Callable[[torch.device], Any], where: torch.device) -> Any:
    """Or why it cannot be."""
    try:
        return load(where)
    except Exception as error:  # the compilers and the driver's bindings share no base class
        if any(cause in str(error) for cause in PASSING_CAUSES):
            raise
        reason = f"the toolchain failed with {type(error).__name__}: {error}"
        if load is _simd_backends or where.type == "cuda":
            warnings.warn(
                f"ostinato's kernels are not in use on {where}. They need {NEEDS[where.type]}, and {reason}",
                stacklevel=1,
            )
        return reason


def _triton_backend(where: torch.device) -> Backend | str:
    if importlib.util.find_spec("triton") is None:
        raise ImportError("Triton is not installed")
    from ostinato.backends.triton.backend import TritonBackend
    from ostinato.backends.triton.runtime import probe

    if probe.INTERPRETING:
        return TritonBackend(probe.INTERPRETER)
    if where.type != "cuda":
        return OFF_GPU.format(where)
    if torch.version.cuda and torch.cuda.get_device_capability(where) < (8, 0):
        return "the kernels need an NVIDIA GPU from Ampere on"
    return TritonBackend(probe.gpu_facts(where.index))


def _simd_backends(where: torch.device) -> Callable[[torch.dtype, int], Backend | str] | str:
    if os.name != "posix":
        return "the CPU kernels need Linux or macOS"
    from ostinato.backends.simd.backend import backends_of_this_cpu

    return backends_of_this_cpu()
