"""A pointwise `autograd.Function`, as its result and a slope for each operand.

Its backward runs right after the step, on a gradient of ones, so the script and the graph have it too.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ostinato.compat.internals import backward_of
from ostinato.scan.graph import Obstacle, Value, ordered, rewritten
from ostinato.scan.script import Follower, Writer


class Backward(NamedTuple):
    name: str
    result: Tensor
    ones: Tensor
    operands: list[Tensor]
    slopes: list[Tensor]


def run_backwards(follower: Follower) -> list[Backward]:
    found: list[Backward] = []
    for result in list(follower.in_functions):
        if (ctx := result.grad_fn) is None:
            continue
        name = type(ctx).__name__.removesuffix("Backward")
        if any(other.result.grad_fn is ctx for other in found):
            raise Obstacle(f"the autograd.Function {name} has several differentiable results")
        with follower:  # with gradients, as for a second derivative
            slopes = backward_of(ctx)(ctx, ones := torch.ones_like(result))
        slopes = slopes if isinstance(slopes, tuple) else (slopes,)
        wanted = [slope for slope, is_wanted in zip(slopes, ctx.needs_input_grad, strict=False) if is_wanted]  # type: ignore[attr-defined]
        edges = [edge for edge in ctx.next_functions if edge[0] is not None]
        pairs = [
            (_source(follower, name, *edge), own) for edge, own in zip(edges, wanted, strict=True) if own is not None
        ]
        found.append(Backward(name, result, ones, [operand for operand, _ in pairs], [slope for _, slope in pairs]))
    return found


def _source(follower: Follower, name: str, node: Any, number: int) -> Tensor:
    if (leaf := getattr(node, "variable", None)) is not None:
        return leaf
    for tensor in (*follower.own, *follower.outside):
        if tensor.grad_fn is node and tensor.output_nr == number:
            return tensor
    raise Obstacle(f"an operand of the autograd.Function {name} cannot be followed")


def with_surrogates(outputs: list[Value], backwards: list[Backward], writer: Writer) -> list[Value]:
    for name, result, ones, operands, slopes in reversed(backwards):
        # A later write would have replaced the result's grad_fn, so the recorder refuses it.
        plain = writer.value_of(result)
        sources, factors = ([*map(writer.value_of, own)] for own in (operands, slopes))
        for operand, slope in zip(sources, factors, strict=True):
            if not (operand.shape == slope.shape == plain.shape and _is_linear(slope, writer.recorder.first[ones])):
                raise Obstacle(f"the backward of the autograd.Function {name} does not scale its gradient", plain.line)
        # A slope may read the result, and a second derivative passes through that too.
        outputs = _marked(outputs, plain, sources, _marked(factors, plain, sources, factors))
    return outputs


def _marked(values: list[Value], plain: Value, operands: list[Value], slopes: list[Value]) -> list[Value]:
    marked = plain
    for operand, slope in zip(operands, slopes, strict=True):
        marked = plain.then("surrogate", marked, operand, slope)
    return rewritten(values, lambda old, new: marked if old is plain else new)


def _is_linear(slope: Value, gradient: Value) -> bool:
    """Whether it is the gradient times something, element by element."""
    scaled = {gradient}
    for value in ordered([slope], scaled.copy()):
        marks = [isinstance(own, Value) and own in scaled for own in value.args]
        if not scaled.intersection(value.operands):
            continue
        terms = [mark or _is_zero(own) for mark, own in zip(marks, value.args, strict=True)]
        is_linear = {
            **dict.fromkeys(("detach", "cast", "neg", "mul"), sum(marks) == 1),
            "div": marks == [True, False] and not value.kwargs,
            **dict.fromkeys(("add", "sub"), all(terms)),
            "where": not marks[0] and all(terms[1:]),
            "masked_fill": marks[0] and terms[-1],
        }
        if not (is_linear.get(value.name) and value.shape == gradient.shape and value.dtype.is_floating_point):
            return False
        scaled.add(value)
    return slope in scaled or _is_zero(slope)


def _is_zero(value: Any) -> bool:
    while isinstance(value, Value) and value.name in ("detach", "cast", "full", "constant"):
        value = value.args[0]
    return not isinstance(value, Value) and bool((torch.as_tensor(value) == 0).all())
