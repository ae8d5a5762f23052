"""Choosing who runs a call: the kernels, the loop or PyTorch's operator."""

import importlib.util
import warnings
from functools import cache
from typing import NamedTuple

import torch

from ostinato.errors import UnsupportedError
from ostinato.internals import allows_tf32
from ostinato.layer import Precision
from ostinato.plan import Device

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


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
    off_gpu = f"the kernels need a GPU (or TRITON_INTERPRET=1), and the input is on {where}"
    if where.type != "cuda" and not (forced and where.type == "cpu"):
        return off_gpu
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    from ostinato.kernels import devices
    from ostinato.kernels.interpreter import INTERPRETING

    if INTERPRETING:
        return devices.INTERPRETER if forced else "Triton's interpreter runs only a forced algorithm"
    if where.type != "cuda":
        return off_gpu
    if torch.version.cuda and torch.cuda.get_device_capability(where) < (8, 0):
        return "the kernels need an NVIDIA GPU from Ampere on"
    try:
        return devices.gpu_facts(where.index)
    except UnsupportedError as error:
        warnings.warn(f"ostinato's kernels are not in use. {error}", stacklevel=1)
        return str(error)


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
