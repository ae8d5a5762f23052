"""A cycle of one product and one pointwise stage is a layer with a cell, and runs on the kernels of those."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ostinato.cells import Cell
from ostinato.cells.definition import Tensors
from ostinato.cells.graph import ZERO, Node, Nodes, Program, differentiable_inputs, inputs, schedule, substitute
from ostinato.cells.tracing import only_summed, trace
from ostinato.scan.graph import Scope, Value, joined
from ostinato.scan.staging import Staged
from ostinato.spec.cycle import Access, Multiply, Pointwise
from ostinato.spec.network import MAX_HEADS, FedNetwork, Network
from ostinato.spec.step import Step


class AsLayer(NamedTuple):
    network: Network
    x: Value
    weights: list[Value]  # for each kind in turn, with a first axis for any heads
    states: list[int | Value | None]  # each starts as one of the step's, as a constant, or at zero
    results: list[int]  # the state that is each of the cycle's results


@dataclass(frozen=True)
class _Function:
    results: Nodes
    program: Program = field(compare=False)

    def __call__(self, x: Tensors, r: Tensors, state: Tensors, /, **vectors: Tensor) -> Tensors:
        return self.program(x, r, state, tuple(vectors.values()))


class _Read(NamedTuple):
    """Of a hoisted value."""

    node: Node
    rows: Value  # [batch or 1, columns]
    access: Access
    is_vector: bool


class _NoLayer(Exception):
    pass


def as_layer(staged: Staged, batch: int, may_be_fed: bool) -> AsLayer | None:
    match staged.cycle.stages:
        case Multiply() as product, Pointwise() as stage if product.blocks == stage.groups <= MAX_HEADS:
            try:
                return _Matcher(staged, product, stage, batch).layer(may_be_fed)
            except _NoLayer:
                pass
    return None


def _require(condition: Any) -> None:
    if not condition:
        raise _NoLayer


class _Matcher:
    def __init__(self, staged: Staged, product: Multiply, stage: Pointwise, batch: int) -> None:
        self.staged, self.stage, self.batch, self.dtype = staged, stage, batch, staged.matrices[0].dtype
        cycle, size = staged.cycle, stage.size
        self.gates, self.heads = product.width // size, stage.groups
        _require(
            product.depth == size and not product.width % size and cycle.dtype.itemsize == max(4, self.dtype.itemsize)
        )
        _require(all(node.operation != "peak" for node in schedule(stage.results)))
        _require(
            all(
                own == stage.whole(own.buffer) and cycle.buffers[own.buffer].width == size * self.heads
                for own in stage.writes
            )
        )
        self.carries = sorted(cycle.carries, key=lambda carry: carry.before != product.operand)
        _require(self.carries[0].before == product.operand)
        self.known: dict[Node, Node] = {}  # each read, as an argument of the cell
        self.hoisted: list[_Read] = []
        places = {
            stage.whole(carry.before): own
            for carry, own in zip(self.carries, inputs("state", len(self.carries)), strict=True)
        }
        pitch = product.width if self.heads > 1 else size
        places |= {
            Access(product.result, gate * size, pitch, 1): own for gate, own in enumerate(inputs("r", self.gates))
        }
        for access, node in zip(stage.reads, stage.arguments, strict=True):
            if (value := staged.inputs.get(access.buffer)) is None:
                _require(access in places)
                self.known[node] = places[access]
                continue
            # A layer has one dtype, and must not round what the step keeps more precisely.
            _require(value.dtype in (self.dtype, torch.bool))
            buffer = cycle.buffers[access.buffer]
            is_vector = value.scope == Scope.CALL and (buffer.is_shared or batch == 1)
            self.hoisted.append(
                _Read(node, value.reshaped(value.size // buffer.width, buffer.width), access, is_vector)
            )
        self.hoisted.sort(key=lambda own: own.access)

    def layer(self, may_be_fed: bool) -> AsLayer:
        stage, cycle = self.stage, self.staged.cycle
        written = dict(zip((own.buffer for own in stage.writes), substitute(stage.results, self.known), strict=True))
        buffers = list(dict.fromkeys((*(carry.after for carry in self.carries), *written)))
        results, states = tuple(map(written.__getitem__, buffers)), [*map(cycle.carries.index, self.carries)]
        initial: list[Any] = [*states, *[None] * (len(buffers) - len(states))]

        def take(is_vector: bool, gate: Node | None = None) -> _Read | None:
            fitting = (own for own in self.hoisted if own.is_vector == is_vector and (is_vector or own.rows.scope))
            if found := next((own for own in fitting if gate is None or only_summed(own.node, gate, results)), None):
                self.hoisted.remove(found)
            return found

        biases = [take(True, gate) for gate in inputs("r", self.gates)]
        streams = [take(False, gate) for gate in inputs("r", self.gates)]
        streams = [own or take(False) for own in streams]
        vectors, others = ([own for own in self.hoisted if own.is_vector == wanted] for wanted in (True, False))
        known, kept = {own.node: ZERO for own in biases if own}, -1
        if constant := next((own for own in others if not own.rows.scope), None):  # as a state it costs no memory
            others.remove(constant)
            kept, known[constant.node] = len(results), inputs("state", len(results) + 1)[-1]
            results, initial = (*results, constant.node), [*initial, self._side_by_side([constant], self.batch)]
        streams += others
        known |= {own.node: x for own, x in zip(streams, inputs("x", len(streams)), strict=True) if own}
        known |= {own.node: each for own, each in zip(vectors, inputs("vectors", len(vectors)), strict=True)}
        wanted = [buffers.index(buffer) for buffer in self.staged.results.values()]
        cell = self._cell(substitute(results, known), len(streams), len(vectors), max(wanted, default=0), kept)

        own_weights = [
            self.staged.matrices[0],
            *[self._side_by_side(biases, 1).reshaped(self.heads, self.gates * stage.size)] * any(biases),
        ]
        own_weights += [self._side_by_side([own], 1).reshaped(self.heads, stage.size) for own in vectors]
        if self.heads == 1:
            own_weights = [own.reshaped(*own.shape[1:]) for own in own_weights]
        step, all_states = Step.usual(cell, stage.size), len(set(wanted)) > 1
        if not (fused := self._input_product(streams)):
            _require(may_be_fed)
            x = self._side_by_side(streams, self.batch)
            x = x.reshaped(self.batch, x.size // self.batch)
            network = FedNetwork(
                step, x.shape[1], bias="recurrent" if any(biases) else False, all_states=all_states, heads=self.heads
            )
            return AsLayer(network, x, own_weights, initial, wanted)
        x, matrix, *bias = fused
        kinds: Any = ((False, "recurrent"), ("input", True))[len(bias)][any(biases)]
        weights = [matrix, own_weights[0], *bias, *own_weights[1:]]
        return AsLayer(Network(step, x.shape[1], bias=kinds, all_states=all_states), x, weights, initial, wanted)

    def _cell(self, results: Nodes, streams: int, vectors: int, output: int, kept: int) -> Cell:
        _require(not any(node.is_constant for node in results))
        program = Program({"x": streams, "r": self.gates, "state": len(results), "vectors": vectors}, results)
        names, width = tuple(f"vector_{number}" for number in range(vectors)), self.stage.size if program.rounds else 3
        options = (1.0,) * vectors, width, output, kept, streams - self.gates
        cell = Cell("step", self.gates, len(results), _Function(results, program), names, *options)
        _require(all(differentiable_inputs([node]) for node in results[: len(self.carries)]))
        trace(cell)
        return cell

    def _side_by_side(self, reads: Sequence[_Read | None], rows: int) -> Value:
        """[rows, heads, reads, units], from as few slices as may be. What is missing is zero."""
        heads, size, parts = self.heads, self.stage.size, []
        for first, count in _runs(reads, heads * size, size):
            shape = rows, heads, count, size
            if first is None:
                parts.append(Value("full", (0,), shape, self.dtype))
                continue
            (_, column, group_stride, unit_stride), (height, width) = first.access, first.rows.shape
            groups, units = heads if group_stride else 1, size if unit_stride else 1
            if groups == 1 or group_stride == units:
                part = first.rows.sliced(1, column, column + count * groups * units).reshaped(
                    height, count, groups, units
                )
                part = part.permuted(0, 2, 1, 3) if count > 1 < groups else part.reshaped(height, groups, count, units)
            else:
                _require(groups * group_stride == width and column + units <= group_stride)
                part = first.rows.reshaped(height, groups, 1, group_stride).sliced(3, column, column + units)
            parts.append(part if part.shape == shape else Value("expand", (part,), shape, part.dtype))
        return joined(parts, 2, self.dtype)

    def _input_product(self, streams: list[_Read | None]) -> list[Value]:
        """x, a matrix and perhaps a bias, if every gate's input is some rows of a product with the same x."""
        if self.heads > 1 or len(streams) > self.gates or not all(streams):
            return []
        xs, matrices, biases, size = set(), [], [], self.stage.size
        for first, count in _runs(streams, size, size):
            value, (_, start, _, unit_stride) = first.rows, first.access
            if value.name not in ("mm", "addmm") or value.kwargs or not unit_stride or value.shape[0] != self.batch:
                return []
            *bias, x, matrix = value.args
            if matrix.scope or not x.size or any(own.scope or own.shape != value.shape[1:] for own in bias):
                return []
            xs.add(x)
            matrices.append(matrix.permuted(1, 0).sliced(0, start, start + count * size))
            biases.append(
                bias[0].sliced(0, start, start + count * size)
                if bias
                else Value("full", (0,), (count * size,), self.dtype)
            )
        has_bias = any(own.op != "full" for own in biases)
        return (
            [*xs, joined(matrices, 0, self.dtype), *[joined(biases, 0, self.dtype)] * has_bias] if len(xs) == 1 else []
        )


def _runs(reads: Sequence[_Read | None], width: int, size: int) -> list[tuple[Any, int]]:
    """The first read of each run of adjacent columns, and how many it has."""
    runs: list[tuple[Any, int]] = [(reads[0], 1)]
    for last, read in pairwise(reads):
        if (
            last
            and read
            and read.access == Access(last.access.buffer, last.access.column + width, size, 1)
            and last.access[2:] == (size, 1)
        ):
            runs[-1] = runs[-1][0], runs[-1][1] + 1
        else:
            runs.append((read, 1))
    return runs
