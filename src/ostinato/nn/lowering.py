"""From a network to its dense form and back, as differentiable operations around the engine's call.

Dynamo traces this file, so what it needs to know of a network comes as plain values.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ostinato.cells.regularisers import dropped
from ostinato.spec.network import Network

# For each weight of the dense form: its place among the network's own or -1, its blocks, its gates and its shape.
Sources = tuple[tuple[int, int, int, tuple[int, ...]], ...]


@cache
def sources_of(network: Network) -> Sources:
    places = {key: place for place, key in enumerate(network.weight_keys)}
    blocks = {product.weight: product.blocks for product in network.step.products}
    return tuple(
        (places.get(key, -1), blocks.get(key.kind, 1), network.cell.gates, network.dense.weight_shape(key))
        for key in network.dense.weight_keys
    )


def dense_weights(weights: Sequence[Tensor], sources: Sources, like: Tensor) -> list[Tensor]:
    return [
        like.new_zeros(shape) if place < 0 else _block_diagonal(weights[place], gates, blocks)
        for place, blocks, gates, shape in sources
    ]


def _block_diagonal(weight: Tensor, gates: int, blocks: int) -> Tensor:
    if blocks == 1:
        return weight
    columns, is_own = weight.shape[1], torch.eye(blocks, dtype=torch.bool, device=weight.device)[:, None, :, None]
    return torch.where(is_own, weight.reshape(gates, blocks, -1, 1, columns), 0).reshape(-1, blocks * columns)


def with_mask_states(initial: Sequence[Any], shape: Sequence[int], x: Tensor, probability: float) -> list[Any]:
    """Draw the masks of recurrent dropout, and lay the states out as `with_recurrent_dropout` has them."""
    h, *others = initial
    mask = (torch.rand(shape, dtype=torch.float32, device=x.device) >= probability).to(x.dtype)
    return [None if h is None else dropped(h, mask, probability), *others, h, mask]


def without_mask_states(states: Sequence[Tensor]) -> list[Tensor]:
    return [states[-2], *states[1:-2]]


def by_step(history: Tensor, directions: int, batch_major: bool) -> Tensor:
    """From the engine's [layers, *rows, directions * width] to [steps, layers * directions, batch, width]."""
    history = history.transpose(1, 2) if batch_major else history
    return (
        history.unflatten(-1, (directions, history.shape[-1] // directions)).movedim(-2, 1).movedim(2, 0).flatten(1, 2)
    )
