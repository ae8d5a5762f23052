"""What the engine and a scan agree on: one layer's sizes, its tensors, and what forward saves for backward."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ostinato.cells import Cell
from ostinato.cells.tracing import trace
from ostinato.network import Weights
from ostinato.sequences import Sequences, Span

Precision = Literal["half", "tf32", "exact"]
SECTION_ALIGNMENT = 8  # elements; cuBLAS's fast kernels want 16 bytes


def rounded_up(width: int, multiple: int = SECTION_ALIGNMENT) -> int:
    return -(-width // multiple) * multiple


class RecordLayout(NamedTuple):
    """Columns of a layer's record, a tensor [rows, directions, pitch] that forward writes for backward.

    It starts with the cell's pre-activation slots (not the gates: a rounded gate near 1 has lost its slope).
    Gradients use the same first `gradient_pitch` columns, so backward may write them over the record.
    """

    projected: int  # the projection's result
    gradient_pitch: int
    states: tuple[int, ...]  # each state as it entered the step
    unprojected: int  # the projection's operand
    statistics: int  # of a cell that reduces, as float32 whatever the record's dtype
    pitch: int


@dataclass(frozen=True)
class Layer:
    """Everything about a layer that its kernels are compiled for. Batch and length are not part of it."""

    cell: Cell
    input_size: int  # 0 if the layer has no input matrix
    hidden_size: int
    proj_size: int
    directions: int
    dtype: torch.dtype
    precision: Precision
    reverse: bool = False
    stacked: bool = False  # its "directions" are the layers of a stack, which run side by side

    def __post_init__(self) -> None:
        trace(self.cell)  # it takes a lock, so it must not first run under the one of Python 3.11's cached_property

    @cached_property
    def output_size(self) -> int:
        """The width of one direction's output."""
        return self.proj_size or self.hidden_size

    @cached_property
    def gate_size(self) -> int:
        return self.cell.gates * self.hidden_size

    def record_pitch(self, saves: bool) -> int:
        """A record that saves nothing holds only the input products and the cell's mask."""
        return self.record.pitch if saves else rounded_up(self.cell.inputs * self.hidden_size)

    @cached_property
    def summed_sizes(self) -> tuple[int, ...]:
        """Of the gradients that a backward scan sums itself: both biases', and then each vector's."""
        return (self.gate_size,) * 2 + (self.hidden_size,) * len(self.cell.vectors)

    @cached_property
    def statistics_size(self) -> int:
        """In elements of the layer's dtype."""
        return len(trace(self.cell).statistics) * (2 if self.dtype.itemsize == 2 else 1)

    @cached_property
    def record(self) -> RecordLayout:
        projected = rounded_up(trace(self.cell).slots * self.hidden_size)
        output = projected + rounded_up(self.proj_size)
        memory = output + rounded_up(self.output_size)
        hidden = rounded_up(self.hidden_size)
        unprojected = memory + (self.cell.states - 1) * hidden
        statistics = unprojected + (hidden if self.proj_size else 0)
        pitch = statistics + rounded_up(self.statistics_size)
        states = (output, *range(memory, unprojected, hidden))
        return RecordLayout(projected, output, states, unprojected, statistics, pitch)


class Sweep(NamedTuple):
    """The tensors of one pass over one layer. All are contiguous, and an absent one stands for zeros.

    A stacked layer has a tuple of outputs, records and gradients, with one for each of its layers.
    """

    sequences: Sequences
    weights: Sequence[Weights]  # one for each direction
    first_slot: int  # the layer's first index in the state tensors, which are [layers * directions, batch, width]
    entering: Sequence[Tensor | None]  # read: initial states; in backward, gradients of the final states
    leaving: Sequence[Tensor | None] = ()  # written: final states; in backward, gradients of the initial states
    output: Any = None  # y, written; in backward, its gradient, read
    record: Any = None  # holds the input products on entry to a forward scan that does not make them itself
    x: Tensor | None = None  # forward only
    saves: bool = False  # forward only: whether to fill the record
    gradients: Any = None  # backward only: written, laid out as the start of the record
    histories: tuple[Tensor | None, ...] | None = None  # each state after every step, laid out and used as `output` is
    mask: Tensor | None = None  # forward only: [rows, directions, hidden], for a cell with noise
    # For a stacked layer, the leading layer's steps in each round, counted in the order of the pass. Each other layer
    # is one span behind the one that feeds it. Asking for the next span queues the work that comes between rounds.
    rounds: Iterable[Span] | None = None

    @property
    def spans(self) -> Iterable[Span]:
        return self.rounds or (Span(0, self.sequences.steps),)


class Scan(ABC):
    """One way to run the time loop of a layer in one pass, forward or backward."""

    fuses_input: bool = False  # whether it multiplies x by the input weights itself

    @abstractmethod
    def __call__(self, sweep: Sweep) -> Tensor | None:
        """Run. Backward returns [parts, directions, sum of `summed_sizes`], if there are biases or vectors."""
