"""Zoneout and recurrent dropout, as cells around other cells."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ostinato.cells.definition import Cell, Tensors


@dataclass(frozen=True)
class _Zoneout:
    inner: Cell
    probability: float
    is_random: bool

    def __call__(self, x: Tensors, r: Tensors, state: Tensors, /, **vectors: Tensor) -> Tensors:
        pairs = zip(self.inner(x[: self.inner.gates], r, state, **vectors), state, strict=True)
        if self.is_random:
            return tuple(torch.where(x[-1] == 0, old, new) for new, old in pairs)
        return tuple(self.probability * old + (1 - self.probability) * new for new, old in pairs)


def with_zoneout(cell: Cell, probability: float, training: bool) -> Cell:
    """In training a unit keeps all its states with this probability. In evaluation it takes the expected value."""
    function = _Zoneout(cell, probability, training)
    return replace(cell, name=f"{cell.name} with zoneout", function=function, masks=int(training))


def dropped(h: Tensor, mask: Tensor, probability: float) -> Tensor:
    return torch.where(mask == 0, 0.0, h * (1 / (1 - probability) if probability < 1 else 0.0))


@dataclass(frozen=True)
class _RecurrentDropout:
    inner: Cell
    probability: float

    def __call__(self, x: Tensors, r: Tensors, state: Tensors, /, **vectors: Tensor) -> Tensors:
        _, *others, h, mask = state
        h, *others = self.inner(x, r, (h, *others), **vectors)
        return dropped(h, mask, self.probability), *others, h, mask


def with_recurrent_dropout(cell: Cell, probability: float) -> Cell:
    """Its states are the masked h, which the recurrent weights multiply, the cell's others, h itself, and the mask."""
    name, function = f"{cell.name} with recurrent_dropout", _RecurrentDropout(cell, probability)
    h, mask = cell.states, cell.states + 1
    return replace(cell, name=name, function=function, states=cell.states + 2, output=h, kept_state=mask)
