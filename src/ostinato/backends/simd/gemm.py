"""The products outside the time loop. A worker makes blocks of the result, a slice of the contraction at a time."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from ostinato.backends.gemm import Form, Gemm
from ostinato.backends.simd.compiler import compiled
from ostinato.backends.simd.cpu import LINE_BYTES, Cpu, computed_in
from ostinato.backends.simd.language import Value, at_most, code, either, loop, when, where
from ostinato.backends.simd.memory import Floats, Integers, tensor, vectors_in
from ostinato.backends.simd.packing import ROWS_AHEAD, STREAMED, room_for
from ostinato.backends.simd.products import Matrix, write_product
from ostinato.backends.simd.tensors import laid_out, launch
from ostinato.backends.simd.threads import launcher, write_entry
from ostinato.spec.sizes import ceil_div, rounded_up

MAX_SLICE, MAX_COLUMNS = 192, 256
LEAST_ROWS = 48  # of a block; fewer would not repay packing the right factor
LEAST_SHARED_MULTIPLIES = 2**19  # fewer take less time than waking the threads

SIZES = ("height", "width", "depth", "out_pitch", "left_pitch", "right_pitch")
BLOCKING = ("block_rows", "block_columns", "slice", "sums_pitch", "table", "sums", "copy", "room", "worker_bytes")
CONSTANTS = ("product", "terms", *Form._fields, *SIZES, *BLOCKING)


def write_gemm() -> None:
    write_entry(CONSTANTS, _work)


def _work(args: Any, worker: Value) -> None:
    """The addresses are the workspace, the result, and each term's two factors."""
    own, matrix = args.addresses[0] + worker * args.worker_bytes, Matrix(args.product)
    across = (args.width + args.block_columns - 1) // args.block_columns
    blocks = across * ((args.height + args.block_rows - 1) // args.block_rows)
    for block in loop(blocks * worker // args.workers, blocks * (worker + 1) // args.workers):
        top, side = block // across * args.block_rows, block % across * args.block_columns
        rows, columns = at_most(args.height - top, args.block_rows), at_most(args.width - side, args.block_columns)
        out, is_buffered = tensor(args.addresses[1]) + (top * args.out_pitch + side), args.sums_pitch > 0
        sums = Floats(where(is_buffered, own + args.sums, out.address))
        sums_pitch = where(is_buffered, args.sums_pitch, args.out_pitch)
        for term in loop(0, args.terms):
            left, right = (tensor(args.addresses[2 * term + place]) for place in (2, 3))
            for first in loop(0, args.depth, args.slice):
                depth, is_by_column = at_most(args.depth - first, args.slice), args.transposes_right
                corner = right + where(
                    is_by_column != 0, side * args.right_pitch + first, first * args.right_pitch + side
                )
                matrix.describe(
                    corner, args.right_pitch, is_by_column, columns, depth, STREAMED, Floats(own + args.room)
                )
                _list_rows(args, own, left, top, rows, first, depth)
                step = where(args.transposes_left != 0, code.lanes, 1)
                matrix.multiply(Integers(own + args.table), rows, sums, sums_pitch, step, adds=term + first)
        with when(is_buffered):
            for row in loop(0, rows):
                (out + row * args.out_pitch).fill(0, columns, sums + row * sums_pitch)


def _list_rows(args: Any, own: Value, left: Floats, top: Value, height: Value, first: Value, depth: Value) -> None:
    """A transposed factor is copied in strips [depth][lanes], which a tile then reads in order."""
    table, copy, lanes = Integers(own + args.table), Floats(own + args.copy), code.lanes
    strip = (args.slice + 1) * lanes
    for is_transposed in either(args.transposes_left != 0):
        if is_transposed:
            for k in loop(0, depth):
                source = left + ((first + k) * args.left_pitch + top)
                for row, count in vectors_in(0, height):
                    copy.store(row // lanes * strip + k * lanes, source.load(row, count))
                    source.prefetch(row + ROWS_AHEAD * args.left_pitch)
            for row in loop(0, height):
                table[row] = (copy + (row // lanes * strip + row % lanes)).address
        else:
            for row in loop(0, height):
                values = left + ((top + row) * args.left_pitch + first)
                table[row] = values.as_computed(depth, copy + row * args.slice).address


@lru_cache(maxsize=4096)
def _launch(
    cpu: Cpu, threads: int, dtype: torch.dtype, terms: int, form: Form, *sizes: int
) -> tuple[Callable[..., Any], int]:
    """A function of the addresses, and the bytes of its workspace."""
    (height, width, depth), lanes, itemsize = sizes[:3], cpu.lanes(dtype), computed_in(dtype).itemsize
    workers = threads if height * rounded_up(width, lanes) * (terms * depth + 8) >= LEAST_SHARED_MULTIPLIES else 1
    across, piece = ceil_div(width, MAX_COLUMNS), ceil_div(depth, ceil_div(depth, MAX_SLICE))
    # A block's sums and its rows of the left factor take half of L2.
    down = ceil_div(height, max(LEAST_ROWS, cpu.l2_bytes // 2 // ((MAX_SLICE + MAX_COLUMNS) * itemsize)))
    while down * across % workers and down < ceil_div(height, LEAST_ROWS // 2):
        down += 1
    rows, columns = ceil_div(height, down), rounded_up(ceil_div(width, across), lanes)
    sums_pitch = columns + lanes if width % lanes or dtype.itemsize == 2 else 0  # a tile stores whole vectors
    is_copied = form.transposes_left or dtype.itemsize == 2
    elements = {
        "table": rows * 8 // itemsize,
        "sums": rows * sums_pitch,
        "copy": rounded_up(rows, lanes) * (piece + 1) * is_copied,
        "room": room_for(columns, piece, STREAMED, cpu, dtype),
    }
    constants = dict(zip(SIZES, sizes, strict=True)) | form._asdict() | laid_out(elements, itemsize, "worker_bytes")
    constants |= {"block_rows": rows, "block_columns": columns, "slice": piece, "sums_pitch": sums_pitch}
    constants |= {"terms": terms, "product": compiled(write_product, cpu, dtype)}
    workers = min(workers, down * across)
    run = launcher(compiled(write_gemm, cpu, dtype), CONSTANTS, constants, 1 + 2 * terms, threads, workers)
    return run, LINE_BYTES + workers * constants["worker_bytes"]


def multiply(gemm: Gemm, form: Form, cpu: Cpu, threads: int) -> None:
    out, lefts, rights, _ = gemm
    pitches = out.stride(0), lefts[0].stride(0), rights[0].stride(0)
    run, size = _launch(cpu, threads, out.dtype, len(lefts), form, *gemm.sizes(form), *pitches)
    launch(run, out, size, [out, *(own for pair in zip(lefts, rights, strict=True) for own in pair)], fresh=[out])
