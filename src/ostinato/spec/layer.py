"""One layer's sizes, and what forward saves for backward."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from ostinato.cells.tracing import trace
from ostinato.spec.sizes import rounded_up
from ostinato.spec.step import HasStep, Step

Precision = Literal["half", "tf32", "exact", "double"]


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
class Layer(HasStep):
    """Everything about a layer that its kernels are compiled for. Batch and length are not part of it."""

    step: Step  # dense
    input_size: int  # 0 if the layer has no input matrix
    directions: int
    dtype: torch.dtype
    precision: Precision
    reverse: bool = False
    stacked: bool = False  # its "directions" are the layers of a stack, which run side by side
    is_fed: bool = False  # as a `FedNetwork`: x is the cell's inputs, and its "directions" are heads that run one way

    def __post_init__(self) -> None:
        trace(self.cell)  # it takes a lock, so it must not first run under the one of Python 3.11's cached_property

    @cached_property
    def output_size(self) -> int:
        """The width of one direction's output."""
        return self.state_sizes[0]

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
