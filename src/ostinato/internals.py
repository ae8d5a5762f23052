"""PyTorch's private names, which a new release may move. `frames.py` has Dynamo's."""

import threading
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from ostinato.frames import untraced

autocast_off = torch._C._DisableAutocast
is_any_autocast_on = torch._C._is_any_autocast_enabled
is_jit_tracing = torch._C._is_tracing
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
dispatch_mode_count = torch._C._len_torch_dispatch_stack
dispatch_modes_off = torch._C._DisableTorchDispatch

_SYMBOLIC_MODES = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)

# A dispatch mode saves and restores process-wide flags, so those of two threads must not overlap.
DISPATCH_MODE_LOCK = threading.RLock()


class DispatchMode(TorchDispatchMode):
    """Enter it under `DISPATCH_MODE_LOCK`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping would import Dynamo, which takes seconds


def current_gpu() -> int:
    return torch._C._cuda_getDevice()


def current_stream(gpu: int) -> int:
    return torch._C._cuda_getCurrentRawStream(gpu)


def current_blas_handle() -> int:
    return torch._C._cuda_getCurrentBlasHandle()


def allows_tf32(operation: str) -> bool:
    """For "rnn" or "matmul". It is what `fp32_precision` reads, and the older `allow_tf32` sets it too."""
    return torch._C._get_fp32_precision_getter("cuda", operation) == "tf32"


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag  # Dynamo 2.11 takes is_exporting() for true under torch.compile too


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_in_custom_function() -> bool:
    """An `autograd.Function` turns forward-mode derivatives off while it runs, which `no_grad` does not."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or is_forward_mode()


@untraced
def is_symbolic(x: Any) -> bool:
    """Whether `make_fx` or fake tensors are following the call. They cannot see a launch."""
    if dispatch_mode_count() and any(torch._C._get_dispatch_mode(key) is not None for key in _SYMBOLIC_MODES):
        return True
    return type(x) is FakeTensor


def lacks_memory(tensor: Tensor) -> bool:
    """True of a wrapper subclass and of autograd's symbolic zeros. Their address is null."""
    return tensor._python_dispatch or tensor._is_zerotensor()  # type: ignore[attr-defined]
