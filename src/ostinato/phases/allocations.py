"""Counting the bytes that tensor operations allocate, which on the meta device costs no memory."""

import weakref
from typing import Any

from torch import Tensor
from torch.fx.node import map_aggregate

from ostinato.compat.internals import DispatchMode


class Allocations(DispatchMode):
    """While active, follows every storage that an operation makes on the meta device, until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.live = 0
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        operands = {id(storage) for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if id(storage) not in operands:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _storages(values: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(values, leaves.append)
    return [leaf.untyped_storage() for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_meta]
