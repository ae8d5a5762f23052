"""Tensors without memory, for rehearsing a call."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ostinato.backends.replay import rebuilt


def on_meta_device(value: Any) -> Any:
    """With a blank for each tensor, however deep in tuples and lists."""
    if isinstance(value, (tuple, list)):
        return rebuilt(value, [*map(on_meta_device, value)])
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if isinstance(value, Tensor) else value


class QuickBlanks(TorchFunctionMode):
    """PyTorch's own rules for these operations on the meta device import SymPy, which can take seconds."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in ("new_empty", "new_zeros", "empty_like") and args[0].is_meta:
            return torch.empty(*args[1:] or [args[0].shape], dtype=kwargs.get("dtype", args[0].dtype), device="meta")
        if name == "argsort" and args[0].is_meta:
            return torch.empty(args[0].shape, dtype=torch.int64, device="meta")
        if name in ("zero_", "copy_") and args[0].is_meta:
            return args[0]
        return function(*args, **kwargs)
