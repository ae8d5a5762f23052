"""Cutting a call into the pieces that backward rebuilds under `ostinato.recompute`.

A sweep is a part of the network that runs one way in time, so that its pieces follow each other. A level is the sweeps
that read the same input, which is kept whole.

    one way     level 0    all layers:        0 -> 1 -> 2 -> 3     an arrow is a kept state
    two ways    level n    layer n, forward:  0 -> 1 -> 2 -> 3
                           layer n, reverse:  0 <- 1 <- 2 <- 3
"""

from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from math import isqrt, prod
from typing import NamedTuple

import torch
from torch import Tensor

from ostinato.backends.interface import Backend
from ostinato.backends.problem import FEW_STEPS
from ostinato.engine.call import Call
from ostinato.engine.saving import result_shapes
from ostinato.engine.schedule import Schedule
from ostinato.spec.network import Network
from ostinato.spec.sequences import Sequences, Span, restarts_of
from ostinato.spec.sizes import rounded_up


def spans_for(steps: int, interval: int, backend: Backend, saved: int, held: int) -> list[Span]:
    """`saved` is the bytes that a step saves for backward, and `held` those of the call that no cut makes smaller."""
    if interval:
        firsts = range(0, steps, interval)
    else:
        # Below the square root, the kept states would outgrow a piece. Multiples of four keep float32 pieces aligned.
        interval = rounded_up(max(max(backend.least_piece_bytes, held // 2) // max(saved, 1), isqrt(steps)), 4)
        firsts = range(0, max(steps - FEW_STEPS, 1), interval)  # a shorter tail would compile kernels of its own
    return [Span(first, end - first) for first, end in pairwise((*firsts, steps))]


def lengths_in(span: Span, lengths: Tensor | None) -> Tensor | None:
    return None if lengths is None else (lengths - span.first).clamp(0, span.steps)


def restarts_before(spans: list[Span], resets: Tensor | None, lengths: Tensor | None, reverse: bool) -> list:
    """For each span, the sequences that restart as they enter it, by a mark that lies outside it. Time comes first."""
    if resets is None or not reverse:
        return [None] * len(spans)
    restarts = restarts_of(resets, lengths, True)
    return [restarts[span.first + span.steps - 1] for span in spans]


class Sweep(NamedTuple):
    network: Network
    spans: list[Span]
    layer: int = 0  # this and what follows are its place in the whole network
    direction: int = 0
    weights: slice = slice(None)
    slots: slice = slice(None)  # of the states

    @property
    def columns(self) -> slice:
        """Of its level's output."""
        return slice(self.direction * self.network.output_size, (self.direction + 1) * self.network.output_size)


@lru_cache(maxsize=4096)
def levels_of(schedule: Schedule) -> list[list[Sweep]]:
    network = schedule.network
    if network.all_states:  # the histories are as large as what a cut would save, and hold no final state
        return [[Sweep(network, [Span(0, schedule.steps)])]]
    if not network.bidirectional:
        return [[Sweep(network, _spans_of(network, schedule))]]
    levels: list[list[Sweep]] = []
    first_weight = 0
    for layer, kinds in enumerate(network.weight_kinds):
        alone = replace(network, num_layers=1)
        alone = replace(alone, input_size=network.output_size, skip_input=False) if layer else alone
        is_cut = len(_spans_of(alone, schedule)) > 1
        parts = [replace(alone, bidirectional=False, reverse=own) for own in (False, True)] if is_cut else [alone]
        levels.append([])
        for direction, part in enumerate(parts):
            weights = slice(first_weight, first_weight := first_weight + part.directions * len(kinds))
            slots = slice(2 * layer + direction, 2 * layer + direction + part.directions)
            levels[-1].append(Sweep(part, _spans_of(part, schedule), layer, direction, weights, slots))
    return levels


def _spans_of(network: Network, schedule: Schedule) -> list[Span]:
    size, batch = schedule.dtype.itemsize, schedule.batch
    saved = sum(map(prod, result_shapes(network, (batch,), (), schedule.dtype)[1]))
    held = schedule.steps * batch * network.output_size + 2 * sum(map(prod, network.weight_shapes.values()))
    return spans_for(schedule.steps, schedule.choice.interval or 0, schedule.backend, saved * size, held * size)


class Piece(NamedTuple):
    call: Call  # for training
    axis: int
    start: int
    length: int
    restarts: Tensor | None

    def of(self, data: Tensor) -> Tensor:
        """A view of data that has the shape of `Sequences.grid`, and then a width."""
        return data.narrow(self.axis, self.start, self.length)

    def entered(self, states: list[Tensor]) -> list[Tensor]:
        """The states as it starts from them, or their gradients before that."""
        if self.restarts is None:
            return states
        kept = self.call.schedule.network.cell.kept_state
        return [own if at == kept else torch.where(self.restarts[:, None], 0, own) for at, own in enumerate(states)]


def pieces_of(call: Call, sweep: Sweep) -> list[Piece]:
    """In the order of the forward pass."""
    whole, network, axis = call.sequences, sweep.network, int(call.sequences.batch_major)
    resets = None if whole.resets is None else whole.resets.view(whole.grid)
    by_time = resets.T if resets is not None and axis else resets
    restarts = restarts_before(sweep.spans, by_time, whole.lengths, network.reverse)
    state_shape, pieces = (network.num_layers * network.directions, whole.batch), []
    for span, own_restarts in zip(sweep.spans, restarts, strict=True):
        if whole.offsets is None:
            own_resets = None if resets is None else resets.narrow(axis, *span).contiguous()
            lengths, (start, length) = lengths_in(span, whole.lengths), span
            sequences = Sequences.padded(span.steps, whole.batch, whole.batch_major, lengths, own_resets)
        else:
            sizes = [end - first for first, end in pairwise(whole.host_offsets[span.first :][: span.steps + 1])]
            sequences = Sequences.packed(sizes, whole.caller_rows, whole.offsets.device, whole.batch)
            start, length, *_ = whole.rows_in(span)
        schedule = call.schedule.changed(
            network=network, steps=span.steps, choice=call.schedule.choice.saving_all, variant=(resets is None, False)
        )
        masks = call.masks and call.masks.of_piece(sequences, span.first, sweep.layer, sweep.direction)
        own = Call(schedule, sequences, state_shape, call.dropout, masks=masks)
        pieces.append(Piece(own, axis, start, length, own_restarts))
    return pieces[::-1] if network.reverse else pieces
