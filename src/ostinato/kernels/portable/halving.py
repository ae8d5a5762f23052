"""Passes over float32 matrices that turn them into `Halved` factors, and their product back into float32.

Sizes, alignment and the pass itself are run-time values, so that all layers share one compilation.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ostinato.kernels.halved_rows import halving_scales
from ostinato.kernels.interpreter import loop_bound
from ostinato.kernels.scaling import FULL_TOP, magnitude, scales_for
from ostinato.kernels.values import Fields, Value, Values, aligned

HALVE_ROWS, GUESS_COLUMN_PEAKS, HALVE_COLUMNS, MEND_COLUMNS, UNSCALE, ADD_UNSCALED = map(tl.constexpr, range(6))
TILE_ROWS, TILE_COLUMNS = tl.constexpr(64), tl.constexpr(64)  # no other of five shapes was faster at every pass
STRIP_ROWS, STRIP_COLUMNS = tl.constexpr(16), tl.constexpr(256)  # where a block goes along whole rows
ROW_PEAK = tl.constexpr(2.0**FULL_TOP.value)  # of a halved row's values, within a factor of two


class Matrix(NamedTuple):
    start: Tensor
    pitch: int
    height: int
    width: int


class Scales(NamedTuple):
    of_rows: Tensor
    scaled_rows: int  # 0 if they have none
    of_columns: Tensor


class Peaks(NamedTuple):
    """Each column's largest `magnitude`: guessed from some tiles of rows, and found wherever that was too low."""

    guessed: Tensor
    missed: Tensor
    spacing: int = 1  # of those tiles
    headroom: float = 1.0  # the factor by which a guess may be too low


@triton.jit
def _locate(matrix: Fields, row: Value, column: Value, ALIGNMENT: tl.constexpr) -> Values:
    mask = (row < matrix.height) & (column < aligned(matrix.width, ALIGNMENT))
    return matrix.start + row * aligned(matrix.pitch, ALIGNMENT) + column, mask


@triton.jit
def _load(matrix: Fields, row: Value, column: Value, ALIGNMENT: tl.constexpr) -> Value:
    address, mask = _locate(matrix, row, column, ALIGNMENT)
    return tl.load(address, mask, 0)


@triton.jit
def _store(matrix: Fields, row: Value, column: Value, values: Value, ALIGNMENT: tl.constexpr) -> None:
    address, mask = _locate(matrix, row, column, ALIGNMENT)
    tl.store(address, values, mask)


@triton.jit
def _halve_rows(source: Fields, halves: Fields, scales: Fields, ALIGNMENT: tl.constexpr) -> None:
    """The second reading finds the rows in the caches."""
    row = tl.program_id(0).to(tl.int64) * STRIP_ROWS + tl.arange(0, STRIP_ROWS)[:, None]
    column, peaks = tl.arange(0, STRIP_COLUMNS)[None, :], tl.zeros((STRIP_ROWS, STRIP_COLUMNS), tl.int32)
    for first in range(0, loop_bound(halves.width), STRIP_COLUMNS):
        peaks = tl.maximum(peaks, magnitude(_load(source, row, first + column, ALIGNMENT)))
    factor, inverse = halving_scales(tl.max(peaks, 1, keep_dims=True))
    tl.store(scales.of_rows + row, inverse, row < halves.height)
    for first in range(0, loop_bound(halves.width), STRIP_COLUMNS):
        _store(halves, row, first + column, _load(source, row, first + column, ALIGNMENT) * factor, ALIGNMENT)


@triton.jit
def _weighted(source: Fields, scales: Fields, row: Value, column: Value, ALIGNMENT: tl.constexpr) -> Value:
    """Given another factor's row scales, each row is weighted by that factor's peak there.

    That makes a value as large as the largest term that it enters. Such a matrix goes on with a column of ones.
    """
    is_weighted = row < scales.scaled_rows
    values = tl.where(is_weighted & (column == source.width), 1.0, _load(source, row, column, ALIGNMENT))
    return values * (tl.load(scales.of_rows + row, is_weighted, 1 / ROW_PEAK) * ROW_PEAK)


