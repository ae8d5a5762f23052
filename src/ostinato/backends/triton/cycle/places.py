"""Finding a stage's reads and writes in memory."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ostinato.backends.triton.language import Fields, Value, Values
from ostinato.backends.triton.runtime.interpreter import store_rounded


class CycleArguments(NamedTuple):
    buffers: tuple[Any, ...]
    matrices: tuple[Any, ...]
    counters: Any
    batch: int
    steps: int
    reverse: int


class Item(NamedTuple):
    sequence: Value  # a column
    group: Value  # a column
    units: Value  # a row
    has_unit: Value
    stop: Value  # the sequence after the last


@triton.jit
def item_at(first: Value, line: Value, chunk: Value, stop: Value, STAGE: tl.constexpr) -> Item:
    """`line` counts from the sequence `first`."""
    lines = line + tl.arange(0, STAGE.lines)[:, None]
    units = chunk * STAGE.units + tl.arange(0, STAGE.units)[None, :]
    return Item(first + lines // STAGE.groups, lines % STAGE.groups, units, units < STAGE.width, stop)


@triton.jit
def rows_of(args: Fields, step: Value, sequence: Value, NUMBER: tl.constexpr, CONFIG: tl.constexpr) -> Value:
    BUFFER: tl.constexpr = CONFIG.buffers[NUMBER]
    if BUFFER.timing == "step":
        slot = tl.where(args.reverse != 0, args.steps - 1 - step, step)
    elif BUFFER.timing == "fixed":
        slot = step * 0
    else:
        slot = (step + (BUFFER.timing == "odd") * 1) & 1
    # The slot's part is a scalar, and the sequence's does not change from step to step.
    if BUFFER.is_shared:
        rows = args.buffers[NUMBER] + slot.to(tl.int64) * BUFFER.width + sequence * 0
    else:
        start = args.buffers[NUMBER] + slot.to(tl.int64) * args.batch * BUFFER.width
        rows = start + sequence.to(tl.int64) * BUFFER.width
    return rows


@triton.jit
def _place(args: Fields, step: Value, item: Item, ACCESS: tl.constexpr, CONFIG: tl.constexpr) -> Values:
    """Addresses and their mask: a column, if a group has one value. Nothing lies past the last step."""
    address = rows_of(args, step, item.sequence, ACCESS.buffer, CONFIG) + (
        ACCESS.column + item.group * ACCESS.group_stride
    )
    mask = item.sequence < tl.where(step < args.steps, item.stop, 0)
    if ACCESS.unit_stride != 0:
        address, mask = address + item.units, mask & item.has_unit
    return address, mask


@triton.jit
def load(args: Fields, step: Value, item: Item, ACCESS: tl.constexpr, CONFIG: tl.constexpr) -> Value:
    address, mask = _place(args, step, item, ACCESS, CONFIG)
    return tl.load(address, mask, 0, cache_modifier=CONFIG.cache)


@triton.jit
def store(args: Fields, step: Value, item: Item, value: Value, ACCESS: tl.constexpr, CONFIG: tl.constexpr) -> None:
    address, mask = _place(args, step, item, ACCESS, CONFIG)
    if ACCESS.unit_stride == 0:
        address, mask = address + item.units * 0, mask & (item.units == 0)
    store_rounded(address, value, mask)


@triton.jit
def evaluate(read: Values, item: Item, STAGE: tl.constexpr, CONFIG: tl.constexpr) -> Values:
    """The results, each in the item's shape even if it is a constant."""
    MATH: tl.constexpr = CONFIG.math
    is_real = item.has_unit & (item.sequence >= 0)
    results = STAGE.function([value.to(tl.float32) for value in read], MATH, (is_real,), STAGE)
    return [tl.where(tl.full(is_real.shape, 1, tl.int1), result, 0.0) for result in results]
