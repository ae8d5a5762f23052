"""A cell's graph as vector code over one sequence's units.

Each round of reductions takes one pass over the units, and a last pass makes the results. What a later pass needs
of an earlier one waits in rows of scratch memory.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from ostinato.backends.simd import functions
from ostinato.backends.simd.language import INT, Value, Variable, code, loop, shuffle, splat, where, widened
from ostinato.backends.simd.memory import Floats, first_lanes, vectors_in
from ostinato.cells import Cell
from ostinato.cells.graph import ONE, Node, Nodes, Program, apply, inputs, schedule, substitute
from ostinato.cells.tracing import trace

(WIDTH,) = inputs("width", 1)

OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "eq")},
    **{name: getattr(functions, name) for name in ("exp", "log", "expm1", "log1p", "erf", "sqrt", "sigmoid", "tanh")},
    **{name: getattr(functions, name) for name in ("sin", "cos", "floor")},
    "div": operator.truediv,
    "abs": functions.absolute,
    "maximum": lambda a, b: where((a > b) | ~(a == a), a, b),
    "minimum": lambda a, b: where((a < b) | ~(a == a), a, b),
    "relu": lambda a: where(a < 0.0, 0.0, a),
    "detach": lambda a: a,
    "surrogate": lambda result, operand, slope: result,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "where": where,
}

REDUCTIONS = {"sum": (operator.add, 0.0), "peak": (OPERATIONS["maximum"], -math.inf)}  # how, and from what

Loader = Callable[[Value, Value], Value]  # (first unit, units that remain) -> a vector


def _reading(node: Node) -> tuple[Callable[..., Value], Nodes]:
    """The function that makes a node, and its operands. Two forms would otherwise cancel in a saturated gate."""
    if node.operation == "sub" and node.operands[0] is ONE:
        last = node.operands[1]
        if last.operation == "sigmoid":
            return functions.sigmoid_complement, last.operands
        if last.operation == "mul" and (factor := last.operands[0]) is last.operands[1] and factor.operation == "tanh":
            return functions.tanh_slope, factor.operands
    return OPERATIONS[node.operation], node.operands


def _with_sums_alone(results: Nodes) -> Nodes:
    while variance := next((node for node in schedule(results) if node.operation == "variance"), None):
        (operand,) = variance.operands
        deviation = operand - apply("sum", operand) / WIDTH
        results = substitute(results, {variance: apply("sum", deviation * deviation) / WIDTH})
    return results


class Passes:
    """Its repr is the whole graph, since that names its machine code."""

    def __init__(self, results: Nodes) -> None:
        self.results = _with_sums_alone(results)
        self.rounds = Program({}, self.results).rounds
        self.bodies: list[list[Node]] = []
        self.rows: dict[Node, int] = {}  # of scratch memory
        done: set[Node] = set()
        uniform = {WIDTH}  # the same for every unit, so the compiler moves them out of the loop
        for node in schedule(self.results):
            if node.reduces or node.is_constant or (node.operands and uniform.issuperset(node.operands)):
                uniform.add(node)
        for targets in (*([node.operands[0] for node in sums] for sums in self.rounds), self.results):
            body = self._needed(targets, done)
            for node in body:
                if node in done:
                    self.rows.setdefault(node, len(self.rows))
            done |= {node for node in body if node.operands and not node.is_mask and node not in uniform}
            self.bodies.append(body)

    @staticmethod
    def _needed(targets: Any, done: set[Node]) -> list[Node]:
        order, wanted = schedule(targets), set(targets)
        for node in reversed(order):
            if node in wanted and node.operands and not (node.reduces or node in done):
                wanted.update(_reading(node)[1])
        return [node for node in order if node in wanted]

    def __repr__(self) -> str:
        place = {node: index for index, node in enumerate(schedule(self.results))}
        nodes = [(node.operation, node.payload, *map(place.get, node.operands)) for node in place]
        return repr((nodes, [place[node] for node in self.results]))

    def run(
        self, loaders: Mapping[Node, Loader], start: Value, stop: Value, scratch: Floats, pitch: Value
    ) -> Iterator[tuple[Value, Value, list[Value]]]:
        """For each vector of the last pass: its first unit, the units that remain, and the results."""
        known, stored = {WIDTH: (stop - start).to("sitofp", code.vector.element)}, set()
        for body, sums in zip(self.bodies, (*self.rounds, ()), strict=True):
            totals = {node: Variable(splat(REDUCTIONS[node.operation][1])) for node in sums}
            for unit, count in vectors_in(start, stop) if sums else _interleaved_vectors(start, stop):
                values, fresh = {node: splat(value) for node, value in known.items()}, set()
                for node in (node for node in body if node not in known):
                    if node in stored:
                        values[node] = scratch.load(self.rows[node] * pitch + unit)
                    elif node.operands:
                        make, operands = _reading(node)
                        values[node] = make(*(values[operand] for operand in operands))
                    else:
                        values[node] = _constant(node) if node.is_constant else loaders[node](unit, count)
                    if node in self.rows and node not in stored:
                        scratch.store(self.rows[node] * pitch + unit, values[node])
                        fresh.add(node)
                for node, total in totals.items():
                    combine, neutral = REDUCTIONS[node.operation]
                    total.value = combine(total.value, where(first_lanes(count), values[node.operands[0]], neutral))
                if not sums:
                    yield unit, count, [values[node] for node in self.results]
            stored |= fresh
            known |= {node: _across_lanes(total.value, REDUCTIONS[node.operation][0]) for node, total in totals.items()}


def _interleaved_vectors(start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
    """A cell's chains of instructions are longer than a core looks ahead, so the vectors go two at a time."""
    lanes = code.lanes
    end = start + (stop - start + lanes - 1) // (2 * lanes) * (2 * lanes)
    with widened(2):
        yield from ((unit, stop - unit) for unit in loop(start, end, code.lanes))
    yield from vectors_in(end, stop)


def _constant(node: Node) -> Value:
    return splat(float(node.payload)) > 0.0 if node.is_mask else splat(node.payload)


def _across_lanes(total: Value, combine: Callable[..., Value]) -> Value:
    for bit in range(code.lanes.bit_length() - 1):
        total = combine(total, shuffle(total, total, [lane ^ 1 << bit for lane in range(code.lanes)]))
    return Value(code.builder.extract_element(total.ir, INT(0)))


@cache
def forward_passes(cell: Cell, saves: bool) -> Passes:
    """The new states, and if it saves, the slots and the states that the step read."""
    traced = trace(cell)
    saved = (*inputs("pre", traced.slots), *inputs("state", cell.states))
    return Passes(traced.step.results[0] + saved * saves)


@cache
def backward_passes(cell: Cell) -> Passes:
    """The gradients of the slots, of the vectors and of the states that the step read."""
    traced = trace(cell)
    slopes = dict(zip(traced.pullback.inputs, traced.slopes.results[0], strict=False))
    return Passes(substitute(sum(traced.pullback.results, ()), slopes))
