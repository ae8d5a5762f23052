"""What a cell is."""

import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

from torch import Tensor

Tensors = tuple[Tensor, ...]
Function = Callable[..., Tensors]

RESERVED_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


@dataclass(frozen=True, slots=True)
class Cell:
    """The part of a recurrent layer that follows the products.

    ``function(x, r, state, **vectors)`` returns the new state. ``x[k]`` and ``r[k]`` are gate k's input and recurrent
    products, biases included. The recurrent weights multiply ``state[0]``.
    """

    name: str
    gates: int
    states: int
    function: Function
    vectors: tuple[str, ...] = ()  # learned, with one value a unit
    vector_starts: tuple[float, ...] = ()
    width: int = 3  # the hidden size that it is traced at, which matters only if it reduces across the units
    output: int = 0  # the state that is the layer's output
    kept_state: int = -1  # one that a reset leaves as it is
    masks: int = 0  # extra inputs, which follow the gates in x

    def __post_init__(self) -> None:
        if not all(type(count) is int and count >= 1 for count in (self.gates, self.states)):
            raise ValueError(
                f"cell {self.name!r} needs at least one gate and one state, got gates={self.gates!r}, "
                f"states={self.states!r}"
            )
        for name in self.vectors:
            if not (isinstance(name, str) and name.isidentifier()) or name in RESERVED_NAMES:
                raise ValueError(f"cell {self.name!r} cannot have a vector named {name!r}")
            if self.vectors.count(name) > 1:
                raise ValueError(f"cell {self.name!r} has two vectors named {name!r}")

    def __call__(self, x: Tensors, r: Tensors, state: Tensors, /, **vectors: Tensor) -> Tensors:
        return self.function(x, r, state, **vectors)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # A decorated function cannot be pickled by its name, which now stands for the cell. So the cell goes by it.
        module = getattr(self.function, "__module__", "")
        if getattr(sys.modules.get(module), self.name, None) is self:
            return pkgutil.resolve_name, (f"{module}:{self.name}",)
        return object.__reduce_ex__(self, protocol)

    @property
    def inputs(self) -> int:
        """The length of ``x``."""
        return self.gates + int(self.masks)  # a cell pickled by version 1 has 0.0


def cell(*, gates: int, states: int, vectors: Sequence[str] | Mapping[str, float] = ()) -> Callable[[Function], Cell]:
    """Make ``function(x, r, state, **vectors)`` a cell for `ostinato.Recurrent`.

    `vectors` names learned parameters with one value a unit. They start at one, or at the values of a mapping.
    """
    if isinstance(vectors, str):
        raise TypeError(f"vectors must be a sequence of names or a mapping, got the string {vectors!r}")
    starts = tuple(map(float, vectors.values())) if isinstance(vectors, Mapping) else (1.0,) * len(vectors)

    def define(function: Function) -> Cell:
        name = getattr(function, "__name__", type(function).__name__)
        return Cell(name, gates, states, function, tuple(vectors), starts)

    return define
