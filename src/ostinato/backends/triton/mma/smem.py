"""The buffers in shared memory that join the roles of a block, and their barriers. See `Geometry`."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ostinato.backends.triton.language import Value, Values, block_barrier, ptx
from ostinato.backends.triton.mma.block import Block, Item, tile_memory


class Buffer(NamedTuple):
    address: Value
    barrier: Value  # completes a phase when the buffer is full
    parity: Value  # of that phase


@gluon.jit
def operand_of(item: Item, GEOMETRY: gl.constexpr) -> Buffer:
    memory, turn = tile_memory(item.tile, GEOMETRY), item.step & 1
    address = memory + GEOMETRY.tile_operand_offset + turn * GEOMETRY.product.operand_bytes
    return Buffer(address, memory + turn * 8, item.step >> 1 & 1)


@gluon.jit
def inbox_of(item: Item, GEOMETRY: gl.constexpr) -> Buffer:
    memory, turn = tile_memory(item.tile, GEOMETRY), item.step & 1
    address = memory + GEOMETRY.tile_inbox_offset + turn * (GEOMETRY.inboxes - 1) * GEOMETRY.product.inbox_bytes
    return Buffer(address, memory + 16 + turn * 8, item.step >> 1 & 1)


@gluon.jit
def input_inbox_of(item: Item, GEOMETRY: gl.constexpr) -> Value:
    """The input's partial sums. They have no barrier of their own: the same warps arrive at the inbox's afterwards."""
    offset = GEOMETRY.tile_input_inbox_offset + (item.step & 1) * GEOMETRY.input_product.inbox_bytes
    return tile_memory(item.tile, GEOMETRY) + offset


@gluon.jit
def fed_operand_of(item: Item, block: Block, GEOMETRY: gl.constexpr) -> Values:
    """One of the feeder's two buffers, and the barrier that completes a phase when the product has read it."""
    count = item.step * block.tiles + item.tile
    memory, turn = ptx.shared_base() + GEOMETRY.feed_offset, count & 1
    address = memory + 32 + turn * GEOMETRY.fed_product.operand_bytes
    return Buffer(address, memory + turn * 8, count >> 1 & 1), memory + 16 + turn * 8


@gluon.jit
def await_full(buffer: Buffer, GEOMETRY: gl.constexpr) -> None:
    ptx.await_phase(buffer.barrier, buffer.parity, GEOMETRY.suspends_in_wait)


@gluon.jit
def await_cluster_bytes(buffer: Buffer, count: Value, is_announcer: Value) -> None:
    """Wait until the cluster has sent `count` bytes to a buffer."""
    ptx.expect_bytes(buffer.barrier, count, is_announcer)
    ptx.await_phase(buffer.barrier, buffer.parity, True)


@gluon.jit
def set_up(tiles: Value, tile_rows: Value, GEOMETRY: gl.constexpr) -> None:
    """Zero the buffers, whose padding is multiplied but never written, and start the barriers."""
    thread, feed = ptx.thread_index(), ptx.shared_base() + GEOMETRY.feed_offset
    zero, end = thread * 0, tile_memory(tiles, GEOMETRY)
    for start in range(feed, end, 8192):
        ptx.store_shared(start + thread * 16, (zero, zero, zero, zero), start + thread * 16 < end)
    block_barrier()
    # Warps arrive: 8 for products, 4 feeders, and those of the cell that have a row. Remote stores have one.
    LANES: gl.constexpr = ptx.ARRIVING_LANES
    tile, barrier = thread // 4, thread % 4
    publishers = 1 if GEOMETRY.gather == "cluster" else (tile_rows + 1) // 2 * LANES
    arrivals = gl.where(barrier < 2, publishers, 1 if GEOMETRY.product.reducers > 1 else 8 * LANES)
    ptx.init_barrier(tile_memory(tile, GEOMETRY) + barrier * 8, arrivals, tile < tiles)
    ptx.init_barrier(feed + barrier * 8, gl.where(barrier < 2, 4, 8) * LANES, tile == 0)
    if GEOMETRY.partials_bytes:
        partials = tile_memory(tile, GEOMETRY) + GEOMETRY.tile_partials_offset
        ptx.init_barrier(partials + barrier * 8, zero + 1, (tile < tiles) & (barrier < 2))
    if GEOMETRY.cluster > 1:
        ptx.cluster_barrier()
    else:
        block_barrier()
