"""Giving a step other tensors than those that it holds, wherever it holds them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ostinato.scan.graph import mapped


class Substitution(TorchFunctionMode):
    def __init__(self, originals: Sequence[Tensor], substitutes: Sequence[Tensor]) -> None:
        super().__init__()
        self.substitutes = dict(zip(originals, substitutes, strict=True))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(func, *mapped((tuple(args), kwargs or {}), lambda own: self.substitutes.get(own, own), Tensor))

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)
