"""Choosing who runs a call: the kernels, the loop or PyTorch's operator."""

import importlib.util
import threading
import warnings
from functools import cache
from typing import NamedTuple

import torch

from ostinato.errors import UnsupportedError
from ostinato.internals import allows_tf32
from ostinato.layer import Precision
from ostinato.plan import Device

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
OFF_GPU = "the kernels need a GPU (or TRITON_INTERPRET=1), and the input is on {}"
NEEDS = "They need Triton, a C compiler, a writable TRITON_CACHE_DIR, and for NVIDIA libcublas.so and cuda-bindings"
PASSING_CAUSES = ("out of memory", "stream is capturing")  # these must not decide the route for good

_ASKING = threading.Lock()


class Route(NamedTuple):
    """Who runs a call: "native", "loop", or the "kernels" on a device."""

    kind: str
    reason: str
    device: Device | None = None
    is_forced: bool = False


def precision_of(dtype: torch.dtype, where: torch.device) -> Precision:
    if dtype.itemsize == 2:
        return "half"
    return "tf32" if dtype == torch.float32 and where.type == "cuda" and allows_tf32("rnn") else "exact"


def _kernel_device(where: torch.device, dtype: torch.dtype, forced: bool) -> Device | str:
    """The device's facts, or why the kernels cannot run."""
    if dtype not in KERNEL_DTYPES:
        return f"the kernels do not take {dtype}"
    if where.type != "cuda" and not (forced and where.type == "cpu"):
        return OFF_GPU.format(where)
    with _ASKING:
        device = _ask_toolchain(where)
    if isinstance(device, Device) and device.backend == "interpreter" and not forced:
        return "Triton's interpreter runs only a forced algorithm"
    return device


@cache
def _ask_toolchain(where: torch.device) -> Device | str:
    try:
        if importlib.util.find_spec("triton") is None:
            raise ImportError("Triton is not installed")
        from ostinato.kernels import devices
        from ostinato.kernels.interpreter import INTERPRETING

        if INTERPRETING:
            return devices.INTERPRETER
        if where.type != "cuda":
            return OFF_GPU.format(where)
        if torch.version.cuda and torch.cuda.get_device_capability(where) < (8, 0):
            return "the kernels need an NVIDIA GPU from Ampere on"
        return devices.gpu_facts(where.index)
    except Exception as error:  # Triton, its compilers and the driver's bindings share no base class
        if any(cause in str(error) for cause in PASSING_CAUSES):
            raise
        reason = f"the toolchain failed with {type(error).__name__}: {error}"
        if where.type == "cuda":
            warnings.warn(f"ostinato's kernels are not in use on {where}. {NEEDS}, and {reason}", stacklevel=1)
        return reason


@cache
def route(name: str, where: torch.device, dtype: torch.dtype, native_obstacle: str) -> Route:
    """`native_obstacle` says what PyTorch's operator cannot express about the call, if anything."""
    if name == "native" and native_obstacle:
        raise UnsupportedError(
            f'algorithm "native" cannot serve this call: PyTorch\'s operator has no {native_obstacle}'
        )
    if name in ("native", "loop"):
        return Route(name, "forced", is_forced=True)
    is_forced = name != "auto"
    device = _kernel_device(where, dtype, is_forced)
    if isinstance(device, Device):
        return Route("kernels", "forced" if is_forced else "the fastest plan by prediction", device, is_forced)
    if is_forced:
        raise UnsupportedError(f'algorithm "{name}" cannot serve this call: {device}')
    if native_obstacle:
        return Route("loop", f"{device}, and PyTorch's operator has no {native_obstacle}")
    return Route("native", device)
