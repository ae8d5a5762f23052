"""A stage as a kernel sees it: compile-time facts and run-time arguments. And the scan that has stages."""

from abc import abstractmethod
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ostinato.backends.interface import Scan, ScanArgs
from ostinato.backends.problem import Problem, StageShape
from ostinato.backends.triton.codegen import LoweredCell, lower
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.runtime.constants import Constants
from ostinato.backends.triton.step import backward, forward
from ostinato.backends.triton.step.reduction import reduce_in_block
from ostinato.cells import Cell
from ostinato.spec.layer import Layer, Precision, RecordLayout
from ostinato.spec.sizes import SECTION_ALIGNMENT

DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}

# A projection is a stage whose cell passes its product on.
PROJECTION = Cell("projection", 1, 1, lambda x, r, state: (x[0] + r[0],))


class KernelArgs(NamedTuple):
    """The fields of `Sequences` and `ScanArgs` that one stage uses. Weights come as a tuple, by direction."""

    steps: int
    batch: int
    rows: int
    step_stride: int
    batch_stride: int
    lengths: Tensor | None
    resets: Tensor | None
    offsets: Tensor | None
    first_slot: int
    entering: tuple[Tensor | None, ...]
    leaving: tuple[Tensor | None, ...]
    output: Any
    histories: tuple[Tensor | None, ...]
    record: Any
    x: Tensor | None
    input_biases: tuple[Tensor | None, ...] | None
    recurrent_biases: tuple[Tensor | None, ...] | None
    vectors: tuple[tuple[Tensor, ...], ...] | None
    gradients: Any
    gradient_sections: int  # the gradients' pitch over SECTION_ALIGNMENT, so that the compiler sees the alignment
    bias_sums: Tensor | None
    given: int  # backward: bit 0 says that the output has a gradient, and the next bits which final states do


@dataclass(frozen=True, repr=False)
class Stage(Constants):
    cell: LoweredCell
    shape: StageShape
    backward: bool
    directions: int
    opens: bool  # first in a step: its operand comes from the step before
    closes: bool  # last in a step
    is_outer: bool  # its first state is the layer's output; false only for a cell that feeds a projection
    input_size: int  # 0 unless the scan multiplies x itself
    saves: bool
    record_pitch: int
    record: RecordLayout
    slot_columns: tuple[int, ...]
    dtype: Any
    precision: Precision
    math: str
    reverse: bool  # the only direction runs from the last step to the first
    stacked: bool
    is_bidirectional: bool  # and so its directions are neither layers nor heads
    ends_early: bool  # whether sequences that run together stop at their longest, where the scan can
    reduce: Any = reduce_in_block
    streams: bool = False  # whether L2 should give up first whatever the next step does not read
    block_units: int = 0  # where blocks reduce together
    overruns: bool = False  # whether the scan runs idle steps outside the sequence

    @property
    def step(self) -> ModuleType:
        return backward if self.backward else forward

    @property
    def width(self) -> int:
        return self.shape.width

    @property
    def published_gates(self) -> int:
        return self.cell.gates if self.backward else 1

    @property
    def first_read_state(self) -> int:
        """Backward reloads the states from this one on."""
        return 0 if self.cell.reads_output else 1

    @property
    def first_parked_state(self) -> int:
        """Between steps the output matters only as an operand, unless it is read, saved or held through padding."""
        return 0 if self.cell.reads_output or self.saves or self.ends_early or self.overruns else 1

    @property
    def rounds(self) -> int:
        return self.cell.backward_rounds if self.backward else self.cell.forward_rounds

    @property
    def summed_slots(self) -> tuple[int, ...]:
        """Whose gradients add up to those of both biases, and then of each vector."""
        cell = self.cell
        return (*range(cell.gates), *cell.recurrent_slots, *range(cell.slots, cell.slots + cell.vectors))

    def first_sum_like(self, index: int) -> int:
        return self.summed_slots.index(self.summed_slots[index])

    def gate_of_slot(self, slot: int) -> int:
        """The gate whose recurrent product a slot holds, or -1."""
        return self.cell.recurrent_slots.index(slot) if slot in self.cell.recurrent_slots else -1

    def arguments(self, args: ScanArgs, bias_sums: Tensor | None) -> KernelArgs:
        entering, leaving = tuple(args.entering), tuple(args.leaving)
        first, gradients = args.weights[0], args.gradients[0] if self.stacked and self.backward else args.gradients
        has_biases, histories = not self.backward, args.histories or (None,) * len(entering)
        if self.shape.is_projection:
            entering, leaving, histories, has_biases, bias_sums = entering[:1], leaving[:1], histories[:1], False, None
        elif not self.is_outer:
            entering, leaving, histories = (None, *entering[1:]), (None, *leaving[1:]), (None, *histories[1:])
        sequences, weights, output, given = args.sequences, args.weights, args.output, 0
        if self.backward:  # forward cannot know which results the loss will use, so one kernel serves every case
            given = sum(1 << bit for bit, gradient in enumerate((output, *entering)) if gradient is not None)
            output = args.record if output is None else output
            entering = tuple(args.like if gradient is None else gradient for gradient in entering)
        return KernelArgs(
            *(sequences.steps, sequences.batch, sequences.rows, sequences.step_stride, sequences.batch_stride),
            *(sequences.lengths, sequences.resets, sequences.offsets),
            args.first_slot,
            entering,
            leaving,
            output if self.is_outer else None,
            histories,
            args.record,
            args.x if self.input_size else None,
            tuple(own.input_bias for own in weights) if has_biases and first.input_bias is not None else None,
            tuple(own.recurrent_bias for own in weights) if has_biases and first.recurrent_bias is not None else None,
            tuple(zip(*(own.vectors for own in weights), strict=True)) if first.vectors else None,
            args.gradients,
            0 if gradients is None else gradients.shape[-1] // SECTION_ALIGNMENT,
            bias_sums,
            given,
        )

    def matrices(self, args: ScanArgs) -> tuple[Any, ...]:
        """That of its product in each direction. A step opens with the recurrent weights in both passes."""
        return tuple(own.matrices[not self.opens] for own in args.weights)

    def input_matrices(self, args: ScanArgs) -> tuple[Any, ...] | None:
        return tuple(own.input_matrix for own in args.weights) if self.input_size else None


