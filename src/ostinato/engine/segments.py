"""`lengths`, `resets` and `reverse` for PyTorch's operator, which knows only packed batches.

Each run of steps between resets is a segment, and becomes a sequence of its own:

    sequence 0   a a a b b .          step 0   c a b
    sequence 1   c c c c c c    ->    step 1   c a b
                                      step 2   c a      and so on
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ostinato.spec.network import Network
from ostinato.spec.sequences import Sequences


class Segments(NamedTuple):
    batch_sizes: Tensor  # on the CPU
    rows: Tensor  # of the caller's data, in packed order
    entering: Tensor  # [directions, segments]: the sequence whose initial states each gets, or one past the last
    leaving: Tensor  # [directions, batch]: the segment that has each one's final states; empty ones count on from there

    def run(self, operator: Callable[..., Any], x: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        """`operator(data, batch_sizes, states)` as a function of padded data."""
        data = x.flatten(0, -2)
        initial = [_picked(state, torch.zeros_like(state[:, :1]), self.entering) for state in states]
        packed, *final = operator(data.index_select(0, self.rows), self.batch_sizes, initial)
        y = packed.new_zeros(*x.shape[:-1], packed.shape[-1])
        y.flatten(0, -2).index_copy_(0, self.rows, packed)
        return [y, *(_picked(own, state, self.leaving) for own, state in zip(final, states, strict=True))]


def _picked(states: Tensor, further: Tensor, indices: Tensor) -> Tensor:
    """Of [layers * directions, sequences, width], with each direction's own indices."""
    joined = torch.cat([states, further], 1)
    return joined.gather(1, indices.repeat(len(joined) // len(indices), 1)[..., None].expand(-1, -1, joined.shape[-1]))


def needs_segments(network: Network, sequences: Sequences) -> bool:
    has_empty = bool(sequences.host_offsets) and sequences.host_offsets[1] < sequences.batch
    return network.reverse or sequences.lengths is not None or sequences.resets is not None or has_empty


def segments_of(network: Network, sequences: Sequences, where: torch.device) -> Segments | None:
    """This waits for masks that lie on a GPU. None if it may not, or if every sequence is empty."""
    if where.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None
    grid, is_active = _row_grid(sequences)
    if not len(rows := grid[is_active]):
        return None
    is_reset = torch.zeros_like(is_active) if sequences.resets is None else sequences.resets.cpu().flatten()[grid]
    starts = is_reset.index_fill(1, grid.new_zeros(1), True)[is_active]
    segment = starts.cumsum(0) - 1
    lengths = segment.bincount()
    rank = lengths.argsort(descending=True, stable=True).argsort()
    step = _range(len(rows)) - (lengths.cumsum(0) - lengths)[segment]
    step = lengths[segment] - 1 - step if network.reverse else step
    batch_sizes = step.bincount()
    packed_rows = torch.empty_like(rows).index_put_(
        ((batch_sizes.cumsum(0) - batch_sizes)[step] + rank[segment],), rows
    )

    counts, batch = is_active.sum(1), sequences.batch
    filled, ends = counts.nonzero().flatten(), counts.cumsum(0)
    first, last = (rank[segment[own[filled]]] for own in (ends - counts, ends - 1))
    entering = grid.new_full((network.directions, len(lengths)), batch)
    leaving = (len(lengths) + _range(batch)).repeat(network.directions, 1)
    for direction in range(network.directions):
        if direction or network.reverse:
            entering[direction, last], leaving[direction, filled] = filled, first
        else:
            entering[direction, first], leaving[direction, filled] = (
                filled.masked_fill(is_reset[filled, 0], batch),
                last,
            )
    return Segments(batch_sizes, *(indices.to(where) for indices in (packed_rows, entering, leaving)))


def _range(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _row_grid(sequences: Sequences) -> tuple[Tensor, Tensor]:
    """[batch, steps]: the rows, and which of them are no padding."""
    step, sequence = _range(sequences.steps), _range(sequences.batch)[:, None]
    if sequences.host_offsets:
        offsets = torch.frombuffer(sequences.host_offsets, dtype=torch.int64)
        return offsets[:-1] + sequence, sequence < offsets.diff()
    grid = step * sequences.step_stride + sequence * sequences.batch_stride
    return grid, grid >= 0 if sequences.lengths is None else step < sequences.lengths.cpu()[:, None]
