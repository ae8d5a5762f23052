"""Rewriting a step's graph, so that as little as possible lies on the cycle through its states."""

from itertools import accumulate

import torch

from ostinato.scan.arguments import Arguments
from ostinato.scan.graph import Obstacle, Scope, Value, joined, ordered, rewritten
from ostinato.scan.tracing import Graph

aten = torch.ops.aten


def with_products_split(graph: Graph) -> Graph:
    """A product over `cat([x, h])` becomes one over x, which needs no state, plus one over h."""
    results = rewritten([*graph.leaving, *graph.outputs], lambda old, value: _split(value))
    return Graph(results[len(graph.leaving) :], graph.entering, results[: len(graph.leaving)])


def _split(value: Value) -> Value:
    if value.scope != Scope.STATE or value.kwargs:
        return value
    if value.name in ("mm", "addmm"):
        *bias, operand, matrix = value.args
        weight = matrix.permuted(1, 0)

        def product(x: Value, weight: Value, has_bias: bool) -> Value:
            op = value.op if has_bias else aten.mm.default
            return value.then(op, *bias[:has_bias], x, weight.permuted(1, 0))

    elif value.name == "convolution" and value.args[-1] == 1 and not value.args[-3]:  # neither grouped nor transposed
        operand, weight, *bias = value.args[:3]

        def product(x: Value, weight: Value, has_bias: bool) -> Value:
            return value.then(value.op, x, weight, bias[0] if has_bias else None, *value.args[3:])

    else:
        return value
    parts = _parts(operand)
    if weight.scope != Scope.CALL or len({part.scope == Scope.STATE for part in parts}) < 2:
        return value
    starts = list(accumulate((part.shape[1] for part in parts), initial=0))

    def factors(is_cyclic: bool) -> tuple[Value, Value]:
        chosen = [place for place, part in enumerate(parts) if (part.scope == Scope.STATE) == is_cyclic]
        columns = [weight.sliced(1, starts[place], starts[place + 1]) for place in chosen]
        return joined([parts[place] for place in chosen], 1, value.dtype), joined(columns, 1, value.dtype)

    return value.then(aten.add.Tensor, product(*factors(False), True), product(*factors(True), False))


def _parts(operand: Value) -> list[Value]:
    """Its runs of columns."""
    if operand.op == "cast" and operand.args[0].dtype.is_floating_point:
        return [part.cast(operand.dtype) for part in _parts(operand.args[0])]
    if operand.op == "cat" and operand.args[1] == 1:
        return [own for part in operand.args[0] for own in _parts(part)]
    return [operand]


def with_masks(graph: Graph, call: Arguments) -> Graph:
    """Two more inputs, [batch] each, say which sequences are active and which start again."""
    inputs, has_lengths, has_resets = len(call.inputs), call.lengths is not None, call.resets is not None
    if not (has_lengths or has_resets):
        return graph
    if any(own.shape[:1] != (call.batch,) for own in graph.entering):
        raise Obstacle("a state does not have the batch as its first axis")

    def chosen(number: int, first: Value, second: Value) -> Value:
        mask = Value("input", (number,), first.shape[:1], torch.bool)
        return first.then(aten.where.self, mask.reshaped(*mask.shape, *[1] * len(first.shape[1:])), first, second)

    cleared = {own: chosen(inputs + 1, own.then("full", 0), own) for own in graph.entering if has_resets}
    results = rewritten([*graph.leaving, *graph.outputs], lambda old, value: cleared.get(old, value))
    leaving = results[: len(graph.leaving)]
    if has_lengths:
        leaving = [chosen(inputs, new, old) for new, old in zip(leaving, graph.entering, strict=True)]
    return Graph(results[len(graph.leaving) :], graph.entering, leaving)


def frontier(graph: Graph, inside: set[Value], batch: int) -> list[Value]:
    """What the outputs need from inside the scan. A value without rows for the batch is computed again afterwards."""
    kept = {own for own in inside if own.shape[:1] == (batch,) and own.op != "reshape" and not own.is_tuple}
    kept.update(graph.entering)
    read = (*graph.outputs, *(own for value in ordered(graph.outputs, kept) for own in value.operands))
    return list(dict.fromkeys(own for own in read if own in kept))
