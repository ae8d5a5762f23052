"""Reductions across the units of a cluster.

The 16 lanes of a sequence sum their block's units with shuffles, and each sends the result to one block. Every block
then adds the same numbers in the same order. A variance takes no round of its own: squares are summed beside the
values, around an anchor that keeps them from cancelling. It is a block's first unit, and then the first block's mean.

A tile has two buffers and two barriers, for even and odd rounds. A warp sends round n + 2 only after all of round
n + 1 has reached its block, and every warp of the cluster sent that after it had read round n. Each block waits for
all its sums, so none reaches a block that has ended. `exchange` says why the wait has block scope.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ostinato.backends.triton.language import Value, Values, pairwise_sum, ptx
from ostinato.backends.triton.mma.geometry import PARTIALS_BYTES, ROW_LANES
from ostinato.backends.triton.mma.lanes import own_row, row_lane, to_lane_values
from ostinato.backends.triton.mma.smem import Buffer, await_cluster_bytes

VECTOR_BYTES = gl.constexpr(PARTIALS_BYTES)
ROW_BYTES = gl.constexpr(16 * ROW_LANES)


@gluon.constexpr_function
def _levels(lanes: int) -> int:
    return (lanes - 1).bit_length()


@gluon.constexpr_function
def _vector_words(words: int) -> int:
    return words if words <= 2 else 4


@gluon.jit
def _add_across(words: Values, LANES: gl.constexpr) -> Values:
    for level in gl.static_range(_levels(LANES)):
        words = [word + ptx.from_lane(word, 1 << level) for word in words]
    return words


@gluon.jit
def _recentred(words: Values, anchors: Values, count: Value) -> Values:
    """From sums, and then sums of squares, around some anchors to sums around zero and squares around the mean."""
    SUMS: gl.constexpr = len(words) - len(anchors)
    sums, squares = (), ()
    for index in gl.static_range(len(anchors)):
        sums += (words[index] + anchors[index] * count,)
        around_mean = words[SUMS + index] - words[index] * (words[index] * (1.0 / count))
        squares += (gl.maximum(around_mean, 0.0, tl.PropagateNan.ALL),)
    return sums + words[len(anchors) : SUMS] + squares


@gluon.jit
def _in_block(values: Values, VARIED: gl.constexpr, is_real: Value, count: Value) -> Values:
    """Each value's sum over this block's units, and then the first ones' squared deviations from its mean."""
    reals, sums, squares, anchors = to_lane_values(is_real), (), (), ()
    for index in gl.static_range(len(values)):
        terms = to_lane_values(gl.where(is_real, values[index], 0.0))
        if index < VARIED:
            anchors += (ptx.from_first_of_16(terms[0]),)
            terms = [gl.where(reals[own], terms[own] - anchors[index], 0.0) for own in gl.tuple(range(len(terms)))]
            squares += (pairwise_sum([term * term for term in terms]),)
        sums += (pairwise_sum(terms),)
    return _recentred(_add_across(sums + squares, 16), anchors, count)


@gluon.jit
def _load_words(address: Value, WORDS: gl.constexpr) -> Values:
    words = ()
    for first in gl.static_range(0, WORDS, 4):
        words += ptx.load_shared(address + first // 4 * VECTOR_BYTES, _vector_words(WORDS), gl.float32)
    return words[:WORDS]


@gluon.jit
def _in_cluster(received: Value, SUMS: gl.constexpr, VARIED: gl.constexpr, STAGE: gl.constexpr) -> Values:
    """As `_in_block`, over all the units. A lane brings one block's words."""
    UNITS: gl.constexpr = STAGE.block_units
    BLOCKS: gl.constexpr = (STAGE.width + UNITS - 1) // UNITS
    block = row_lane() % (1 << _levels(BLOCKS))
    words = _load_words(received + block * 16, SUMS + VARIED)
    if 1 << _levels(BLOCKS) != BLOCKS:
        words = [gl.where(block < BLOCKS, word, 0.0) for word in words]
    count = gl.minimum(gl.maximum(STAGE.width - block * UNITS, 0), UNITS).to(gl.float32)
    anchors = [total * (1 / UNITS) for total in _load_words(received, VARIED)]
    sums, squares = (), ()
    for index in gl.static_range(VARIED):
        offsets = words[index] - anchors[index] * count
        sums += (offsets,)
        squares += (words[SUMS + index] + offsets * (offsets * (1.0 / gl.maximum(count, 1.0))),)
    return _recentred(_add_across(sums + words[VARIED:SUMS] + squares, BLOCKS), anchors, STAGE.width * 1.0)


@gluon.jit
def reduce_in_cluster(
    values: Values, VARIED: gl.constexpr, across: Values, ROUND: gl.constexpr, STAGE: gl.constexpr
) -> Values:
    """As `reduce_in_block`."""
    UNITS: gl.constexpr = STAGE.block_units
    BLOCKS: gl.constexpr = (STAGE.width + UNITS - 1) // UNITS
    WORDS: gl.constexpr = len(values) + VARIED
    is_real, memory, buffer_bytes, step, rank, tile_rows = across
    # A constant where the blocks are equal, which spares a division at run time.
    own_units = gl.minimum(STAGE.width - rank * UNITS, UNITS) if STAGE.width % UNITS else gl.to_tensor(UNITS)
    words = _in_block(values, VARIED, is_real, own_units.to(gl.float32))
    words += words[:1] * 3  # fills the last message

    number, lane = step * STAGE.rounds + ROUND, row_lane()
    row = memory + 16 + (number & 1) * buffer_bytes + own_row() * ROW_BYTES
    buffer = Buffer(row, memory + (number & 1) * 8, number >> 1 & 1)
    messages = ()
    for first in gl.static_range(0, WORDS, 4):
        address, vector = row + first // 4 * VECTOR_BYTES + rank * 16, words[first : first + _vector_words(WORDS)]
        messages += (ptx.message(address, buffer.barrier, vector, gl.minimum(lane, BLOCKS - 1)),)
    ptx.send(messages, (own_row() < tile_rows) & (lane < BLOCKS))
    count = tile_rows * (4 * BLOCKS * len(messages) * _vector_words(WORDS))
    await_cluster_bytes(buffer, count, ptx.thread_index() % 128 == 0)

    words = _in_cluster(row, len(values), VARIED, STAGE)
    results = words[: len(values)] + [squares * (1 / STAGE.width) for squares in words[len(values) :]]
    return [gl.full(is_real.shape, result, gl.float32, is_real.type.layout) for result in results]
