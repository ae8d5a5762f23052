"""Finding a stage's reads and writes in memory."""

from typing import NamedTuple

import triton
import triton.language as tl

from ostinato.backends.triton.language import Fields, Value, Values
from ostinato.backends.triton.runtime.interpreter import store_rounded


class CycleArguments(NamedTuple):
    buffers: tuple
    matrices: tuple
    counters: Value
    batch: int
    steps: int
    reverse: int


class Item(NamedTuple):
    sequence: Value  # a column
    group: Value  # a column
    units: Value  # a row
    exists: Value


@triton.jit
def item_at(first: Value, line: Value, chunk: Value, stop: Value, STAGE: tl.constexpr) -> Item:
    """`line` counts from the sequence `first`, and `stop` is the sequence after the last."""
    lines = line + tl.arange(0, STAGE.lines)[:, None]
    units = chunk * STAGE.units + tl.arange(0, STAGE.units)[None, :]
    sequence = first + lines // STAGE.groups
    return Item(sequence, lines % STAGE.groups, units, (sequence < stop) & (units < STAGE.width))


@triton.jit
def rows_of(args: Fields, step: Value, sequence: Value, NUMBER: tl.constexpr, CONFIG: tl.constexpr) -> Value:
    BUFFER: tl.constexpr = CONFIG.buffers[NUMBER]
    if BUFFER.timing == "step":
        slot = tl.where(args.reverse != 0, args.steps - 1 - step, step)
    elif BUFFER.timing == "fixed":
        slot = step * 0
    else:
        slot = (step + (BUFFER.timing == "odd") * 1) & 1
    if BUFFER.is_shared:
        row = slot.to(tl.int64) + sequence * 0
    else:
        row = slot.to(tl.int64) * args.batch + sequence
    return args.buffers[NUMBER] + row * BUFFER.width


@triton.jit
def _address(args: Fields, step: Value, item: Item, ACCESS: tl.constexpr, CONFIG: tl.constexpr) -> Value:
    start = rows_of(args, step, item.sequence, ACCESS.buffer, CONFIG) + (
        ACCESS.column + item.group * ACCESS.group_stride
    )
    return start + item.units * ACCESS.unit_stride


@triton.jit
def load(args: Fields, step: Value, item: Item, mask: Value, ACCESS: tl.constexpr, CONFIG: tl.constexpr) -> Value:
    return tl.load(_address(args, step, item, ACCESS, CONFIG), mask, 0, cache_modifier=CONFIG.cache)


@triton.jit
def store(
    args: Fields, step: Value, item: Item, value: Value, mask: Value, ACCESS: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    if ACCESS.unit_stride == 0:
        mask = mask & (item.units == 0)
    store_rounded(_address(args, step, item, ACCESS, CONFIG), value, mask)


@triton.jit
def evaluate(read: Values, item: Item, STAGE: tl.constexpr, CONFIG: tl.constexpr) -> Values:
    """The results, each in the item's shape even if it is a constant."""
    MATH: tl.constexpr = CONFIG.math
    results = STAGE.function([value.to(tl.float32) for value in read], MATH, (item.exists,), STAGE)
    return [tl.where(item.exists, result, 0.0) for result in results]
