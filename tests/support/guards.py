"""Guard bands around buffers, which show stray writes. They hold NaN, so a stray read that is used shows too."""

import functools
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

BAND = 4096  # bytes; a multiple of every alignment that a kernel or cuBLAS looks for
FILLER = 0xFF  # a NaN in every float type, and not the one that a GPU computes
UNINITIALISED = [(torch, "empty"), (torch, "empty_like"), (torch, "empty_strided"), (torch.Tensor, "new_empty")]
FILLED = [
    (torch, "zeros"),
    (torch, "zeros_like"),
    (torch.Tensor, "new_zeros"),
    (torch.Tensor, "new_ones"),
    (torch.Tensor, "clone"),
    (torch.Tensor, "clamp"),
    (torch, "where"),
    (torch, "constant_pad_nd"),
]

_active = []


class Guards:
    """Keeps every buffer alive until `check`, so that no later one can take its place."""

    def __init__(self, device):
        self.device = torch.device(device)
        self.made, self.given = [], []

    def _surround(self, tensor, strides, offset):
        """Move a tensor between two bands, without its values."""
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
        size = 2 * BAND + (offset + span) * tensor.itemsize
        memory = torch.full((size,), FILLER, dtype=torch.uint8, device=tensor.device)
        tensor.set_(memory.untyped_storage(), BAND // tensor.itemsize + offset, tensor.shape, strides)
        return memory

    def adopt(self, tensor, is_filled):
        """In place and unseen by dispatch modes, so that a replay records the allocation that the product made."""
        if tensor.device.type == self.device.type and tensor.numel() and not tensor.requires_grad:
            with torch._C._DisableTorchDispatch():
                values = tensor.detach()
                self.made.append((f"{tensor.dtype} {list(tensor.shape)}", self._surround(tensor, tensor.stride(), 0)))
                if is_filled:
                    tensor.copy_(values)

    def place(self, name, values, strides=None, offset=0):
        """A copy of an input, `offset` elements past an aligned address. Nothing may write to it or around it."""
        tensor = torch.clone(values.detach(), memory_format=torch.contiguous_format)
        memory = self._surround(tensor, strides or tensor.stride(), offset)
        tensor.copy_(values.detach())
        self.given.append((name, memory, torch.clone(memory)))
        return tensor

    def covers(self, tensor):
        return tensor.untyped_storage().data_ptr() in {entry[1].data_ptr() for entry in self.made + self.given}

    def check(self):
        names = [f"{side} a buffer {name}" for name, _ in self.made for side in ("before", "after")]
        names += [f"in or around {name}" for name, _, _ in self.given]
        bands = torch.stack([band for _, memory in self.made for band in (memory[:BAND], memory[-BAND:])])
        flags = [(bands != FILLER).any(1), *((now != before).any()[None] for _, now, before in self.given)]
        touched = [name for name, flag in zip(names, torch.cat(flags).tolist(), strict=True) if flag]
        assert not touched, f"stray writes {', '.join(touched)}"


def _guarding(allocate, is_filled):
    """A replay keeps the function that it was recorded with, so this looks for the guards of the moment."""

    @functools.wraps(allocate)
    def allocate_guarded(*arguments, **options):
        tensor = allocate(*arguments, **options)
        if _active and isinstance(tensor, torch.Tensor):
            _active[-1].adopt(tensor, is_filled)
        return tensor

    return allocate_guarded


@contextmanager
def guarded(device):
    """Guard what is allocated on a device, in any thread, and check the bands on leaving."""
    guards = Guards(device)
    with ExitStack() as stack:
        for owner, name in UNINITIALISED + FILLED:
            guarding = _guarding(getattr(owner, name), (owner, name) in FILLED)
            stack.enter_context(mock.patch.object(owner, name, guarding))
        _active.append(guards)
        stack.callback(_active.pop)
        yield guards
    guards.check()
