"""The primitives that every cell is reduced to, each in PyTorch and in Triton."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Primitive(NamedTuple):
    pytorch: Callable[..., Any]
    # A format string over the operands. It may use `tl`, `device_math` and the `{math}` mode.
    triton: str
    # How many leading operands are masks; the others are numbers.
    mask_operands: int = 0
    returns_mask: bool = False
    # Whether `pytorch` takes a Python number for any one operand.
    takes_scalars: bool = False
    # Across the units, each of which gets the result. The scan supplies the Triton code.
    reduces: bool = False


_MAXIMUM = "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)"
_MINIMUM = "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)"

PRIMITIVES = {
    "add": Primitive(operator.add, "{0} + {1}", takes_scalars=True),
    "sub": Primitive(operator.sub, "{0} - {1}", takes_scalars=True),
    "mul": Primitive(operator.mul, "{0} * {1}", takes_scalars=True),
    "div": Primitive(operator.truediv, "{0} * device_math.reciprocal({1}, {math})", takes_scalars=True),
    "abs": Primitive(torch.abs, "tl.abs({0})"),
    "exp": Primitive(torch.exp, "device_math.exp({0}, {math})"),
    "log": Primitive(torch.log, "tl.log({0})"),
    "expm1": Primitive(torch.expm1, "device_math.expm1({0}, {math})"),
    "log1p": Primitive(torch.log1p, "device_math.log1p({0}, {math})"),
    "erf": Primitive(torch.erf, "tl.erf({0})"),
    "sqrt": Primitive(torch.sqrt, "tl.sqrt({0})"),
    "sigmoid": Primitive(torch.sigmoid, "device_math.sigmoid({0}, {math})"),
    "tanh": Primitive(torch.tanh, "device_math.tanh({0}, {math})"),
    "maximum": Primitive(torch.maximum, _MAXIMUM),
    "minimum": Primitive(torch.minimum, _MINIMUM),
    # It differs from maximum only in how autograd treats a tie.
    "relu": Primitive(torch.relu, _MAXIMUM.format("{0}", 0.0)),
    "detach": Primitive(torch.detach, "{0}"),
    "lt": Primitive(operator.lt, "{0} < {1}", returns_mask=True, takes_scalars=True),
    "le": Primitive(operator.le, "{0} <= {1}", returns_mask=True, takes_scalars=True),
    "eq": Primitive(operator.eq, "{0} == {1}", returns_mask=True, takes_scalars=True),
    "and": Primitive(torch.logical_and, "{0} & {1}", mask_operands=2, returns_mask=True),
    "or": Primitive(torch.logical_or, "{0} | {1}", mask_operands=2, returns_mask=True),
    "not": Primitive(torch.logical_not, "~{0}", mask_operands=1, returns_mask=True),
    "where": Primitive(torch.where, "tl.where({0}, {1}, {2})", mask_operands=1),
    "sum": Primitive(lambda x: x.sum(-1, keepdim=True).expand_as(x), "", reduces=True),
    "variance": Primitive(lambda x: x.var(-1, correction=0, keepdim=True).expand_as(x), "", reduces=True),
}