@triton.jit
def _halve_columns(
    job: Value, source: Fields, halves: Fields, scales: Fields, peaks: Fields, ALIGNMENT: tl.constexpr
) -> None:
    """The blocks take the tiles of rows in turn. A peak is a maximum, so their order does not matter."""
    across = tl.cdiv(halves.width, TILE_COLUMNS)
    column = tl.program_id(0) % across * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    guesses, exists = job == GUESS_COLUMN_PEAKS, column < halves.width
    guessed = tl.load(peaks.guessed + column, column < tl.where(guesses, 0, halves.width), 0)
    missed = tl.load(peaks.missed + column, column < tl.where(job == MEND_COLUMNS, halves.width, 0), 0)
    if (job != MEND_COLUMNS) | (tl.max(missed) > 0):
        bound = tl.maximum(magnitude(guessed.to(tl.float32, bitcast=True) * peaks.headroom), missed)
        factor, inverse = scales_for(bound, FULL_TOP)
        spacing, seen = tl.where(guesses, peaks.spacing, 1), tl.zeros((TILE_ROWS // 4, TILE_COLUMNS), tl.int32)
        tile, last = tl.program_id(0) // across * spacing, (halves.height - 1) // TILE_ROWS
        while tile < last + spacing:  # a sample has the last tile, since many losses are on the last step
            row = tl.minimum(tile, last).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
            values = _weighted(source, scales, row, column, ALIGNMENT)
            # A thread holds four of the rows. Keeping a maximum for each would spill.
            seen = tl.maximum(seen, tl.max(magnitude(values).reshape(4, TILE_ROWS // 4, TILE_COLUMNS), 0))
            if job != GUESS_COLUMN_PEAKS:
                _store(halves, row, column, values * factor, ALIGNMENT)
            tile += tl.num_programs(0) // across * spacing
        own = tl.max(seen, 0, keep_dims=True)
        tl.atomic_max(tl.where(guesses, peaks.guessed, peaks.missed) + column, own, exists & (own > bound), "relaxed")
        if tl.program_id(0) < across:
            tl.store(scales.of_columns + column, inverse * tl.where(scales.scaled_rows > 0, 1 / ROW_PEAK, 1.0), exists)


@triton.jit
def _unscale(source: Fields, out: Fields, scales: Fields, accumulates: Value, ALIGNMENT: tl.constexpr) -> None:
    """It may work in place."""
    across = tl.cdiv(out.width, TILE_COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.program_id(0) % across * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    values = _load(source, row, column, ALIGNMENT) * tl.load(scales.of_columns + column, column < out.width, 0)
    values *= tl.load(scales.of_rows + row, row < scales.scaled_rows, 1.0)
    if accumulates:
        values += _load(out, row, column, ALIGNMENT)
    _store(out, row, column, values, ALIGNMENT)


@triton.jit
def _run(
    job: Value, source: Fields, halves: Fields, out: Fields, scales: Fields, peaks: Fields, ALIGNMENT: tl.constexpr
) -> None:
    if job == HALVE_ROWS:
        _halve_rows(source, halves, scales, ALIGNMENT)
    elif job < UNSCALE:
        _halve_columns(job, source, halves, scales, peaks, ALIGNMENT)
    else:
        _unscale(source, out, scales, job == ADD_UNSCALED, ALIGNMENT)


@triton.jit
def rescale(
    job: Value, source: Fields, halves: Fields, out: Fields, scales: Fields, peaks: Fields, CONSTANTS: tl.constexpr
) -> None:
    """It writes either `halves` or `out`."""
    if (source.pitch | source.width | out.pitch | out.width) % 4 == 0:
        _run(job, source, halves, out, scales, peaks, 4)
    else:
        _run(job, source, halves, out, scales, peaks, 1)
