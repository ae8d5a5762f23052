"""The primitives that every cell is reduced to. Each back end has its own code for them."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Primitive(NamedTuple):
    pytorch: Callable[..., Any]
    # How many leading operands are masks; the others are numbers.
    mask_operands: int = 0
    returns_mask: bool = False
    # Whether `pytorch` takes a Python number for any one operand.
    takes_scalars: bool = False
    # Across the units, each of which gets the result. A scan supplies the code.
    reduces: bool = False


class Surrogate(torch.autograd.Function):
    """(result, operand, slope) -> the result, whose gradient times the slope goes to the operand too."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, operand: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(slope)
        return result.expand_as(operand).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient if ctx.needs_input_grad[0] else None, gradient * ctx.saved_tensors[0], None


PRIMITIVES = {
    "add": Primitive(operator.add, takes_scalars=True),
    "sub": Primitive(operator.sub, takes_scalars=True),
    "mul": Primitive(operator.mul, takes_scalars=True),
    "div": Primitive(operator.truediv, takes_scalars=True),
    "abs": Primitive(torch.abs),
    "exp": Primitive(torch.exp),
    "log": Primitive(torch.log),
    "expm1": Primitive(torch.expm1),
    "log1p": Primitive(torch.log1p),
    "erf": Primitive(torch.erf),
    "sqrt": Primitive(torch.sqrt),
    "sin": Primitive(torch.sin),
    "cos": Primitive(torch.cos),
    "floor": Primitive(torch.floor),
    "sigmoid": Primitive(torch.sigmoid),
    "tanh": Primitive(torch.tanh),
    "maximum": Primitive(torch.maximum),
    "minimum": Primitive(torch.minimum),
    # It differs from maximum only in how autograd treats a tie.
    "relu": Primitive(torch.relu),
    "detach": Primitive(torch.detach),
    "surrogate": Primitive(Surrogate.apply),
    "lt": Primitive(operator.lt, returns_mask=True, takes_scalars=True),
    "le": Primitive(operator.le, returns_mask=True, takes_scalars=True),
    "eq": Primitive(operator.eq, returns_mask=True, takes_scalars=True),
    "and": Primitive(torch.logical_and, mask_operands=2, returns_mask=True),
    "or": Primitive(torch.logical_or, mask_operands=2, returns_mask=True),
    "not": Primitive(torch.logical_not, mask_operands=1, returns_mask=True),
    "where": Primitive(torch.where, mask_operands=1),
    "sum": Primitive(lambda x: x.sum(-1, keepdim=True).expand_as(x), reduces=True),
    "variance": Primitive(lambda x: x.var(-1, correction=0, keepdim=True).expand_as(x), reduces=True),
    # Only in a `Cycle`, and it has no gradient.
    "peak": Primitive(lambda x: x.detach().amax(-1, keepdim=True).expand_as(x), reduces=True),
}
