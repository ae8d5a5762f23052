"""Several small matrix products, and sums of columns, in one launch. cuBLAS would need a call from the host for each.

Sizes are run-time values, so layers and modules share compilations. The grid is (tile, job, split).
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ostinato.backends.triton.language import Fields, Value, Values, aligned, pdl
from ostinato.backends.triton.runtime.interpreter import loop_bound, store_rounded
from ostinato.backends.triton.step.places import of_direction, row_among
from ostinato.backends.triton.tiles.product import add_product, lift_for_tf32, load_factor

SUMMED_TILE = tl.constexpr(64)  # as wide as a product's tile, whose warps it shares


class Job(NamedTuple):
    """One term of one result."""

    out: Tensor
    left: Tensor
    right: Tensor
    out_pitch: int
    left_pitch: int
    right_pitch: int
    height: int
    width: int
    depth: int
    first_row: int
    run_length: int
    run_stride: int


@triton.jit
def _pick(jobs: Values, index: Value) -> Values:
    """Selecting the fields lets all jobs share one copy of the code."""
    return [of_direction([job[field] for job in jobs], index) for field in tl.tuple(range(len(jobs[0])))]


@triton.jit
def _load_piece(
    matrix: Value, pitch: Value, lines: Values, depths: Values, FACTOR: tl.constexpr, LAUNCH: tl.constexpr
) -> Value:
    """A factor's lines are the result's rows or columns."""
    stored_line, line, line_count = lines
    depth, depth_count = depths
    if FACTOR.is_depth_major:
        row, column, mask = depth, line, (depth < depth_count) & (line < aligned(line_count, FACTOR.alignment))
    else:
        row, column, mask = stored_line, depth, (line < line_count) & (depth < aligned(depth_count, FACTOR.alignment))
    values = load_factor(matrix + row.to(tl.int64) * aligned(pitch, FACTOR.alignment) + column, mask, True, LAUNCH)
    # One instruction where exact rounding takes four, which saved up to 8% on an H200.
    return lift_for_tf32(values) if LAUNCH.dot_precision == "tf32" else values


@triton.jit
def _add_term(sums: Value, job: Fields, row: Value, stored_row: Value, column: Value, LAUNCH: tl.constexpr) -> Value:
    STEP: tl.constexpr = LAUNCH.tile.depth
    rows = stored_row, row, job.height
    columns = column, column, job.width
    share = tl.cdiv(job.depth, STEP * tl.num_programs(2)) * STEP
    first = tl.program_id(2) * share
    for start in range(loop_bound(first), loop_bound(tl.minimum(first + share, job.depth)), STEP):
        along = start + tl.arange(0, STEP)[None, :], job.depth
        down = start + tl.arange(0, STEP)[:, None], job.depth
        lefts = _load_piece(job.left, job.left_pitch, rows, along, LAUNCH.left, LAUNCH)
        rights = _load_piece(job.right, job.right_pitch, columns, down, LAUNCH.right, LAUNCH)
        sums = add_product(sums, lefts, rights, LAUNCH)
    return sums


@triton.jit
def _multiply_tile(jobs: Values, index: Value, LAUNCH: tl.constexpr) -> None:
    HEIGHT: tl.constexpr = LAUNCH.tile.height
    WIDTH: tl.constexpr = LAUNCH.tile.width
    job = Job(*_pick(jobs[0], index))
    across = tl.cdiv(job.width, WIDTH)
    if tl.program_id(0) < across * tl.cdiv(job.height, HEIGHT):
        row = tl.program_id(0) // across * HEIGHT + tl.arange(0, HEIGHT)[:, None]
        column = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)[None, :]
        stored_row = row
        if not LAUNCH.left.is_depth_major:
            stored_row = row_among(row, job.first_row, job.run_length, job.run_stride)
        sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for term in tl.static_range(len(jobs)):
            sums = _add_term(sums, Job(*_pick(jobs[term], index)), row, stored_row, column, LAUNCH)
        pitch, width = aligned(job.out_pitch, LAUNCH.out_alignment), aligned(job.width, LAUNCH.out_alignment)
        start = job.out + (tl.program_id(2) * job.height + stored_row).to(tl.int64) * pitch
        store_rounded(start + column, sums, (row < job.height) & (column < width))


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
def grouped_products(jobs: Values, column_sums: Values, results: Value, LAUNCH: tl.constexpr) -> None:
    """`jobs` is [term][result]. The summings follow the results on the grid's second axis."""
    pdl.await_earlier_and_admit_next(LAUNCH.starts_early)
    index = tl.program_id(1)
    if index < results:
        _multiply_tile(jobs, index, LAUNCH)
    elif column_sums is not None:  # noqa: SIM102 (this test is a constant)
        if tl.program_id(2) == 0:
            _sum_columns(_pick(column_sums, index - results))