def _stage(layer: Layer, problem: Problem, shape: StageShape, device: Device, fuses_input: bool) -> Stage:
    cell = lower(PROJECTION if shape.is_projection else layer.cell)
    first_column = layer.record.projected if shape.is_projection else 0
    # The slope 1 - tanh^2 magnifies the approximate tanh's error, though no more than saving a slot in 16 bits does.
    math = {"exact": "accurate", "tf32": "exp_tanh" if problem.backward else "approx_tanh", "half": "approx_tanh"}
    return Stage(
        cell=cell,
        shape=shape,
        backward=problem.backward,
        directions=layer.directions,
        opens=shape == problem.stages[0],
        closes=shape == problem.stages[-1],
        is_outer=shape.is_projection or not layer.proj_size,
        input_size=layer.input_size if fuses_input and not shape.is_projection else 0,
        saves=problem.saves,
        record_pitch=layer.record_pitch(problem.saves or problem.backward),
        record=layer.record,
        slot_columns=tuple(first_column + slot * shape.width for slot in range(cell.slots)),
        dtype=DTYPES[layer.dtype],
        precision=layer.precision,
        math=math[layer.precision] if device.has_ptx else "portable",
        reverse=layer.reverse,
        stacked=layer.stacked,
        is_bidirectional=not (layer.stacked or layer.is_fed),
        ends_early=problem.is_ragged,
        overruns=layer.stacked,
    )


class KernelScan(Scan):
    def __init__(self, layer: Layer, problem: Problem, plan: Any, device: Device) -> None:
        self.layer, self.problem, self.plan, self.device = layer, problem, plan, device
        self.fuses_input = plan.fuses_input
        self.configure(tuple(_stage(layer, problem, shape, device, plan.fuses_input) for shape in problem.stages))

    @abstractmethod
    def configure(self, stages: tuple[Stage, ...]) -> None:
        """Choose the kernels. Their first launch compiles them."""

    def new_bias_sums(self, args: ScanArgs, parts: int) -> Tensor | None:
        """Room for the partial gradients of the biases and vectors in a backward scan, if it has any."""
        weights = args.weights[0]
        sums_biases = not (weights.input_bias is None and weights.recurrent_bias is None)
        if args.gradients is None or not (sums_biases or weights.vectors):
            return None
        return args.like.new_empty((parts, self.layer.directions, sum(self.layer.summed_sizes)), dtype=torch.float32)
