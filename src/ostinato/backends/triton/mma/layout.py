"""Which thread holds what in a block's product. These are flat integer functions, so tests run them without a GPU.

           chunks of the operand, each one gate of one producing block
         ┌── depth warp 0 ──┬── depth warp 1 ──┐
output   │ chunk 0 │ chunk 1│ chunk 2 │ chunk 3│    A chunk is pieces of 16 columns. One tile of 16 results
warp 0   │ tile 0  │        │         │        │    times one piece is a fragment: one mma.m16n8k16.
         │ tile 1  │        │         │        │
         ├─────────┴────────┼─────────┴────────┤    Results are numbered [reducer][gate][unit].
warp 1   │                  │                  │    Lane 4g + q holds adjacent results as the mma's rows g and
         └──────────────────┴──────────────────┘    g + 8, reads sequence g, and sums sequences 2q and 2q + 1.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ostinato.backends.triton.language import Value, Values


@gluon.jit
def first_result(thread: Value, PRODUCT: gl.constexpr) -> Value:
    of_warp = thread // 32 % PRODUCT.output_warps * PRODUCT.warp_tiles * 16
    return of_warp + thread % 32 // 4 * (2 * PRODUCT.tiles_per_message)


@gluon.jit
def tile_result(first: Value, TILE: gl.constexpr, PRODUCT: gl.constexpr) -> Value:
    """The first of a thread's two in a tile. The tiles of one message interleave, so that its results are adjacent."""
    GROUP: gl.constexpr = PRODUCT.tiles_per_message
    return first + TILE // GROUP * GROUP * 16 + TILE % GROUP * 2


@gluon.jit
def weight_row(result: Value, first_reducer: Value, PRODUCT: gl.constexpr) -> Values:
    """The gate and the unit."""
    unit = (first_reducer + result // (PRODUCT.gates * PRODUCT.units)) * PRODUCT.units + result % PRODUCT.units
    return result // PRODUCT.units % PRODUCT.gates, unit


@gluon.jit
def chunk_origin(
    thread: Value, WARP_CHUNK: gl.constexpr, rank: Value, GATES: gl.constexpr, PRODUCT: gl.constexpr
) -> Values:
    """The producer and the gate of one of a warp's chunks. A cluster's blocks take the producers in turn."""
    chunk = thread // 32 // PRODUCT.output_warps * PRODUCT.warp_chunks + WARP_CHUNK
    return chunk // GATES * PRODUCT.reducers + rank, chunk % GATES


@gluon.jit
def weight_column(thread: Value, producer: Value, PIECE: gl.constexpr, PRODUCT: gl.constexpr) -> Value:
    """The first of a thread's four. Any order of the contraction will do: here a lane has a quarter of each slice."""
    SLICE: gl.constexpr = PRODUCT.slice_width
    column = producer * PRODUCT.chunk_width + thread % 4 * (SLICE // 4)
    return column + (PIECE * 16 // SLICE * SLICE + PIECE * 16 % SLICE // 4)


@gluon.jit
def operand_byte(sequence: Value, column: Value, PRODUCT: gl.constexpr) -> Value:
    """In one part of a chunk, which is [slice][sequence][slice_width]."""
    SLICE: gl.constexpr = PRODUCT.slice_width
    return ((column // SLICE * 8 + sequence) * SLICE + column % SLICE) * 2


@gluon.jit
def lane_byte(thread: Value, PRODUCT: gl.constexpr) -> Value:
    """Where a thread reads in each slice. A warp's reads are contiguous, so they meet no bank conflict."""
    return thread % 32 * (PRODUCT.slice_width // 2)


@gluon.jit
def inbox_source(warp: Value, rank: Value, PRODUCT: gl.constexpr) -> Value:
    """Where a warp's partial sums go in an inbox, which is [source][sequence][gate][unit]."""
    return rank * PRODUCT.depth_warps + warp // PRODUCT.output_warps
