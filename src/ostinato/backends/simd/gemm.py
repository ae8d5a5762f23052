"""The products outside the time loop. A worker makes blocks of the result, a slice of the contraction at a time."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from ostinato.backends.gemm import Form, Gemm
from ostinato.backends.simd.compiler import compiled
from ostinato.backends.simd.cpu import LINE_BYTES, Cpu, computed_in
from ostinato.backends.simd.language import Value, at_most, code, either, loop, where
from ostinato.backends.simd.memory import Floats, Integers, tensor, vectors_in
from ostinato.backends.simd.products import STREAMED, Matrix, room_for, write_product
from ostinato.backends.simd.tensors import launch
from ostinato.backends.simd.threads import launcher, write_entry
from ostinato.spec.sizes import ceil_div, rounded_up

SLICE, MAX_COLUMNS = 256, 256
LEAST_SHARED_MULTIPLIES = 2**18  # of vectors' lanes; fewer take less time than waking the threads

CONSTANTS = (
    *(
        "threads",
        "workers",
        "team",
        "product",
        "terms",
        "transposes_left",
        "transposes_right",
        "height",
        "width",
        "depth",
    ),
    *(
        "out_pitch",
        "left_pitch",
        "right_pitch",
        "block_rows",
        "block_columns",
        "sums_pitch",
        "worker_bytes",
        "sums",
        "copy",
        "room",
    ),
)


def write_gemm() -> None:
    write_entry(CONSTANTS, _work)


def _work(args: Any, worker: Value) -> None:
    """The addresses are the workspace, the result, and each term's two factors."""
    own = args.addresses[0] + worker * args.worker_bytes
    table, sums, matrix = Integers(own), Floats(own + args.sums), Matrix(args.product)
    across = (args.width + args.block_columns - 1) // args.block_columns
    blocks = across * ((args.height + args.block_rows - 1) // args.block_rows)
    for block in loop(blocks * worker // args.workers, blocks * (worker + 1) // args.workers):
        top, side = block // across * args.block_rows, block % across * args.block_columns
        rows, columns = at_most(args.height - top, args.block_rows), at_most(args.width - side, args.block_columns)
        for term in loop(0, args.terms):
            left, right = (tensor(args.addresses[2 * term + place]) for place in (2, 3))
            for first in loop(0, args.depth, SLICE):
                depth, is_by_column = at_most(args.depth - first, SLICE), args.transposes_right != 0
                corner = where(is_by_column, side * args.right_pitch + first, first * args.right_pitch + side)
                matrix.describe(
                    source=(right + corner).address,
                    bias=0,
                    pitch=args.right_pitch,
                    depth=depth,
                    is_by_column=args.transposes_right,
                    reading=STREAMED,
                    gates=1,
                    gate_stride=0,
                    units=columns,
                    room=own + args.room,
                )
                _list_rows(args, table, Floats(own + args.copy), left, (top, rows), (first, depth))
                step = where(args.transposes_left != 0, code.lanes, 1)
                matrix.multiply(table, rows, sums, args.sums_pitch, step, adds=term + first)
        for row in loop(0, rows):
            (tensor(args.addresses[1]) + ((top + row) * args.out_pitch + side)).fill(
                0, columns, sums + row * args.sums_pitch
            )


def _list_rows(
    args: Any, table: Integers, copy: Floats, left: Floats, rows: tuple[Value, Value], depths: tuple[Value, Value]
) -> None:
    """A transposed factor is copied in strips [depth][lanes], which a tile then reads in order."""
    (top, height), (first, depth), lanes = rows, depths, code.lanes
    strip = (SLICE + 1) * lanes
    for is_transposed in either(args.transposes_left != 0):
        for k in loop(0, depth) if is_transposed else ():
            source = left + ((first + k) * args.left_pitch + top)
            for row, count in vectors_in(0, height):
                copy.store(row // lanes * strip + k * lanes, source.load(row, count))
        for row in loop(0, height):
            values = (
                copy + (row // lanes * strip + row % lanes)
                if is_transposed
                else left + ((top + row) * args.left_pitch + first)
            )
            if code.dtype.itemsize == 2 and not is_transposed:
                (copy + row * SLICE).fill(0, depth, values)
                values = copy + row * SLICE
            table[row] = values.address


@lru_cache(maxsize=4096)
def _launch(
    cpu: Cpu, threads: int, dtype: torch.dtype, terms: int, form: Form, *sizes: int
) -> tuple[Callable[..., Any], int]:
    """A function of the addresses, and the bytes of its workspace."""
    (height, width, depth), lanes, itemsize = sizes[:3], cpu.lanes(dtype), computed_in(dtype).itemsize
    workers = threads if height * rounded_up(width, lanes) * (terms * depth + 8) >= LEAST_SHARED_MULTIPLIES else 1
    # The sums and the copy of the left factor share most of L2.
    across, tallest = ceil_div(width, MAX_COLUMNS), max(48, cpu.l2_bytes * 5 // 8 // ((SLICE + MAX_COLUMNS) * itemsize))
    down = min(ceil_div(height, lanes), rounded_up(ceil_div(height, tallest) * across, workers) // across)
    while down * across % workers and down < ceil_div(height, 48):
        down += 1
    rows, columns = ceil_div(height, down), rounded_up(ceil_div(width, across), lanes)
    sums = rounded_up(8 * rows, LINE_BYTES)
    copy = sums + rounded_up(rows * (columns + lanes) * itemsize, LINE_BYTES)
    room = copy + rounded_up(rows, 16) * (SLICE + 1) * itemsize
    size = rounded_up(room + room_for(columns, SLICE, STREAMED, lanes, cpu.tile[1]) * itemsize, LINE_BYTES)
    workers = min(workers, down * across)
    values = (
        threads,
        workers,
        1,
        compiled(write_product, cpu, dtype),
        terms,
        *form,
        *sizes,
        rows,
        columns,
        columns + lanes,
        size,
        sums,
        copy,
        room,
    )
    run = launcher(
        compiled(write_gemm, cpu, dtype), CONSTANTS, dict(zip(CONSTANTS, values, strict=True)), 2 + 2 * terms
    )
    return run, LINE_BYTES + workers * size


def multiply(gemm: Gemm, form: Form, cpu: Cpu, threads: int) -> None:
    out, lefts, rights, _ = gemm
    pitches = out.stride(0), lefts[0].stride(0), rights[0].stride(0)
    run, size = _launch(cpu, threads, out.dtype, len(lefts), form, *gemm.sizes(form), *pitches)
    launch(run, out, size, [out, *(own for pair in zip(lefts, rights, strict=True) for own in pair)], [out])
