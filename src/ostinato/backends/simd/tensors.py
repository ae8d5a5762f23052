"""Handing tensors to a kernel."""

import ctypes
import mmap
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ostinato.backends.replay import bind_addresses
from ostinato.backends.simd.cpu import LINE_BYTES
from ostinato.backends.simd.threads import STACK_BYTES
from ostinato.errors import UnsupportedError
from ostinato.spec.sizes import rounded_up

HUGE_PAGE_BYTES = 2**21
MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux has it

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def _ask_for_huge_pages(address: int, size: int) -> None:
    """Fresh memory faults once a page, which with small pages can take longer than the kernel does."""
    skipped = -address % mmap.PAGESIZE
    _madvise(address + skipped, size - skipped & -mmap.PAGESIZE, MADV_HUGEPAGE)


def launch(
    run: Callable[..., Any], like: Tensor, workspace_bytes: int, tensors: Sequence[Any], fresh: Sequence[Any] = ()
) -> None:
    """Call `run` with the addresses of a new workspace and of the tensors. The `fresh` ones are yet to be written."""
    workspace = like.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes > STACK_BYTES else None
    if like.is_meta:
        return
    for tensor in tensors:
        if tensor is not None and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize:
            raise UnsupportedError(f"the kernels cannot read a {type(tensor).__name__} that has no memory of its own")
    for tensor in (workspace, *fresh):
        if MADV_HUGEPAGE and tensor is not None and tensor.nbytes >= 2 * HUGE_PAGE_BYTES:
            bind_addresses(_ask_for_huge_pages, (tensor, tensor.nbytes))()
    bind_addresses(run, tuple(0 if tensor is None else tensor for tensor in (workspace, *tensors)))()


def with_retry(run: Callable[..., int], alone: Callable[[], tuple[Callable[..., Any], int]]) -> Callable[..., None]:
    """If there are too few threads for teams, `alone` gives a launch without them and the bytes of its workspace."""

    def run_or_retry(workspace: int, *addresses: int) -> None:
        if run(workspace, *addresses):
            again, size = alone()
            larger = torch.empty(size, dtype=torch.uint8, device="cpu")
            again(larger.data_ptr(), *addresses)

    return run_or_retry


def laid_out(elements: dict[str, int], itemsize: int, total: str) -> dict[str, int]:
    """Each buffer's offset in bytes, in lines of its own, and under one more name their end."""
    offsets = accumulate((rounded_up(count * itemsize, LINE_BYTES) for count in elements.values()), initial=0)
    return dict(zip((*elements, total), offsets, strict=True))
