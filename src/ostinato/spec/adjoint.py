"""The derivative of a cycle: its stages in the other order, each recomputed and pulled back.

Several stages may read one column, but a step writes each only once. So a buffer's gradient is a sum of layers, and
a read's part goes to the first layer that has its columns free. The layers of a state are carried to the step before,
and those of a constant add up over the steps.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, reduce
from operator import add
from typing import NamedTuple

import numpy

from ostinato.cells.graph import ZERO, Node, Program, apply, differentiable_inputs, inputs, schedule, substitute
from ostinato.cells.recording import record_pullback
from ostinato.spec.cycle import Access, Buffer, Carry, Cycle, Multiply, Pointwise, room_for_product


class Part(NamedTuple):
    """Of the gradient of an input or an initial state: a buffer, or its last value if it is carried."""

    buffer: int
    # For a read that repeats columns, the buffer has a column for each unit: the read, its groups and their size.
    repeated: tuple[Access, int, int] | None = None


class Adjoint(NamedTuple):
    cycle: Cycle  # its first buffers are the forward cycle's, and its matrices are that one's, transposed
    given: dict[int, int]  # the buffer for the gradient of each output
    parts: dict[int, list[Part]]
    results: dict[int, int]  # by matrix: the buffer with the gradient of its product


@dataclass
class _Layer:
    buffer: int  # that is written
    source: int  # where the same step or the one before finds that
    taken: numpy.ndarray


@cache
def adjoint_of(cycle: Cycle, given: frozenset[int], wanted: frozenset[int]) -> Adjoint:
    """`cycle` has kept all that it reads. Outputs are `given` gradients, and inputs are `wanted` ones."""
    return _Builder(cycle, given, wanted).adjoint


class _Stage:
    """A pointwise stage while it is being written."""

    def __init__(self, groups: int, size: int) -> None:
        self.groups, self.size = groups, size
        self.reads: dict[Access, Node] = {}
        self.writes: dict[Access, Node] = {}

    def read(self, access: Access) -> Node:
        return self.reads.setdefault(access, inputs("place", len(self.reads) + 1)[-1])

    def finished(self) -> Pointwise:
        return pointwise(self.groups, self.size, {node: own for own, node in self.reads.items()}, self.writes)


def pointwise(groups: int, size: int, leaves: dict[Node, Access], writes: dict[Access, Node]) -> Pointwise:
    """From expressions over any inputs, each of which stands for a read."""
    used = [node for node in schedule(writes.values()) if node in leaves]
    reads = tuple(dict.fromkeys(leaves[node] for node in used))
    arguments = dict(zip(reads, inputs("read", len(reads)), strict=True))
    results = substitute(tuple(writes.values()), {node: arguments[leaves[node]] for node in used})
    return Pointwise(groups, size, reads, tuple(writes), results)


class _Builder:
    def __init__(self, forward: Cycle, given: frozenset[int], wanted: frozenset[int]) -> None:
        self.forward, self.before = forward, {after: before for before, after in forward.carries}
        self.buffers = [own._replace(starts_zeroed=False) for own in forward.buffers]
        self.carries: list[Carry] = []
        self.layers: defaultdict[int, list[_Layer]] = defaultdict(list)
        self.parts: defaultdict[int, list[Part]] = defaultdict(list)
        self.results: dict[int, int] = {}
        self.sums: dict[int, int] = {}  # for a buffer that adds up over the steps, where its last value is
        self.given = {own: self._new(forward.buffers[own]._replace(timing="step")) for own in sorted(given)}
        self.inner = forward.written.union(self.before.values())
        # Every layer must be known first, since a stage also sums those that later stages wrote in the step after.
        stages = forward.stages[::-1]
        targets = [self._targets(stage, self.inner | wanted) for stage in stages]
        for owner, layers in self.layers.items():
            for layer in layers:
                is_partial = not layer.taken[: self._used_width(owner)].all()
                self.buffers[layer.buffer] = self.buffers[layer.buffer]._replace(starts_zeroed=is_partial)
        made = [own for pair in zip(stages, targets, strict=True) for own in self._pulled_back(*pair)]
        cycle = Cycle(tuple(self.buffers), tuple(made), tuple(self.carries), forward.dtype)
        self.adjoint = Adjoint(
            cycle.keeping(frozenset(self.results.values())), self.given, dict(self.parts), self.results
        )

    def _used_width(self, buffer: int) -> int:
        widths = (own.blocks * own.width for own in self.forward.products if own.result == buffer)
        return next(widths, self.buffers[buffer].width)

    def _new(self, buffer: Buffer) -> int:
        self.buffers.append(buffer)
        return len(self.buffers) - 1

    def _new_layer(self, owner: int, width: int) -> tuple[int, int]:
        """The buffer to write, and the one to read."""
        own, dtype = self.buffers[owner], self.forward.dtype
        if owner in self.forward.written:
            return (made := self._new(Buffer(width, dtype))), made
        if owner not in self.inner and own.timing == "step":
            return (made := self._new(Buffer(width, own.dtype, "step"))), made
        self.carries.append(
            carry := Carry(self._new(Buffer(width, dtype, "even")), self._new(Buffer(width, dtype, "odd")))
        )
        if owner not in self.inner:
            self.sums[carry.after] = carry.before
        return carry.after, carry.before

    def _claim(self, owner: int, columns: numpy.ndarray, width: int = 0) -> int:
        """A layer in which these columns are free. A product needs a whole one of its own `width`."""
        layer = next((own for own in self.layers[owner] if not (width or own.taken[columns].any())), None)
        if layer is None:
            usual = self._used_width(owner)
            layer = _Layer(*self._new_layer(owner, width or usual), numpy.zeros(usual, bool))
            self.layers[owner].append(layer)
            self.parts[owner].append(Part(layer.buffer))
        layer.taken[columns] = True
        return layer.buffer

    def _targets(self, stage: Pointwise | Multiply, differentiated: frozenset[int]) -> dict[int, Access]:
        """Where the gradient of each read goes."""
        if isinstance(stage, Multiply):
            columns, room = numpy.arange(stage.blocks * stage.depth), room_for_product(stage.blocks, stage.depth)
            return {0: Access(self._claim(stage.operand, columns, room), 0, 0, 1)}
        reached, targets = differentiable_inputs(stage.results), {}
        for place, (access, node) in enumerate(zip(stage.reads, stage.arguments, strict=True)):
            if node not in reached or access.buffer not in differentiated:
                continue
            columns = access.columns(stage.groups, stage.size)
            if access.buffer in self.inner or len(set(columns.tolist())) == len(columns):
                targets[place] = access._replace(buffer=self._claim(access.buffer, columns))
            else:
                targets[place] = stage.whole(self._new_layer(access.buffer, len(columns))[0])
                self.parts[access.buffer].append(Part(targets[place].buffer, (access, stage.groups, stage.size)))
        return targets

    def _sources(self, owner: int, columns: numpy.ndarray) -> list[int]:
        layers = self.layers[owner] + (self.layers[self.before[owner]] if owner in self.before else [])
        found = [layer.source for layer in layers if layer.taken[columns].any()]
        return [*found, self.given[owner]] if owner in self.given else found

    def _pulled_back(self, stage: Pointwise | Multiply, targets: dict[int, Access]) -> Iterator[Pointwise | Multiply]:
        if isinstance(stage, Pointwise):
            yield from self._pointwise(stage, targets)
            return
        width = stage.blocks * stage.width
        sources = self._sources(stage.result, numpy.arange(width))
        if len(sources) != 1:
            total = _Stage(1, width)
            terms = [total.read(Access(source, 0, width, 1)) for source in sources]
            sources = [self._new(Buffer(width, self.forward.dtype))]
            total.writes[Access(sources[0], 0, width, 1)] = reduce(add, terms, ZERO)
            yield total.finished()
        self.results[stage.matrix] = sources[0]
        yield Multiply(sources[0], targets[0].buffer, stage.matrix, stage.blocks, stage.depth, stage.width)

    def _pointwise(self, stage: Pointwise, targets: dict[int, Access]) -> Iterator[Pointwise]:
        own, seeds = _Stage(stage.groups, stage.size), []
        for access, result in zip(stage.writes, stage.results, strict=True):
            sources = self._sources(access.buffer, access.columns(stage.groups, stage.size))
            if sources and differentiable_inputs([result]):
                seed = reduce(add, (own.read(access._replace(buffer=source)) for source in sources))
                seeds.append((result, seed if access.unit_stride else seed / stage.size))
        gradients = (ZERO,) * len(stage.reads)
        if seeds:
            gradients = record_pullback(Program({"read": len(stage.reads)}, tuple(own for own, _ in seeds)), stage.size)
            known = dict(zip(stage.arguments, map(own.read, stage.reads), strict=True))
            known |= zip(inputs("state_gradients", len(seeds)), (seed for _, seed in seeds), strict=True)
            gradients = substitute(gradients, known)
        later = []
        for place, target in targets.items():
            gradient = gradients[place]
            if target.buffer in self.sums:
                gradient = own.read(target._replace(buffer=self.sums[target.buffer])) + gradient
            if not target.unit_stride and stage.size > 1 and gradient is not ZERO:
                gradient = apply("sum", gradient)
            if not target.group_stride and stage.groups > 1:  # all groups read one column
                later.append(across := _Stage(1, stage.groups))
                sums = self._new(Buffer(stage.groups, self.forward.dtype))
                across.writes[target] = apply("sum", across.read(Access(sums, 0, stage.groups, 1)))
                target = Access(sums, 0, 1, 0)
            own.writes[target] = gradient
        yield from (each.finished() for each in (own, *later) if each.writes)
