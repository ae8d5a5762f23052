"""How the blocks of a resident team hand each other numbered messages, through global memory.

Even and odd messages have a buffer each, and the initial output a third. A block writes number n + 2 only after it
has read every block's n + 1, and each of those was written after that block had finished reading n.

Small messages are polled. The lowest bit of each float32 is a tag that flips whenever its buffer is reused. Words are
written and read by relaxed atomic accesses, so one with the right tag is the right word, and no flag orders them.
Number n - 4 has n's tag, but the reader has since seen n - 2 there, and coherence forbids going back.

Large messages are counted. The block's barrier puts all its stores before one thread's releasing add, and a reader's
acquiring load of the counter comes before the barrier that shares the value with its block.
"""

import triton
import triton.language as tl

from ostinato.backends.triton.language import MAX_POLLS, Value, Values
from ostinato.backends.triton.runtime.interpreter import store_rounded
from ostinato.backends.triton.tiles.block import TileIndex

COUNTER_STRIDE = tl.constexpr(32)  # a cache line each
INITIAL_BUFFER = tl.constexpr(2)
NOT_A_NUMBER = tl.constexpr(0x7FC00000)  # one that does not depend on its last bit


@triton.jit
def buffer_of(number: Value) -> Value:
    """Message -1 is the initial output, which the host writes."""
    return tl.where(number < 0, INITIAL_BUFFER, number & 1)


@triton.jit
def _tag(number: Value) -> Value:
    """Set for the first use of each buffer, which starts as zeros."""
    return (number >> 1) & 1 ^ 1


@triton.jit
def _counter(counters: Value, where: TileIndex) -> Value:
    return counters + (where.tile * tl.num_programs(1) + where.direction) * COUNTER_STRIDE


@triton.jit
def _count_poll(polls: Value, CONFIG: tl.constexpr) -> Value:
    IS_AMD: tl.constexpr = CONFIG.platform == "hip"
    if polls == MAX_POLLS:
        tl.inline_asm_elementwise("s_trap 2" if IS_AMD else "trap;", "=v" if IS_AMD else "=r", [], tl.int32, False, 1)
    return polls + 1


@triton.jit
def write_words(address: Value, values: Value, mask: Value, number: Value, CONFIG: tl.constexpr) -> None:
    if CONFIG.exchange == "polled":
        words = tl.where(values == values, values.to(tl.int32, bitcast=True) & -2, NOT_A_NUMBER) | _tag(number)
        tl.atomic_xchg(address.to(tl.pointer_type(tl.int32)), words, mask, sem="relaxed")
    else:
        store_rounded(address, values, mask)


@triton.jit
def finish_message(counters: Value, where: TileIndex, CONFIG: tl.constexpr) -> None:
    if CONFIG.exchange == "counted":
        tl.debug_barrier()
        tl.atomic_add(_counter(counters, where), 1, sem="release")


@triton.jit
def await_message(counters: Value, where: TileIndex, number: Value, CONFIG: tl.constexpr) -> None:
    if CONFIG.exchange == "counted":
        polls, count = 0, (number + 1) * CONFIG.producers  # both sides may wrap around
        while tl.atomic_add(_counter(counters, where), 0, sem="acquire") - count < 0:
            polls = _count_poll(polls, CONFIG)


@triton.jit
def _load_tagged(addresses: Values, masks: Values, tag: Value) -> Values:
    words = ()
    for index in tl.static_range(len(addresses)):
        words += (tl.load(addresses[index].to(tl.pointer_type(tl.int32)), masks[index], tag, volatile=True),)
    return words


@triton.jit
def _any_stale(words: Values, tag: Value) -> Value:
    wrong = words[0] ^ tag
    for index in tl.static_range(1, len(words)):
        wrong |= words[index] ^ tag
    return tl.max(wrong & 1)


@triton.jit
def read_words(addresses: Values, masks: Values, number: Value, CONFIG: tl.constexpr) -> Values:
    """Parts of a message, with all their loads in flight at once."""
    if CONFIG.exchange == "polled":
        # Where threads hold copies of a word, a reduction checks only one of them.
        tl.static_assert(addresses[0].numel >= CONFIG.threads, "a polled piece needs a word for every thread")
        tag, polls = _tag(number), 0
        words = _load_tagged(addresses, masks, tag)
        while tl.where(number < 0, 0, _any_stale(words, tag)) != 0:
            words, polls = _load_tagged(addresses, masks, tag), _count_poll(polls, CONFIG)
        values = [(word & -2).to(tl.float32, bitcast=True) for word in words]
    else:
        values = [tl.load(addresses[at], masks[at], 0, cache_modifier=".cg") for at in tl.tuple(range(len(masks)))]
    return values
