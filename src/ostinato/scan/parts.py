"""Rewriting a step's graph, so that as little as possible lies on the cycle through its states."""

from itertools import accumulate

import torch

from ostinato.scan.graph import Scope, Value, joined, rewritten
from ostinato.scan.tracing import Graph

aten = torch.ops.aten


def with_products_split(graph: Graph) -> Graph:
    """A product over `cat([x, h])` becomes one over x, which needs no state, plus one over h."""
    results = rewritten([*graph.leaving, *graph.outputs], lambda old, value: _split(value))
    return Graph(results[len(graph.leaving) :], graph.entering, results[: len(graph.leaving)])


def _split(value: Value) -> Value:
    if value.name not in ("mm", "addmm") or value.kwargs or value.scope != Scope.STATE:
        return value
    *bias, operand, matrix = value.args
    parts = _parts(operand)
    if matrix.scope != Scope.CALL or all(part.scope == Scope.STATE for part in parts):
        return value
    starts = list(accumulate((part.shape[1] for part in parts), initial=0))

    def factors(is_cyclic: bool) -> tuple[Value, Value]:
        chosen = [place for place, part in enumerate(parts) if (part.scope == Scope.STATE) == is_cyclic]
        rows = [matrix.permuted(1, 0).sliced(1, starts[place], starts[place + 1]) for place in chosen]
        return joined([parts[at] for at in chosen], 1, value.dtype), joined(rows, 1, value.dtype).permuted(1, 0)

    if all(part.scope != Scope.STATE for part in parts):
        return value
    ahead = value.then(value.op, *bias, *factors(False))
    return value.then(aten.add.Tensor, ahead, value.then(aten.mm.default, *factors(True)))


def _parts(operand: Value) -> list[Value]:
    """Its runs of columns."""
    if operand.op == "cast" and operand.args[0].dtype.is_floating_point:
        return [part.cast(operand.dtype) for part in _parts(operand.args[0])]
    if operand.op == "cat" and operand.args[1] == 1:
        return [own for part in operand.args[0] for own in _parts(part)]
    return [operand]


def with_masks(graph: Graph, inputs: int, has_lengths: bool, has_resets: bool) -> Graph:
    """Two more inputs, [batch] each, say which sequences are active and which start again."""

    def chosen(number: int, first: Value, second: Value) -> Value:
        mask = Value("input", (number,), first.shape[:1], torch.bool)
        return first.then(aten.where.self, mask.reshaped(*mask.shape, *[1] * len(first.shape[1:])), first, second)

    cleared = {own: chosen(inputs + 1, own.then("full", 0), own) for own in graph.entering if has_resets}
    results = rewritten([*graph.leaving, *graph.outputs], lambda old, value: cleared.get(old, value))
    leaving = results[: len(graph.leaving)]
    if has_lengths:
        leaving = [chosen(inputs, new, old) for new, old in zip(leaving, graph.entering, strict=True)]
    return Graph(results[len(graph.leaving) :], graph.entering, leaving)
