"""A block's work: its items, and which sequences its tiles hold.

With `lengths`, teams that run in several waves take the sequences longest first, so that the later teams end early.
Each tile then keeps its sequences' numbers in shared memory.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ostinato.backends.triton.language import Fields, Value, Values, block_barrier, ptx
from ostinato.backends.triton.mma.lanes import own_row
from ostinato.backends.triton.step.places import request_place
from ostinato.backends.triton.step.ragged import length_of
from ostinato.spec.sequences import Span


class Block(NamedTuple):
    index: Value  # within its stage
    team: Value
    direction: Value
    tiles: Value
    tile_rows: Value
    rows_ahead: Value  # from a row to the one worth prefetching
    first_step: Value
    steps: Value


class Item(NamedTuple):
    """One step of one tile."""

    step: Value
    tile: Value


@gluon.jit
def after(item: Item, block: Block, first_tile: Value, STRIDE: gl.constexpr) -> Item:
    wraps = item.tile + STRIDE >= block.tiles
    return Item(item.step + wraps.to(gl.int32), gl.where(wraps, first_tile, item.tile + STRIDE))


@gluon.jit
def tile_memory(tile: Value, GEOMETRY: gl.constexpr) -> Value:
    return ptx.shared_base() + GEOMETRY.tiles_offset + tile * GEOMETRY.tile_bytes


@gluon.jit
def span_of(block: Block) -> Span:
    return Span(block.first_step, block.steps)


@gluon.jit
def _position(args: Fields, tiling: Fields, tile: Value, row: Value) -> Value:
    """Idle rows get one past the batch."""
    position = (gl.program_id(1) * tiling.tiles + tile) * tiling.tile_rows + row
    return gl.where(row < tiling.tile_rows, position, args.batch)


@gluon.jit
def _entry(tile: Value, row: Value, GEOMETRY: gl.constexpr) -> Value:
    return tile_memory(tile, GEOMETRY) + GEOMETRY.tile_order_offset + row * 4


@gluon.jit
def load_sequence_order(args: Fields, tiling: Fields, order: Value, GEOMETRY: gl.constexpr) -> Value:
    """The length of the team's longest sequence. All warps of the block call this."""
    lane = ptx.thread_index() % 32
    longest = gl.to_tensor(0)
    for first in range(0, tiling.tiles, 4):
        tile, row = gl.minimum(first + lane // 8, tiling.tiles - 1), lane % 8
        sequence = _position(args, tiling, tile, row)
        if order is not None:
            is_listed = (sequence < args.batch) & (tiling.is_ordered != 0)
            sequence = gl.where(is_listed, gl.load(order + sequence, is_listed, 0).to(gl.int32), sequence)
            is_writer = (ptx.thread_index() < 32) & (first + lane // 8 < tiling.tiles)
            ptx.store_shared(_entry(tile, row, GEOMETRY), (sequence,), is_writer)
        longest = gl.maximum(longest, length_of(args, sequence))
    block_barrier()
    return ptx.max_in_warp(longest)


@gluon.jit
def sequence_of(args: Fields, block: Block, tile: Value, row: Value, CONFIG: gl.constexpr) -> Value:
    """`row` is each thread's own, as a scalar or in a column."""
    if args.lengths is not None and CONFIG.stage.ends_early:
        sequence = row * 0 + ptx.load_shared(_entry(tile, own_row(), CONFIG.geometry), 1, gl.int32)[0]
    else:
        sequence = _position(args, block, tile, row)
    return sequence


@gluon.jit
def request_item(args: Fields, block: Block, item: Item, row: Value, CONFIG: gl.constexpr) -> Values:
    sequence = sequence_of(args, block, item.tile, row, CONFIG)
    return request_place(args, block.direction, span_of(block), item.step, sequence, CONFIG.stage)
