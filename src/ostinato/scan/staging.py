"""Cutting a step's graph into what runs before the scan, the stages of its cycle, and what runs after it."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from math import inf
from typing import NamedTuple

import torch

from ostinato.cells.graph import Node, inputs, schedule, substitute
from ostinato.scan.columns import Pattern
from ostinato.scan.graph import VIEWS, Obstacle, Scope, Value, joined, ordered
from ostinato.scan.lowering import Lowering, Product, Write
from ostinato.scan.parts import frontier
from ostinato.scan.tracing import Graph
from ostinato.spec.adjoint import pointwise
from ostinato.spec.cycle import Access, Cycle, Multiply, Pointwise, room_for_product


@dataclass(frozen=True, eq=False)
class Staged:
    cycle: Cycle
    inputs: dict[int, Value]  # what is in each buffer that it only reads
    matrices: list[Value]
    results: dict[Value, int]  # the buffer of each value that the rest of the step needs


def staged(graph: Graph, batch: int) -> Staged:
    """Pointwise work after the cycle joins it where it can."""
    cycle = [value for value in ordered(graph.leaving) if value.scope == Scope.STATE]
    if unfit := next((own for own in graph.entering if not own.dtype.is_floating_point), None):
        raise Obstacle(f"the step changes a state of {unfit.dtype}")
    is_double = any(value.dtype == torch.float64 and value.shape for value in (*cycle, *graph.entering))
    dtype, inside = torch.float64 if is_double else torch.float32, {*cycle, *graph.entering}
    try:
        return _staged(graph, Lowering(batch, dtype), _with_borders(graph, inside, batch))
    except Obstacle:
        return _staged(graph, Lowering(batch, dtype), inside)


def _with_borders(graph: Graph, cycle: set[Value], batch: int) -> set[Value]:
    inside = set(cycle)
    for value in ordered(graph.outputs, cycle):
        is_light = (
            (value.is_pointwise or value.op in (*VIEWS, "item"))
            and value.shape[:1] == (batch,)
            and value.scope == Scope.STATE
            and (value.dtype.is_floating_point or value.dtype == torch.bool)  # a float would round a large integer
        )
        # What broadcasts to more than its operands hold is better left to PyTorch, and so is a mere view.
        is_light = is_light and (value.op == "cat" or any(own.size == value.size for own in value.operands))
        if is_light and all(own in inside or own.scope != Scope.STATE for own in value.operands):
            inside.add(value)
    return inside


def _staged(graph: Graph, lowering: Lowering, inside: set[Value]) -> Staged:
    for state in graph.entering:
        lowering.add_state(state)
    afters = [lowering.carries[state].after for state in graph.entering]
    for buffer, value in zip(afters, graph.leaving, strict=True):
        lowering.write(buffer, value)
    states = {_unshaped(value): buffer for buffer, value in zip(afters, graph.leaving, strict=True)}
    results = {}
    for value in frontier(graph, inside, lowering.batch):
        if value in states and value.dtype == lowering.dtype:
            results[value] = states[value]
        else:
            dtype = value.dtype if value.dtype.is_floating_point and value.dtype.itemsize > 1 else None
            results[value] = lowering.new_buffer(value.size // lowering.batch, dtype)
            lowering.write(results[value], value)
    return _assembled(lowering, results)


def _unshaped(value: Value) -> Value:
    return value.args[0] if value.op == "reshape" else value


class _Slot(NamedTuple):
    """Writes with the same one share a stage."""

    level: int
    width: int
    size: int


def _assembled(lowering: Lowering, results: dict[Value, int]) -> Staged:
    """Each stage comes as early as what it reads allows. What nothing reads is left out."""
    writes_to, products = defaultdict(list), {own.result: own for own in lowering.products.values()}
    for write in lowering.writes:
        writes_to[write.buffer].append(write)
    levels: dict[Write | int, int] = {}

    readers: defaultdict[int, list[Write | int]] = defaultdict(list)

    @cache
    def level_of(buffer: int) -> int:
        if buffer in products:
            readers[products[buffer].operand].append(buffer)
            levels[buffer] = level_of(products[buffer].operand) + 1
            return levels[buffer]
        for write in writes_to[buffer]:
            read = [lowering.leaves[node][0] for node in schedule([write.term.node]) if node in lowering.leaves]
            for own in read:
                readers[own].append(write)
            levels[write] = 1 + max(map(level_of, read), default=0)
        return max((levels[write] for write in writes_to[buffer]), default=0)

    for buffer in (*(carry.after for carry in lowering.carries.values()), *results.values()):
        level_of(buffer)
    slots = _slots({write: level for write, level in levels.items() if isinstance(write, Write)})
    for slot in sorted(slots):  # a stage that nothing waits for joins a later one
        needed = min((levels[reader] for write in slots[slot] for reader in readers[write.buffer]), default=inf)
        sizes = {write.term.size for write in slots[slot]} - {0}
        later = (own for own in sorted(slots) if slot.level < own.level < needed and own.width == slot.width)
        if joining := next((own for own in later if sizes <= {own.size}), None):
            levels |= dict.fromkeys(slots[slot], joining.level)
            slots[joining] += slots.pop(slot)
    used = [products[buffer] for buffer in levels if isinstance(buffer, int)]
    stages: list[tuple[int, Pointwise | Multiply]] = [
        (levels[own.result], Multiply(own.operand, own.result, number, own.blocks, own.width, own.depth))
        for number, own in enumerate(used)
    ]
    earlier: list[Write] = []
    for slot in sorted(slots):
        stages.append(
            (slot.level, _pointwise(lowering, slot, slots[slot], [own for own in earlier if levels[own] < slot.level]))
        )
        earlier += slots[slot]
    buffers = list(lowering.buffers)
    for own in used:
        buffers[own.result] = buffers[own.result]._replace(width=room_for_product(own.blocks, own.width))
    in_order = tuple(stage for _, stage in sorted(stages, key=lambda pair: pair[0]))
    cycle = Cycle(tuple(buffers), in_order, tuple(lowering.carries.values()), lowering.dtype)
    inputs = {buffer: value for (value, _), buffer in lowering.hoisted.items() if buffer in cycle.read}
    return Staged(cycle, inputs, [*map(_matrix, used)], results)


def _matrix(product: Product) -> Value:
    return joined(product.matrices, 1, product.matrices[0].dtype)


def _slots(levels: dict[Write, int]) -> dict[_Slot, list[Write]]:
    slots: dict[_Slot, list[Write]] = {}
    for write in sorted(levels, key=lambda own: not own.term.size):
        own = _Slot(levels[write], write.width, write.term.size or write.width)
        if not write.term.size:
            own = next((slot for slot in slots if slot[:2] == own[:2]), own)
        slots.setdefault(own, []).append(write)
    return slots


def _pointwise(lowering: Lowering, slot: _Slot, writes: list[Write], earlier: list[Write]) -> Pointwise:
    def access(buffer: int, pattern: Pattern) -> Access:
        stride = pattern.group_stride if pattern.size else slot.size * pattern.unit_stride
        return Access(buffer, pattern.first, stride, pattern.unit_stride)

    leaves: dict[Node, Access] = {node: access(*place) for node, place in lowering.leaves.items()}
    # What an earlier stage has stored in full is read, and not computed again.
    stored = {
        own.term.node: access(own.buffer, Pattern(own.column, 1))
        for own in earlier
        if own.width == slot.width
        and own.term.size in (0, slot.size)
        and own.term.node.operands
        and not own.is_by_group
        if lowering.buffers[own.buffer].dtype == lowering.dtype
    }
    stand_ins = dict(zip(stored, inputs("stored", len(stored)), strict=True))
    nodes = substitute(tuple(write.term.node for write in writes), stand_ins)
    targets = [
        Access(own.buffer, 0, 1, 0) if own.is_by_group else access(own.buffer, Pattern(own.column, 1)) for own in writes
    ]
    leaves |= {stand_ins[node]: own for node, own in stored.items()}
    return pointwise(slot.width // slot.size, slot.size, leaves, dict(zip(targets, nodes, strict=True)))
