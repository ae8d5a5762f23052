"""A layer with `heads` at its true cost: the heads are independent layers, which run side by side."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ostinato.cells.tracing import trace
from ostinato.compat.internals import dispatch_mode_count
from ostinato.engine.call import Call
from ostinato.engine.linear import linear
from ostinato.spec.network import MAX_HEADS, FedNetwork, Network
from ostinato.spec.step import Step

LEAST_UNITS = 128  # with fewer, the full matrix costs a step no more than a head's does


@cache
def by_heads(network: Network) -> FedNetwork | None:
    """Only a single layer of one direction, whose heads never meet."""
    heads, step = max((own.blocks for own in network.step.products), default=1), network.step
    is_plain = not (network.bidirectional or network.skip_input or network.all_states or step.proj_size or step.inputs)
    if not (is_plain and network.num_layers == 1 and 1 < heads <= MAX_HEADS and step.width >= LEAST_UNITS):
        return None
    own, inputs = Step.usual(step.cell, step.width // heads), step.cell.gates * step.width
    return (
        None
        if trace(step.cell).reduced_words
        else FedNetwork(own, inputs, 1, network.bias, reverse=network.reverse, heads=heads)
    )


def as_heads(
    network: Network, call: Call, x: Tensor, initial: Sequence[Any], weights: Sequence[Tensor]
) -> tuple[Call, Tensor, list[Any], list[Tensor]] | None:
    """The same call, from one that was scheduled for the dense form."""
    own, fed = call.schedule, by_heads(network)
    if not (fed and own.backend.runs_fed_layers and x.numel()) or x.is_meta or dispatch_mode_count():
        return None
    heads, units, batch = fed.heads, fed.hidden_size, call.sequences.batch
    matrix, *others = (weight.unflatten(0, (-1, heads, units)).transpose(0, 1).flatten(1, 2) for weight in weights)
    rows = x.flatten(0, -2)
    if (active := call.sequences.active_rows(x.device)) is not None:
        rows = torch.where(active, rows, 0)  # padding may hold NaN, which a zero gradient does not cancel
    with torch.cuda.device(x.device) if x.is_cuda else nullcontext():
        products = linear(own.backend, rows, matrix.flatten(0, 1)).unflatten(0, x.shape[:-1])
    states = [None if state is None else state.reshape(batch, heads, units).transpose(0, 1) for state in initial]
    by_head = [weight for head in zip(*(kind.contiguous().unbind() for kind in others), strict=True) for weight in head]
    return Call(own.changed(network=fed), call.sequences, (heads, batch)), products, states, by_head


def joined_heads(states: Sequence[Tensor], is_batched: bool) -> list[Tensor]:
    """From [heads, batch, units] to a layer's final states."""
    return [state.transpose(0, 1).flatten(1)[None] if is_batched else state.reshape(1, -1) for state in states]
