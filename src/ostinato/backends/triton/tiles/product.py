"""A block's rows of a matrix times a tile of sequences. The weights are resident, or streamed from memory.

They are the left operand, [gates * units, depth], so that a narrow batch wastes little. Where a block has too few
results to occupy its warps, they split the contraction, which is then a leading axis of both operands.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from ostinato.backends.triton.language import Value, Values, split_columns
from ostinato.backends.triton.runtime.constants import Constants
from ostinato.spec.layer import Precision
from ostinato.spec.sizes import next_power_of_two

# Tensor cores truncate to TF32. This factor adds half of its last place on average, so that truncating rounds.
TF32_LIFT = tl.constexpr(1 + 0.72 * 2**-11)


@dataclass(frozen=True, repr=False)
class Arithmetic(Constants):
    precision: Precision
    platform: str

    @property
    def dot_precision(self) -> str:
        if self.platform != "cuda":
            return "ieee"
        return {"half": "ieee", "tf32": "tf32", "exact": "tf32x3"}[self.precision]

    @property
    def widens_operands(self) -> bool:
        return self.platform == "interpreter"  # it cannot multiply bfloat16


class ProductConfig(Arithmetic):
    """A subclass has the `tile`, the `gates` and `width` of the results, and the factors `weights` and `operand`."""

    tile: Any
    gates: Any

    @property
    def padded_gates(self) -> int:
        return next_power_of_two(self.gates)

    @property
    def piece_depth(self) -> int:
        return self.tile.splits * self.tile.depth


@triton.jit
def round_to_tf32(values: Value) -> Value:
    """Tensor cores would drop the low 13 bits, which biases every product. NaN and the largest would overflow."""
    rounded = ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(values) < 3.4e38, rounded, values)


@triton.jit
def lift_for_tf32(values: Value) -> Value:
    """Rounded towards zero, the product cannot overflow."""
    return tl.inline_asm_elementwise("mul.rz.f32 $0, $1, $2;", "=f,f,f", [values, TF32_LIFT], tl.float32, True, 1)


@triton.jit
def short_of_overflow(values: Value, CONFIG: tl.constexpr) -> Value:
    """Triton splits a factor by rounding it to TF32, which would make the very largest infinite."""
    if CONFIG.dot_precision == "tf32x3":
        bits = values.to(tl.int32, bitcast=True)
        is_largest = bits & 0x7FFFF000 == 0x7F7FF000
        values = tl.where(is_largest, (bits & -0x2000 | 0xFFF).to(tl.float32, bitcast=True), values)
    return values


@triton.jit
def to_published(values: Value, CONFIG: tl.constexpr) -> Value:
    return round_to_tf32(values) if CONFIG.rounds_published else values


@triton.jit
def load_factor(address: Value, mask: Value, IS_ROUNDED: tl.constexpr, CONFIG: tl.constexpr) -> Value:
    values = tl.load(address, mask, 0, cache_modifier=".cg")
    if CONFIG.widens_operands:
        values = values.to(tl.float32)
    if CONFIG.dot_precision == "tf32" and not IS_ROUNDED:
        values = round_to_tf32(values)
    return short_of_overflow(values, CONFIG)


@triton.jit
def _within(mask: Value, depth: Value, FACTOR: tl.constexpr, CONFIG: tl.constexpr) -> Value:
    return mask & (depth < FACTOR.depth) if FACTOR.depth % CONFIG.piece_depth != 0 else mask


@triton.jit
def _depths(start: Value, CONFIG: tl.constexpr) -> Value:
    depth = start + tl.arange(0, CONFIG.tile.depth)
    if CONFIG.tile.splits > 1:
        depth = tl.arange(0, CONFIG.tile.splits)[:, None] * CONFIG.tile.depth + depth[None, :]
    return depth


@triton.jit
def operand_depths(start: Value, CONFIG: tl.constexpr) -> Value:
    return tl.expand_dims(_depths(start, CONFIG), -1)


@triton.jit
def _weight_piece(matrix: Value, block: Value, start: Value, WEIGHTS: tl.constexpr, CONFIG: tl.constexpr) -> Value:
    result = tl.arange(0, CONFIG.padded_gates * CONFIG.tile.units)[:, None]
    gate, unit = result // CONFIG.tile.units, block * CONFIG.tile.units + result % CONFIG.tile.units
    depth = tl.expand_dims(_depths(start, CONFIG), -2)
    row = matrix + (gate * CONFIG.width + unit).to(tl.int64) * WEIGHTS.row_stride
    exists = _within((gate < CONFIG.gates) & (unit < CONFIG.width), depth, WEIGHTS, CONFIG)
    return load_factor(row + depth.to(tl.int64) * WEIGHTS.depth_stride, exists, WEIGHTS.is_rounded, CONFIG)


@triton.jit
def operand_piece(rows: Value, has_row: Value, start: Value, OPERAND: tl.constexpr, CONFIG: tl.constexpr) -> Value:
    depth = operand_depths(start, CONFIG)
    address, exists = tl.trans(rows) + depth, _within(tl.trans(has_row), depth, OPERAND, CONFIG)
    return load_factor(address, exists, OPERAND.is_rounded, CONFIG)


@triton.jit
def add_product(sums: Value, weights: Value, operand: Value, CONFIG: tl.constexpr) -> Value:
    return tl.dot(weights, operand.to(weights.dtype), sums, input_precision=CONFIG.dot_precision)


@triton.jit
def no_sums(CONFIG: tl.constexpr) -> Value:
    RESULTS: tl.constexpr = CONFIG.padded_gates * CONFIG.tile.units
    if CONFIG.tile.splits > 1:
        sums = tl.zeros((CONFIG.tile.splits, RESULTS, CONFIG.tile.rows), tl.float32)
    else:
        sums = tl.zeros((RESULTS, CONFIG.tile.rows), tl.float32)
    return sums


@triton.jit
def streamed_sums(
    matrix: Value, block: Value, rows: Value, has_row: Value, IS_INPUT: tl.constexpr, CONFIG: tl.constexpr
) -> Value:
    """`rows` is a column with the address of each sequence's operand."""
    WEIGHTS: tl.constexpr = CONFIG.inputs if IS_INPUT else CONFIG.weights
    OPERAND: tl.constexpr = CONFIG.inputs if IS_INPUT else CONFIG.operand
    sums = no_sums(CONFIG)
    for start in range(0, WEIGHTS.depth, CONFIG.piece_depth):
        weights = _weight_piece(matrix, block, start, WEIGHTS, CONFIG)
        sums = add_product(sums, weights, operand_piece(rows, has_row, start, OPERAND, CONFIG), CONFIG)
    return sums


