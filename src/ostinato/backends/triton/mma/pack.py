"""Rewriting weights as 16-bit values in an order that lets a thread load an mma fragment with one instruction."""

from dataclasses import dataclass
from functools import cached_property

import torch
import triton
import triton.language as tl
from torch import Tensor

from ostinato.backends.triton.device import Device
from ostinato.backends.triton.language import Value, Values, pdl
from ostinato.backends.triton.language.scaling import class_of, no_extremes, scales_for, threshold_for, with_extremes
from ostinato.backends.triton.runtime.constants import Constants
from ostinato.backends.triton.runtime.launch import Kernel
from ostinato.backends.triton.step.places import of_direction
from ostinato.spec.sizes import next_power_of_two, rounded_up

MAX_WARPS = 16
# Taken from an operand's inverse scale and given to the weights', or a sum times the first could overflow.
SHIFTED_SCALE = tl.constexpr(2.0**22)


@dataclass(frozen=True, repr=False)
class PackedMatrix(Constants):
    """A matrix of [gates, width] results by [operand_gates, operand_width] depths.

    Packed, it is [direction][gate][pair of results][part][operand gate][four depths][8], where the 8 values are
    the four words of an mma fragment. If scaled, each result's inverse scale follows, then each one's threshold,
    and then the worst class in each program's rows. No plan's sizes appear in that, so one compilation serves them all.
    """

    gates: int
    width: int
    operand_gates: int
    operand_width: int
    is_transposed: bool  # in memory
    scaled: bool
    parts: int
    directions: int
    start: int = 0  # in the buffer, in 16-bit words

    @cached_property
    def program_rows(self) -> int:
        return 16 if self.is_transposed else 4  # transposed, 16 results are one or two sectors of memory

    @cached_property
    def padded_width(self) -> int:
        return rounded_up(self.width, self.program_rows)

    @cached_property
    def padded_depth(self) -> int:
        return rounded_up(self.operand_width, 4)

    @cached_property
    def row_values(self) -> int:
        return self.parts * self.operand_gates * self.padded_depth

    @cached_property
    def rows(self) -> int:
        return self.directions * self.gates * self.padded_width

    @cached_property
    def scales_start(self) -> int:
        return self.start + self.rows * self.row_values

    @cached_property
    def end(self) -> int:
        return self.scales_start + rounded_up(4 * self.rows + 2 * self.directions * self.programs) * self.scaled

    @cached_property
    def pass_depth(self) -> int:
        # Triton 3.6 repeats a load of fewer values than threads in the permuted layout, and there it miscompiles the
        # row maximum. So a pass has a value for every thread of the largest block.
        values = self.program_rows * next_power_of_two(self.operand_gates * self.padded_depth)
        return min(max(values, 32 * MAX_WARPS), 16384) // self.program_rows

    @cached_property
    def programs(self) -> int:
        return self.gates * self.padded_width // self.program_rows


@dataclass(frozen=True, repr=False)
class Matrices(Constants):
    starts_early: bool
    first: PackedMatrix
    second: PackedMatrix | None = None


@triton.jit
def values_and_scales(buffer: Value, MATRIX: tl.constexpr) -> Values:
    return buffer + MATRIX.start, (buffer + MATRIX.scales_start).to(tl.pointer_type(tl.float32))


@triton.jit
def thresholds_of(buffer: Value, MATRIX: tl.constexpr) -> Value:
    return values_and_scales(buffer, MATRIX)[1] + MATRIX.rows


@triton.jit
def classes_of(buffer: Value, direction: Value, MATRIX: tl.constexpr) -> Value:
    return (thresholds_of(buffer, MATRIX) + MATRIX.rows).to(tl.pointer_type(tl.int32)) + direction * MATRIX.programs


@triton.jit
def packed_row(direction: Value, gate: Value, unit: Value, MATRIX: tl.constexpr) -> Value:
    return (direction * MATRIX.gates + gate) * MATRIX.padded_width + unit


@triton.jit
def weight_address(matrix: Value, result: Value, position: Value, MATRIX: tl.constexpr) -> Value:
    """In the parameter. Both indices count over all their gates."""
    if MATRIX.is_transposed:
        address = matrix + position * MATRIX.width + result
    else:
        address = matrix + result * (MATRIX.operand_gates * MATRIX.operand_width) + position
    return address


