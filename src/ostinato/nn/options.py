"""Heads and recurrent dropout, as differentiable operations around the engine's call. Dynamo traces this file."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato.cells.regularisers import dropped


def with_full_matrices(weights: Sequence[Tensor], names: Iterable[str], heads: int) -> list[Tensor]:
    """Spread each recurrent matrix, [gates * hidden, width / heads], into one that is block-diagonal in every gate."""
    named = dict(zip(names, weights, strict=True))
    return [
        _block_diagonal(weight, heads, named.get("weight_hr_l0"))
        if heads > 1 and name.rsplit("_l", 1)[0] == "weight_hh"
        else weight
        for name, weight in named.items()
    ]


def _block_diagonal(weight: Tensor, heads: int, projection: Tensor | None) -> Tensor:
    columns = weight.shape[1]
    rows = columns if projection is None else projection.shape[1] // heads
    is_own = torch.eye(heads, dtype=torch.bool, device=weight.device)[:, None, :, None]
    return torch.where(is_own, weight.reshape(-1, heads, rows, 1, columns), 0).reshape(-1, heads * columns)


def with_dropout_states(initial: Sequence[Any], shape: Sequence[int], x: Tensor, probability: float) -> list[Any]:
    """Draw the masks, and lay the states out as `with_recurrent_dropout` has them."""
    h, *others = initial
    mask = (torch.rand(shape, dtype=torch.float32, device=x.device) >= probability).to(x.dtype)
    return [None if h is None else dropped(h, mask, probability), *others, h, mask]


def without_dropout_states(states: Sequence[Tensor]) -> list[Tensor]:
    return [states[-2], *states[1:-2]]


def by_step(history: Tensor, directions: int, batch_major: bool) -> Tensor:
    """From the engine's [layers, *rows, directions * width] to [steps, layers * directions, batch, width]."""
    history = history.transpose(1, 2) if batch_major else history
    return (
        history.unflatten(-1, (directions, history.shape[-1] // directions)).movedim(-2, 1).movedim(2, 0).flatten(1, 2)
    )
