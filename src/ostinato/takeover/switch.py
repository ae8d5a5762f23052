"""Registering with PyTorch's dispatcher, and leaving it again."""

import threading
from collections import deque
from functools import partial

import torch

from ostinato.compat.internals import forget_dispatch
from ostinato.takeover.kernels import OPERATORS

# Autocast, tracing and transforms come before these. Inference mode skips autograd, but nothing skips BackendSelect.
# With a kernel for "CPU" itself, export would no longer take the operators apart.
KEYS = ("AutogradCPU", "AutogradCUDA", "BackendSelect")

_lock = threading.Lock()
_libraries: list[torch.library.Library] = []  # dropping one takes its kernels back
# The dispatcher would free them then, though another thread may have looked one up and be waiting for the GIL.
_recent_kernels: deque[object] = deque(maxlen=256 * len(OPERATORS) * len(KEYS))


class Switched:
    """As a context manager, it goes back to how things were."""

    def __init__(self, was_enabled: bool) -> None:
        self.was_enabled = was_enabled

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _switch(self.was_enabled)


def _switch(is_on: bool) -> Switched:
    with _lock:
        was_enabled = bool(_libraries)
        if is_on and not was_enabled:
            library = torch.library.Library("aten", "IMPL")
            for operator, kernel in OPERATORS.items():
                for key in KEYS:
                    library.impl(operator, partial(kernel, operator), key)
                    _recent_kernels.append(torch.library.get_kernel(operator, key))
            _libraries.append(library)
        elif not is_on:
            _libraries.clear()
        for operator in OPERATORS:
            forget_dispatch(operator)
    return Switched(was_enabled)


def enable() -> Switched:
    """Run PyTorch's own RNN operators on Ostinato's kernels, in every thread, until `disable`. No module changes.

    In a `with` statement it lasts for the block.
    """
    return _switch(True)


def disable() -> Switched:
    """Give PyTorch its operators back. In a `with` statement that lasts for the block."""
    return _switch(False)