@triton.jit
def _load_pass(matrix: Value, row: Value, start: Value, MATRIX: tl.constexpr) -> Values:
    """Some weights, and which of them are no padding."""
    depth = start + tl.arange(0, MATRIX.pass_depth)[None, :]
    unit, column = row % MATRIX.padded_width, depth % MATRIX.padded_depth
    result = row // MATRIX.padded_width * MATRIX.width + unit
    position = depth // MATRIX.padded_depth * MATRIX.operand_width + column
    mask = (unit < MATRIX.width) & (column < MATRIX.operand_width) & (depth < MATRIX.row_values // MATRIX.parts)
    return tl.load(weight_address(matrix, result, position, MATRIX), mask, 0).to(tl.float32), mask


@triton.jit
def _pack_rows(matrices: Values, buffer: Value, program: Value, MATRIX: tl.constexpr) -> None:
    ROWS: tl.constexpr = MATRIX.program_rows
    PASS: tl.constexpr = MATRIX.pass_depth
    DEPTH: tl.constexpr = MATRIX.operand_gates * MATRIX.padded_depth
    matrix, row = of_direction(matrices, tl.program_id(1)), program * ROWS + tl.arange(0, ROWS)[:, None]
    packed = values_and_scales(buffer, MATRIX)
    first_packed_row = (tl.program_id(1) * MATRIX.programs + program) * ROWS
    if MATRIX.scaled:
        extremes, own_rows = no_extremes(ROWS), first_packed_row + tl.arange(0, ROWS)[:, None]
        for first in range(0, DEPTH, PASS):
            weights, is_real = _load_pass(matrix, row, first, MATRIX)
            extremes = with_extremes(extremes, weights, is_real)
        scale, inverse = scales_for(extremes[0])
        thresholds = threshold_for(extremes, DEPTH, MATRIX.parts) * SHIFTED_SCALE
        tl.store(packed[1] + own_rows, inverse * SHIFTED_SCALE)
        tl.store(thresholds_of(buffer, MATRIX) + own_rows, thresholds)
        tl.store(classes_of(buffer, tl.program_id(1), MATRIX) + program, tl.max(tl.max(class_of(thresholds), 1), 0))
    pairs = packed[0] + (first_packed_row + 2 * tl.arange(0, ROWS // 2)[:, None]) * MATRIX.row_values
    for start in range(0, DEPTH, PASS):
        values = _load_pass(matrix, row, start, MATRIX)[0]
        if MATRIX.scaled:
            values *= scale
        position = 2 * start + tl.arange(0, 2 * PASS)[None, :]
        for part in tl.static_range(MATRIX.parts):
            rounded = values.to(packed[0].dtype.element_ty)
            words = tl.permute(tl.reshape(rounded, (ROWS // 2, 2, PASS // 2, 2)), (0, 2, 1, 3))
            address = pairs + part * 2 * DEPTH + position
            tl.store(address, tl.reshape(words, (ROWS // 2, 2 * PASS)), position < 2 * DEPTH)
            values -= rounded.to(tl.float32)


@triton.jit
def pack_weights(matrices: Values, buffer: Value, MATRICES: tl.constexpr) -> None:
    FIRST: tl.constexpr = MATRICES.first
    pdl.await_earlier_and_admit_next(MATRICES.starts_early)
    if MATRICES.second is None or tl.program_id(0) < FIRST.programs:
        _pack_rows(matrices[0], buffer, tl.program_id(0), FIRST)
    else:
        _pack_rows(matrices[1], buffer, tl.program_id(0) - FIRST.programs, MATRICES.second)


class Packer:
    """Packs one or two matrices of each direction into one buffer, afresh on every call: they may have changed."""

    def __init__(self, shapes: tuple[PackedMatrix, ...], device: Device) -> None:
        self.shapes = shapes
        warps = min(MAX_WARPS, max(2, shapes[0].program_rows * shapes[0].pass_depth // 512))
        options = {"num_warps": warps, "num_stages": 1, "launch_pdl": device.starts_kernels_early}
        self.kernel = Kernel.shared(pack_weights, Matrices(device.starts_kernels_early, *shapes), device, **options)

    def __call__(self, matrices: tuple[tuple[Tensor, ...], ...]) -> Tensor:
        """The second may be left out, so that plans share the kernel whether or not they fuse the input."""
        like, shapes = matrices[0][0], self.shapes[: len(matrices)]
        packed = like.new_empty(shapes[-1].end, dtype=torch.float16 if shapes[0].scaled else like.dtype)
        grid = (sum(shape.programs for shape in shapes), shapes[0].directions, 1)
        self.kernel(grid, like.device, (matrices[0], matrices[-1]), packed)
        return packed
