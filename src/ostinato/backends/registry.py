"""Finding the back end for a device. Each is imported when it is first wanted, since its toolchain may be missing."""

import importlib.util
import threading
import warnings
from functools import cache

import torch

from ostinato.backends.interface import Backend

ALGORITHMS = ("persistent", "stepwise")
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
OFF_GPU = "the kernels need a GPU (or TRITON_INTERPRET=1), and the input is on {}"
NEEDS = "They need Triton, a C compiler, a writable TRITON_CACHE_DIR, and for NVIDIA libcublas.so and cuda-bindings"
PASSING_CAUSES = ("out of memory", "stream is capturing")  # these must not decide the route for good

_ASKING = threading.Lock()


def backend_for(where: torch.device, dtype: torch.dtype, algorithm: str) -> Backend | str:
    """The one whose kernels serve this algorithm, or why there is none."""
    if dtype not in KERNEL_DTYPES:
        return f"the kernels do not take {dtype}"
    if where.type != "cuda" and (algorithm == "auto" or where.type != "cpu"):
        return OFF_GPU.format(where)
    with _ASKING:
        backend, is_interpreted = _triton_backend(where)
    return "Triton's interpreter runs only a forced algorithm" if is_interpreted and algorithm == "auto" else backend


@cache
def _triton_backend(where: torch.device) -> tuple[Backend | str, bool]:
    """Or why there is none, and whether it is the interpreter."""
    try:
        if importlib.util.find_spec("triton") is None:
            raise ImportError("Triton is not installed")
        from ostinato.backends.triton.backend import TritonBackend
        from ostinato.backends.triton.runtime import probe

        if probe.INTERPRETING:
            return TritonBackend(probe.INTERPRETER), True
        if where.type != "cuda":
            return OFF_GPU.format(where), False
        if torch.version.cuda and torch.cuda.get_device_capability(where) < (8, 0):
            return "the kernels need an NVIDIA GPU from Ampere on", False
        return TritonBackend(probe.gpu_facts(where.index)), False
    except Exception as error:  # Triton, its compilers and the driver's bindings share no base class
        if any(cause in str(error) for cause in PASSING_CAUSES):
            raise
        reason = f"the toolchain failed with {type(error).__name__}: {error}"
        if where.type == "cuda":
            warnings.warn(f"ostinato's kernels are not in use on {where}. {NEEDS}, and {reason}", stacklevel=1)
        return reason, False
