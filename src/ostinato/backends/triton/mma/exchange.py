"""How a block's part of an operand reaches the blocks that multiply it: in a cluster, or through L2.

Either way each tile has two buffers, for even and odd operands. A block publishes number n + 2 only after its
products hold every block's n + 1, and each of those was published after that block had finished reading n. Where a
cluster splits the contraction, a block's products come from all of that cluster, so the same holds.

Remote partial sums have two inboxes, for the same reason: a sender of n + 2 has used the receiver's n + 1, which the
receiver made after it had read n. Within a block, one inbox is enough, since its product of n + 1 needs what the cell
made of n. The feeder runs ahead of all this, so it waits on a barrier until the product has freed a buffer.

In a cluster, `st.async` counts its bytes on the receiver's barrier with release semantics. The wait acquires at block
scope, where the PTX memory model asks for cluster scope. That rests on the hardware: the data is in the waiting
block's own shared memory, which no cache fronts. Even the narrowest cluster fence (`sync_restrict`) compiles to
nothing but a wait for every load in flight, which cost training 5 to 10%.
Bytes may arrive before they are expected: a phase also needs the arrival that announces them.

Through L2 there is no flag to order against the data. Each 32-bit word carries a tag that flips whenever its
buffer is reused, and is written and read by relaxed atomic accesses, so a word with the right tag is the right word.
Number n - 4 has n's tag, but the reader has since seen n - 2 there, and coherence forbids going back.

Reuse of a buffer is ordered by dependence, not by a release: the values of a read are in the message that answers it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ostinato.backends.triton.language import MAX_POLLS, Value, Values, ptx
from ostinato.backends.triton.mma.block import Block, Item
from ostinato.backends.triton.mma.lanes import row_lane
from ostinato.backends.triton.mma.operand import Encoded, has_values, scale_offset, to_words, value_offset
from ostinato.backends.triton.mma.smem import Buffer

TAG = gl.constexpr(1)  # a word's last bit, which is clear in a scale


@gluon.jit
def send_to_cluster(operand: Buffer, encoded: Encoded, has_row: Value, CONFIG: gl.constexpr) -> None:
    """Write this block's chunk into every block's operand."""
    GEOMETRY: gl.constexpr = CONFIG.geometry
    PRODUCT: gl.constexpr = GEOMETRY.product
    TURNS: gl.constexpr = 2 if GEOMETRY.lane_units == 1 else 1  # lanes that hold the same word share the peers
    LAST_PEER: gl.constexpr = GEOMETRY.blocks - 1
    lane, barrier = row_lane(), operand.barrier
    chunk = operand.address + gl.program_id(0) % GEOMETRY.blocks * PRODUCT.chunk_bytes
    parts = [to_words(values, CONFIG.format) for values in encoded.parts[0]]
    messages = ()
    for first in gl.static_range(0, GEOMETRY.blocks, TURNS):
        for part in gl.static_range(PRODUCT.parts):
            address = chunk + value_offset(PRODUCT) // 4 * 4 + part * PRODUCT.part_bytes
            messages += (ptx.message(address, barrier, parts[part], gl.minimum(first + lane % TURNS, LAST_PEER)),)
    if GEOMETRY.blocks % TURNS == 0:
        ptx.send(messages, has_row & has_values(PRODUCT))
    else:
        ptx.send(messages[: len(messages) - PRODUCT.parts], has_row)
        ptx.send(messages[len(messages) - PRODUCT.parts :], has_row & (lane % TURNS == 0))
    if PRODUCT.scaled:
        scale_address = chunk + scale_offset(PRODUCT)
        scale = ptx.message(scale_address, barrier, (encoded.inverse_scale,), gl.minimum(lane, LAST_PEER))
        ptx.send((scale,), has_row & (lane <= LAST_PEER))


@gluon.jit
def posted_operand(buffer: Value, block: Block, item: Item, READER: gl.constexpr) -> Value:
    """An item's operand in global memory: the share of the readers that have this block's rank in their cluster."""
    tile = (block.direction * gl.num_programs(1) + block.team) * block.tiles + item.tile
    share = (tile * 2 + (item.step & 1)) * READER.product.reducers + block.index % READER.product.reducers
    return buffer + share * (READER.gathered_bytes // 4)


@gluon.jit
def tag_of(number: Value) -> Value:
    """Set for the first use of each buffer, which starts as zeros."""
    return ~number >> 1 & TAG


@gluon.jit
def post(chunks: Value, encoded: Encoded, number: Value, FORMAT: gl.constexpr, PRODUCT: gl.constexpr) -> None:
    """Write this block's chunks to global memory, for the `PRODUCT` that reads them."""
    lane, tag = row_lane(), tag_of(number)
    start, exists = chunks + value_offset(PRODUCT) // 4, has_values(PRODUCT) & (value_offset(PRODUCT) % 4 == 0)
    for gate in gl.static_range(len(encoded.parts)):
        for part in gl.static_range(PRODUCT.parts):
            words = [word & ~TAG | tag for word in to_words(encoded.parts[gate][part], FORMAT)]
            ptx.store_relaxed(start + (gate * PRODUCT.chunk_bytes + part * PRODUCT.part_bytes) // 4, words, exists)
    if PRODUCT.scaled:
        scale = encoded.inverse_scale | tag
        address = chunks + (lane * PRODUCT.chunk_bytes + scale_offset(PRODUCT)) // 4
        ptx.store_relaxed(address, (scale,), lane < len(encoded.parts))


@gluon.jit
def _wrong_bits(words: Values, tag: Value) -> Value:
    return (words[0] ^ tag) | (words[1] ^ tag) | (words[2] ^ tag) | (words[3] ^ tag)


@gluon.jit
def _any_stale(vectors: Values, tag: Value) -> Value:
    wrong = 0
    for index in gl.static_range(len(vectors)):
        wrong |= _wrong_bits(vectors[index], tag)
    return ptx.any_in_warp(wrong & TAG)


@gluon.jit
def polled_words(ROUND: gl.constexpr, GEOMETRY: gl.constexpr) -> Values:
    """Where in an operand the vectors start that a thread of the feeder copies in one round."""
    own, words = ptx.thread_index() % 128 * 4, ()
    for index in gl.static_range(ROUND * GEOMETRY.polled_vectors, (ROUND + 1) * GEOMETRY.polled_vectors):
        if (index + 1) * 2048 <= GEOMETRY.gathered_bytes:
            words += (ptx.opaque(own).to(gl.int64) + index * 512,)
        elif index * 2048 < GEOMETRY.gathered_bytes:  # spare threads repeat the last vector
            words += (gl.minimum(own + index * 512, GEOMETRY.gathered_bytes // 4 - 4).to(gl.int64),)
    return words


@gluon.jit
def poll(pointers: Values, number: Value) -> Values:
    """Vectors of operand `number`, once all have been posted."""
    tag = tag_of(number)
    vectors = [ptx.load_relaxed(pointer) for pointer in pointers]
    polls = 0
    while _any_stale(vectors, tag):
        reread = ()
        for index in gl.static_range(len(pointers)):
            is_stale = _wrong_bits(vectors[index], tag) & TAG
            reread += (ptx.reload_relaxed(pointers[index], vectors[index], is_stale),)
        vectors = reread
        polls += 1
        if polls == MAX_POLLS:
            ptx.trap()
    return vectors


@gluon.jit
def store_untagged(addresses: Values, vectors: Values) -> None:
    for index in gl.static_range(len(addresses)):
        ptx.store_shared(addresses[index], [word & ~TAG for word in vectors[index]], True)
