"""Where the threads of a team must wait: before a stage that touches what another has touched, if either writes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy

from ostinato.backends.triton.cycle.config import Product, Units
from ostinato.spec.cycle import Cycle

NOBODY, SEVERAL = -1, -2
STEPS = 3  # after which a buffer's slots repeat


class Touch(NamedTuple):
    buffer: int
    writes: bool
    blocks: numpy.ndarray  # [rows, columns]: who touches each element of a tile


def waits_of(cycle: Cycle, stages: Sequence[Units | Product], rows: int, team: int) -> tuple[str, ...]:
    changing = cycle.written.union(*cycle.carries)
    touches = [[own for own in _touches(cycle, stage, rows, team) if own.buffer in changing] for stage in stages]
    waits = [""] * len(stages)
    for scope in ("team", "block"):
        while (stage := _first_hazard(cycle, touches, waits, scope)) is not None:
            waits[stage] = scope
    return tuple(waits)


def _first_hazard(cycle: Cycle, touches: list[list[Touch]], waits: list[str], scope: str) -> int | None:
    earlier: list[tuple[tuple[int, int], Touch]] = []
    for step in range(STEPS):
        for stage, own in enumerate(touches):
            if waits[stage] in ("team", scope):
                earlier = []
            placed = [(_memory(cycle, touch.buffer, step), touch) for touch in own]
            if any(here == there and _clash(new, old, scope) for here, new in placed for there, old in earlier):
                return stage
            earlier += placed
    return None


def _memory(cycle: Cycle, buffer: int, step: int) -> tuple[int, int]:
    """A buffer that stands for its allocation, and the slot."""
    is_kept, before = cycle.buffers[buffer].timing == "step", {after: before for before, after in cycle.carries}
    if buffer in before or buffer in before.values():
        slot = step + (buffer in before)
        return before.get(buffer, buffer), slot if is_kept else slot % 2
    return buffer, step * is_kept


def _clash(new: Touch, old: Touch, scope: str) -> bool:
    shared = (new.blocks != NOBODY) & (old.blocks != NOBODY)
    if scope == "team":
        shared &= (new.blocks != old.blocks) | (new.blocks == SEVERAL)
    return (new.writes or old.writes) and bool(shared.any())


def _touches(cycle: Cycle, stage: Units | Product, rows: int, team: int) -> Iterator[Touch]:
    def touch(buffer: int, writes: bool, columns: numpy.ndarray, items: numpy.ndarray) -> Touch:
        """`items` is [rows or 1, units], and `columns` has each unit's."""
        blocks, table = (
            numpy.broadcast_to((stage.first_rank + items) % team, (rows, len(columns))),
            numpy.full((rows, cycle.buffers[buffer].width), NOBODY),
        )
        table[:, columns] = blocks
        row, unit = (table[:, columns] != blocks).nonzero()
        table[row, columns[unit]] = SEVERAL
        return Touch(buffer, writes, table)

    if isinstance(stage, Product):
        own, chunks = stage.multiply, stage.tile.blocks
        block, result = numpy.divmod(results := numpy.arange(own.blocks * own.width), own.width)
        yield touch(own.result, True, results, block * chunks + result % stage.width // stage.tile.units)
        operands = numpy.arange(own.blocks * own.depth)  # its first two readers stand for all
        readers = [operands // own.depth * chunks + chunk for chunk in range(min(2, chunks))]
        yield touch(own.operand, False, numpy.tile(operands, len(readers)), numpy.concatenate(readers))
        return
    group, unit = numpy.divmod(numpy.arange(stage.groups * stage.width), stage.width)
    items = (numpy.arange(rows)[:, None] * stage.groups + group) // stage.lines * stage.chunks + unit // stage.units
    for writes, accesses in enumerate((stage.reads, stage.writes)):
        for access in accesses:
            yield touch(access.buffer, bool(writes), access.columns(stage.groups, stage.width), items)
