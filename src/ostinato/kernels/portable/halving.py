"""Passes over float32 matrices that turn them into `Halved` factors, and their product back into float32."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ostinato.kernels.scaling import VECTOR, WIDE_TOP, magnitude, scales_for, store_halved_factors
from ostinato.kernels.values import Fields, Value, Values, aligned

TILE_ROWS, TILE_COLUMNS = tl.constexpr(64), tl.constexpr(64)
ROW_PEAK = tl.constexpr(2.0**WIDE_TOP.value)  # of a halved row's values, within a factor of two


class Matrix(NamedTuple):
    start: Tensor
    pitch: int
    height: int
    width: int


@triton.jit
def halve_each_row(source: Fields, target: Fields, scales: Value, ROWS: tl.constexpr) -> None:
    WIDTH: tl.constexpr = ROWS.factors.width
    row = tl.program_id(0).to(tl.int64) * ROWS.at_once + tl.arange(0, ROWS.at_once)[:, None]
    units = tl.arange(0, ROWS.padded_width)[None, :]
    first = source.start + row * aligned(source.pitch, ROWS.alignment) + units
    slots = ()
    for slot in tl.static_range(ROWS.slots):
        slots += (tl.load(first + slot * WIDTH, (row < source.height) & (units < WIDTH), 0),)
    rows = target.start + row * aligned(target.pitch, VECTOR)
    store_halved_factors(rows, scales + row, target.height, row < target.height, units, slots, ROWS.factors)


@triton.jit
def _own_tile(matrix: Fields) -> Values:
    across = tl.cdiv(matrix.width, TILE_COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    return row, tl.program_id(0) % across * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]


@triton.jit
def _locate(matrix: Fields, row: Value, column: Value, TILES: tl.constexpr) -> Values:
    mask = (row < matrix.height) & (column < aligned(matrix.width, TILES.alignment))
    return matrix.start + row * aligned(matrix.pitch, TILES.alignment) + column, mask


@triton.jit
def _load_weighted(
    source: Fields, row_scales: Value, is_weighted: Value, row: Value, column: Value, TILES: tl.constexpr
) -> Value:
    """With each row times the other factor's peak there, a value is as large as the largest term that it enters."""
    address, mask = _locate(source, row, column, TILES)
    weights = tl.load(row_scales + row, row < source.height * is_weighted, 1.0) * ROW_PEAK
    return tl.load(address, mask, 0) * tl.where(is_weighted != 0, weights, 1.0)


@triton.jit
def halve_each_column(
    source: Fields, target: Fields, row_scales: Value, peaks: Value, scales: Value, flags: Values, TILES: tl.constexpr
) -> None:
    """A first launch finds each column's peak. That is a maximum, so the order of the blocks does not matter."""
    is_weighted, knows_peaks = flags
    row, column = _own_tile(target)
    values = _load_weighted(source, row_scales, is_weighted, row, column, TILES)
    if knows_peaks:
        factor, inverse = scales_for(tl.load(peaks + column, column < target.width, 0), WIDE_TOP)
        address, mask = _locate(target, row, column, TILES)
        tl.store(address, (values * factor).to(tl.float16), mask)
        if tl.program_id(0) < tl.cdiv(target.width, TILE_COLUMNS):
            tl.store(scales + column, tl.where(is_weighted != 0, inverse / ROW_PEAK, inverse), column < target.width)
    else:
        tl.atomic_max(peaks + column, tl.max(magnitude(values), 0, keep_dims=True), column < target.width, "relaxed")


@triton.jit
def unscale(
    source: Fields, target: Fields, row_scales: Value, column_scales: Value, flags: Values, TILES: tl.constexpr
) -> None:
    has_row_scales, accumulates = flags
    row, column = _own_tile(target)
    address, mask = _locate(target, row, column, TILES)
    values = tl.load(_locate(source, row, column, TILES)[0], mask)
    values *= tl.load(column_scales + column, column < target.width)
    values *= tl.load(row_scales + row, row < target.height * has_row_scales, 1.0)
    if accumulates:
        values += tl.load(address, mask)
    tl.store(address, values, mask)