@triton.jit
def load_by_result(matrix: Value, block: Value, CONFIG: tl.constexpr) -> Values:
    """The weights that make a block's products, in pieces that any depth fills without much padding."""
    STARTS: tl.constexpr = range(0, CONFIG.weights.depth, CONFIG.piece_depth)
    return [_weight_piece(matrix, block, start, CONFIG.weights, CONFIG) for start in tl.tuple(STARTS)]


@triton.jit
def load_by_operand(matrix: Value, block: Value, CONFIG: tl.constexpr) -> Values:
    """Backward, the weights that multiply a block's `own_operand`, in pieces of `tile.depth` results."""
    WIDTH: tl.constexpr = CONFIG.stage.width
    depth = tl.arange(0, CONFIG.padded_operand_gates * CONFIG.tile.units)[None, :]
    gate, unit = depth % CONFIG.padded_operand_gates, block * CONFIG.tile.units + depth // CONFIG.padded_operand_gates
    rows, exists = matrix + (gate * WIDTH + unit) * WIDTH, (gate < CONFIG.stage.shape.operand_gates) & (unit < WIDTH)
    pieces = ()
    for start in tl.static_range(0, WIDTH, CONFIG.tile.depth):
        result = start + tl.arange(0, CONFIG.tile.depth)[:, None]
        pieces += (load_factor(rows + result, exists & (result < WIDTH), False, CONFIG),)
    return pieces


@triton.jit
def _interleave(tensors: Values) -> Value:
    if len(tensors) == 1:
        joined = tensors[0]
    else:
        joined = tl.interleave(_interleave(tensors[0::2]), _interleave(tensors[1::2]))
    return joined


@triton.jit
def own_operand(gates: Values, units: Value, CONFIG: tl.constexpr) -> Value:
    """[units * gates, sequences], from a tensor [sequences, units] for each gate."""
    is_real = units < CONFIG.stage.width
    gates = [tl.where(is_real, short_of_overflow(to_published(values, CONFIG), CONFIG), 0.0) for values in gates]
    if not CONFIG.widens_operands:
        gates = [values.to(CONFIG.stage.dtype) for values in gates]
    gates += (tl.zeros_like(gates[0]),) * (CONFIG.padded_operand_gates - len(gates))
    return tl.trans(_interleave(gates))


@triton.jit
def by_gate(sums: Value, CONFIG: tl.constexpr) -> Values:
    """A tensor [sequences, units] for each gate."""
    if CONFIG.tile.splits > 1:
        sums = tl.sum(sums, 0)
    return split_columns(tl.trans(sums), CONFIG.padded_gates)[: CONFIG.stage.shape.product_gates]
