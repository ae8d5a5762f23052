"""Several small matrix products, and sums of columns, in one launch. cuBLAS would need a call from the host for each.

Sizes are run-time values, so layers and modules share compilations. The grid is (tile, job, split).
"""

import triton
import triton.language as tl

from ostinato.kernels.interpreter import loop_bound, store_rounded
from ostinato.kernels.overlap import await_earlier_and_admit_next
from ostinato.kernels.portable.product import TF32_LIFT, add_product, load_factor
from ostinato.kernels.sweeps.places import of_direction
from ostinato.kernels.values import Value, Values

SUMMED_TILE = tl.constexpr(64)


@triton.jit
def _pick(jobs: Values, index: Value) -> Values:
    """Selecting the fields lets all jobs share one copy of the code."""
    fields = ()
    for field in tl.static_range(len(jobs[0])):
        fields += (of_direction([job[field] for job in jobs], index),)
    return fields


@triton.jit
def _aligned(size: Value, ALIGNMENT: tl.constexpr) -> Value:
    """Shows the compiler that a size is a multiple of the alignment, so that it moves vectors."""
    return size // ALIGNMENT * ALIGNMENT


@triton.jit
def _load_piece(
    matrix: Value, pitch: Value, rows: Value, columns: Value, mask: Value, ALIGNMENT: tl.constexpr, LAUNCH: tl.constexpr
) -> Value:
    """Either of `rows` and `columns` may run along either axis of the piece."""
    values = load_factor(matrix + rows.to(tl.int64) * _aligned(pitch, ALIGNMENT) + columns, mask, True, LAUNCH)
    return values * TF32_LIFT if LAUNCH.dot_precision == "tf32" else values


@triton.jit
def _add_term(sums: Value, job: Values, row: Value, stored_row: Value, column: Value, LAUNCH: tl.constexpr) -> Value:
    STEP: tl.constexpr = LAUNCH.tile.depth
    _, left, right, _, left_pitch, right_pitch, height, width, depth, _, _, _ = job
    share = tl.cdiv(depth, STEP * tl.num_programs(2)) * STEP
    first = tl.program_id(2) * share
    for start in range(loop_bound(first), loop_bound(tl.minimum(first + share, depth)), STEP):
        along, down = start + tl.arange(0, STEP)[None, :], start + tl.arange(0, STEP)[:, None]
        if LAUNCH.transposes_left:
            mask = (along < depth) & (row < _aligned(height, LAUNCH.left))
            lefts = _load_piece(left, left_pitch, along, row, mask, LAUNCH.left, LAUNCH)
        else:
            mask = (row < height) & (along < _aligned(depth, LAUNCH.left))
            lefts = _load_piece(left, left_pitch, stored_row, along, mask, LAUNCH.left, LAUNCH)
        if LAUNCH.transposes_right:
            mask = (column < width) & (down < _aligned(depth, LAUNCH.right))
            rights = _load_piece(right, right_pitch, column, down, mask, LAUNCH.right, LAUNCH)
        else:
            mask = (down < depth) & (column < _aligned(width, LAUNCH.right))
            rights = _load_piece(right, right_pitch, down, column, mask, LAUNCH.right, LAUNCH)
        sums = add_product(sums, lefts, rights, LAUNCH)
    return sums


@triton.jit
def _multiply_tile(jobs: Values, index: Value, LAUNCH: tl.constexpr) -> None:
    HEIGHT: tl.constexpr = LAUNCH.tile.height
    WIDTH: tl.constexpr = LAUNCH.tile.width
    out, _, _, pitch, _, _, height, width, _, first_row, run_length, run_stride = _pick(jobs[0], index)
    across = tl.cdiv(width, WIDTH)
    if tl.program_id(0) < across * tl.cdiv(height, HEIGHT):
        row = tl.program_id(0) // across * HEIGHT + tl.arange(0, HEIGHT)[:, None]
        column = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)[None, :]
        stored_row = row if LAUNCH.transposes_left else first_row + row // run_length * run_stride + row % run_length
        sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for term in tl.static_range(len(jobs)):
            sums = _add_term(sums, _pick(jobs[term], index), row, stored_row, column, LAUNCH)
        start = out + (tl.program_id(2) * height + stored_row).to(tl.int64) * _aligned(pitch, LAUNCH.out)
        store_rounded(start + column, sums, (row < height) & (column < _aligned(width, LAUNCH.out)))


@triton.jit
def _sum_columns(job: Values) -> None:
    out, parts, pitch, count, width = job
    if tl.program_id(0) * SUMMED_TILE < width:
        column = tl.program_id(0) * SUMMED_TILE + tl.arange(0, SUMMED_TILE)
        sums = tl.zeros((SUMMED_TILE, SUMMED_TILE), tl.float32)
        for start in range(0, loop_bound(count), SUMMED_TILE):
            part = start + tl.arange(0, SUMMED_TILE)[:, None]
            address = parts + part.to(tl.int64) * pitch + column[None, :]
            sums += tl.load(address, (part < count) & (column[None, :] < width), 0)
        store_rounded(out + column, tl.sum(sums, 0), column < width)


@triton.jit
def grouped_products(jobs: Values, summings: Values, results: Value, LAUNCH: tl.constexpr) -> None:
    """`jobs` is [term][result]. The summings follow the results on the grid's second axis."""
    await_earlier_and_admit_next(LAUNCH.overlaps)
    index = tl.program_id(1)
    if index < results:
        _multiply_tile(jobs, index, LAUNCH)
    elif summings is not None:  # noqa: SIM102 (this test is a constant)
        if tl.program_id(2) == 0:
            _sum_columns(_pick(summings, index - results))
