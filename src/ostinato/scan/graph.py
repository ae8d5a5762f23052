"""One step as a graph of tensor operations."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from math import prod
from typing import Any

import torch


class Obstacle(Exception):
    """Why a step stays off the kernels. It never reaches the user, who gets the loop."""

    def __init__(self, reason: str, line: str = "") -> None:
        super().__init__(reason)
        self.reason, self.line = reason, line

    def __str__(self) -> str:
        return self.reason + self.line


class Scope(IntEnum):
    CALL = 0  # the same at every step
    STEP = 1  # depends on the inputs, or is random
    STATE = 2  # depends on a state that the step changes


LEAF_SCOPES = {"input": Scope.STEP, "random": Scope.STEP, "state": Scope.STATE}
VIEWS = ("reshape", "permute", "slice", "expand", "cat")


@dataclass(eq=False, repr=False)
class Value:
    """An aten operator's result, or one of these:

    input, state, carried, outside (number)    a leaf of the input or state, or a tensor that the step reads
    constant (tensor), full (number), count (0, 1, 2 and so on), random (in-place operator, its arguments)
    reshape, expand, cast (operand), permute (operand, order), slice (operand, axis, slice), cat (operands, axis)
    rounded (operand)                          the operand, which must really have its dtype: the kernels keep more bits
    item (results, number)                     one of an operator's several results
    surrogate (result, operand, slope)         the result, whose gradient times the slope goes to the operand too
    """

    op: Any
    args: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: Any
    kwargs: dict[str, Any] = field(default_factory=dict)
    line: str = ""  # of the user's code
    is_tuple: bool = False  # of several results; the shape and dtype are the first one's

    def __post_init__(self) -> None:
        self.name: str = self.op if isinstance(self.op, str) else self.op.overloadpacket.__name__
        self.operands = list(values_in((self.args, *self.kwargs.values())))
        # An operator whose arguments are all positional, and hold no list of tensors.
        self.is_flat = not (isinstance(self.op, str) or self.kwargs) and len(self.operands) == sum(
            type(own) is Value for own in self.args
        )
        self.scope: Scope = max((own.scope for own in self.operands), default=LEAF_SCOPES.get(self.op, Scope.CALL))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_pointwise(self) -> bool:
        if isinstance(self.op, str):
            return self.op in ("cast", "surrogate")
        return torch.Tag.pointwise in self.op.tags or self.name in UNTAGGED_POINTWISE

    def reshaped(self, *shape: int) -> Value:
        if shape == self.shape:
            return self
        source = self.args[0] if self.op == "reshape" else self
        if source.op == "permute" and 1 in source.shape:  # it may move only such axes
            axes = [axis for axis in source.args[1] if source.args[0].shape[axis] != 1]
            if axes == sorted(axes):
                return source.args[0].reshaped(*shape)
        return source if source.shape == shape else Value("reshape", (source,), shape, self.dtype, line=self.line)

    def permuted(self, *order: int) -> Value:
        source = self
        if order == tuple(range(len(order))):
            return self
        if self.op == "permute":
            source, order = self.args[0], tuple(self.args[1][axis] for axis in order)
        if order == tuple(range(len(order))):
            return source
        return Value(
            "permute", (source, order), tuple(source.shape[axis] for axis in order), self.dtype, line=self.line
        )

    def sliced(self, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
        axis %= len(self.shape)
        kept = range(self.shape[axis])[start:stop:step]
        shape = (*self.shape[:axis], len(kept), *self.shape[axis + 1 :])
        arguments = self, axis, slice(kept.start, kept.stop, step)
        return self if shape == self.shape else Value("slice", arguments, shape, self.dtype, line=self.line)

    def cast(self, dtype: torch.dtype) -> Value:
        return self if dtype == self.dtype else Value("cast", (self,), self.shape, dtype, line=self.line)

    def then(self, op: Any, *args: Any) -> Value:
        """Another operation, whose result has this shape and dtype."""
        return Value(op, args, self.shape, self.dtype, line=self.line)


UNTAGGED_POINTWISE = ("detach", "masked_fill", "hardswish", "log_sigmoid_forward", "_prelu_kernel", "rsub", "where")


def joined(parts: Sequence[Value], axis: int, dtype: torch.dtype) -> Value:
    parts = [part.cast(dtype) for part in parts]
    shape, axis = list(parts[0].shape), axis % len(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return parts[0] if len(parts) == 1 else Value("cat", (parts, axis), tuple(shape), dtype, line=parts[0].line)


def values_in(nested: Any) -> Iterator[Value]:
    if isinstance(nested, Value):
        yield nested
    elif isinstance(nested, tuple | list):
        for each in nested:
            yield from values_in(each)


def mapped(nested: Any, function: Callable[[Any], Any], kind: type = Value) -> Any:
    """An operator's arguments, with the function applied to those of a kind."""
    if isinstance(nested, kind):
        return function(nested)
    if type(nested) in (tuple, list):
        return type(nested)([mapped(each, function, kind) for each in nested])
    if type(nested) is dict:
        return {key: mapped(each, function, kind) for key, each in nested.items()}
    return nested


def ordered(outputs: Iterable[Value], known: Container[Value] = ()) -> list[Value]:
    """Every value that the outputs need, operands first, leaving out the known ones and what only they need."""
    order: dict[Value, None] = {}
    pending = [(output, False) for output in outputs][::-1]
    while pending:
        value, has_operands = pending.pop()
        if has_operands:
            order[value] = None
        elif value not in order and value not in known:
            pending += [(value, True), *((operand, False) for operand in reversed(value.operands))]
    return list(order)


def rewritten(outputs: Sequence[Value], rule: Callable[[Value, Value], Value]) -> list[Value]:
    """`rule(value, the same over rewritten operands)` gives each value's replacement."""
    new: dict[Value, Value] = {}
    for value in ordered(outputs):
        is_same = all(new[operand] is operand for operand in value.operands)
        args, kwargs = mapped((value.args, value.kwargs), new.__getitem__)
        new[value] = rule(value, value if is_same else replace(value, args=args, kwargs=kwargs))
    return [new[output] for output in outputs]
