"""The aten operations that a cell and its derivative may use, as expressions over the primitives."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from ostinato.cells.graph import ONE, ZERO, Node, Operand, apply, as_mask, as_node


class UnsupportedOperation(ValueError):
    """A cell does something that cannot run inside a scan."""


def _where(mask: Node, chosen: Node, otherwise: Node) -> Node:
    return apply("where", mask, chosen, otherwise)


def clamp(x: Node, min: Operand | None = None, max: Operand | None = None, *, slope_at_bound: float = 1) -> Node:
    """Its derivative is the same in every release of PyTorch. The slope is 0, 0.5 or 1."""
    for extreme, bound, order in (("maximum", min, 1), ("minimum", max, -1)):
        if bound is not None and slope_at_bound == 0.5:
            x = apply(extreme, x, bound)
        elif bound is not None:
            is_inside = apply("le" if slope_at_bound else "lt", *(bound, x)[::order])
            x = _where(is_inside, x, apply(extreme, apply("detach", x), bound))
    return x


@cache
@torch.inference_mode(False)
@torch.enable_grad()
def installed_clamps() -> dict[str, Callable[..., Node]]:
    """By overload. PyTorch 2.14 changed the slope at a bound, differently for a number and a tensor."""
    rows: dict[str, Callable[..., Node]] = {}
    for overload, bound in (("default", 0.0), ("Tensor", torch.zeros((), device="cpu"))):
        x = torch.zeros((), device="cpu", requires_grad=True)
        own = partial(clamp, slope_at_bound=torch.autograd.grad(x.clamp_min(bound), x)[0].item())  # type: ignore[call-overload]
        rows |= {f"clamp.{overload}": own, f"clamp_min.{overload}": own}
        rows[f"clamp_max.{overload}"] = lambda x, max, own=own: own(x, max=max)
    return rows


def _divide(a: Node, b: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode is not None:
        raise UnsupportedOperation(f"rounding_mode={rounding_mode!r} is not supported")
    return a / b


def flat_at_zero(function: Callable[[Node], Node], x: Node) -> Node:
    """`function(x)`, but with a value and a slope of 0 at 0, where the chain rule would make 0 * inf."""
    is_zero = apply("eq", x, ZERO)
    return _where(is_zero, ZERO, function(_where(is_zero, ONE, x)))


def _pow(x: Node, exponent: Node) -> Node:
    if not exponent.is_constant and not (x.is_constant and x.payload > 0):
        raise UnsupportedOperation("the exponent must be a constant, or the base a positive constant")
    if exponent.is_constant and exponent.payload > 1 and exponent.payload % 1:
        return flat_at_zero(lambda base: _power(base, exponent), x)
    return _power(x, exponent)


def _power(x: Node, exponent: Node) -> Node:
    if not exponent.is_constant or not float(2 * exponent.payload).is_integer():
        return apply("exp", exponent * apply("log", x))
    value = exponent.payload
    if value < 0:
        return ONE / _power(x, as_node(-value))
    if value < 1:
        return apply("sqrt", x) if value else ONE
    if value % 2:
        return x * _power(x, as_node(value - 1))
    root = _power(x, as_node(value / 2))
    return root * root


def _sign(x: Node) -> Node:
    return apply("lt", ZERO, x) - apply("lt", x, ZERO)


def _round(x: Node) -> Node:
    """To even on a tie."""
    below = apply("floor", x)
    rest, is_odd = x - below, apply("lt", apply("floor", below * 0.5) * 2.0, below)
    return below + apply("or", apply("lt", 0.5, rest), apply("and", apply("eq", rest, 0.5), is_odd))


# The activations' derivatives are those of these expressions. So each takes PyTorch's side at a kink, and keeps the
# branch that it does not take finite.


def _softplus(x: Node, beta: Node = ONE, threshold: Operand = 20.0) -> Node:
    curve = apply("log1p", apply("exp", clamp(x * beta, max=threshold))) / beta
    return _where(apply("lt", threshold, x * beta), x, curve)


def _log_sigmoid(x: Node) -> Node:
    is_negative = apply("lt", x, ZERO)
    return _where(is_negative, x, ZERO) - apply("log1p", apply("exp", _where(is_negative, x, x * -1.0)))


def _elu(x: Node, alpha: Node = ONE, scale: Node = ONE, input_scale: Node = ONE) -> Node:
    curve = apply("expm1", clamp(x, max=ZERO) * input_scale) * alpha
    return _where(apply("lt", ZERO, x), x, curve) * scale


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return x * apply("sigmoid", (x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1.0)


def _leaky_relu(x: Node, slope: Operand = 0.01) -> Node:
    return _where(apply("lt", ZERO, x), x, x * slope)


def _hardtanh(x: Node, low: Operand = -1.0, high: Operand = 1.0) -> Node:
    return apply("where", apply("le", x, low), low, apply("where", apply("le", high, x), high, x))


def _hardsigmoid(x: Node) -> Node:
    return _hardtanh(x + 3.0, 0.0, 6.0) / 6.0


_PRIMITIVE_NAMES = "mul abs exp expm1 log log1p erf sqrt sin cos floor sigmoid tanh maximum minimum relu lt le eq where"

# Keyed by aten name: overloads and in-place forms share a row. Tensors and numbers arrive as nodes.
OPERATIONS: dict[str, Callable[..., Node]] = {
    **{name: partial(apply, name) for name in _PRIMITIVE_NAMES.split()},
    # Arithmetic
    "add": lambda a, b, alpha=ONE: a + b * alpha,
    "sub": lambda a, b, alpha=ONE: a - b * alpha,
    "rsub": lambda a, b, alpha=ONE: b - a * alpha,
    "neg": lambda x: x * -1.0,
    "div": _divide,
    "reciprocal": lambda x: ONE / x,
    "rsqrt": lambda x: ONE / apply("sqrt", x),
    "pow": _pow,
    "sgn": _sign,
    "sign": _sign,
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "ceil": lambda x: apply("floor", x * -1.0) * -1.0,
    "round": _round,
    "exp2": lambda x: _power(as_node(2), x),
    "log2": lambda x: apply("log", x) / math.log(2),
    "log10": lambda x: apply("log", x) / math.log(10),
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "addcmul": lambda x, a, b, value=ONE: x + a * b * value,
    "addcdiv": lambda x, a, b, value=ONE: x + a / b * value,
    # Activations
    "softplus": _softplus,
    "log_sigmoid_forward": _log_sigmoid,
    "elu": _elu,
    "celu": lambda x, alpha=ONE: _elu(x, alpha, ONE, ONE / alpha),
    "gelu": _gelu,
    "silu": lambda x: x * apply("sigmoid", x),
    "mish": lambda x: x * apply("tanh", _softplus(x)),
    "leaky_relu": _leaky_relu,
    "_prelu_kernel": _leaky_relu,
    "hardshrink": lambda x, bound=0.5: _where(apply("le", apply("abs", x), bound), ZERO, x),
    "softshrink": lambda x, bound=0.5: _where(apply("le", apply("abs", x), bound), ZERO, x - _sign(x) * bound),
    "threshold": lambda x, threshold, value: _where(apply("le", x, threshold), value, x),
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    # Masks
    "isnan": lambda x: apply("not", apply("eq", x, x)),
    "isinf": lambda x: apply("eq", OPERATIONS["abs"](x), as_node(math.inf)),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), lambda a, b: apply("not", apply("eq", as_mask(a), as_mask(b)))),
    "gt": lambda a, b: apply("lt", b, a),
    "ge": lambda a, b: apply("le", b, a),
    "ne": lambda a, b: apply("not", apply("eq", a, b)),
    **{f"{kind}_{name}": partial(apply, name) for kind in ("logical", "bitwise") for name in ("and", "or", "not")},
    "masked_fill": lambda x, mask, value: _where(mask, value, x),
    # Derivatives
    "sigmoid_backward": lambda gradient, y: gradient * ((ONE - y) * y),
    "tanh_backward": lambda gradient, y: gradient * (ONE - y * y),
    "threshold_backward": lambda gradient, x, threshold: _where(apply("le", x, threshold), ZERO, gradient),
    # Constants and copies. The recorder checks each result's shape, and converts it to its dtype.
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), lambda *arguments, **options: ZERO),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *arguments, **options: ONE),
    **dict.fromkeys(
        ("scalar_tensor", "full", "full_like", "new_full", "fill"), lambda *arguments, **options: arguments[-1]
    ),
    **dict.fromkeys(
        ("lift_fresh", "alias", "clone", "expand", "view", "unsqueeze", "_to_copy"), lambda x, *sizes, **options: x
    ),
    "copy": lambda x, source, non_blocking=ZERO: source,
    "detach": lambda x: x if x.is_mask else apply("detach", x),
}


def _sum(shape: Sequence[int], x: Node, dim: Any = None, keepdim: Node = ZERO, dtype: Any = None) -> Node:
    if not (shape and keepdim.payload and dim in ([-1], [len(shape) - 1])):
        raise UnsupportedOperation("a reduction is supported only across the units, with dim=-1 and keepdim=True")
    return x * shape[-1] if x.is_constant or shape[-1] == 1 else apply("sum", x)


def _mean(shape: Sequence[int], *arguments: Any, **options: Any) -> Node:
    return _sum(shape, *arguments, **options) / shape[-1]


def _variance(shape: Sequence[int], x: Node, dim: Any = None, correction: Any = None, keepdim: Node = ZERO) -> Node:
    variance = apply("variance", x) if _sum(shape, x, dim, keepdim).reduces and shape[-1] > 1 else ZERO
    return variance * (as_node(shape[-1]) / (as_node(shape[-1]) - (correction or ONE)))


def _layer_norm(shape: Sequence[int], x: Node, axes: Any, gain: Node | None, shift: Node | None, eps: Node) -> Node:
    dim = list(range(-len(axes), 0))
    scale = ONE / apply("sqrt", _variance(shape, x, dim, ZERO, ONE) + eps)
    return (x - _mean(shape, x, dim, ONE)) * scale * (gain or ONE) + (shift or ZERO)


# These take the shape of their operand first.
REDUCTIONS: dict[str, Callable[..., Node]] = {
    "sum": _sum,
    "mean": _mean,
    "var": _variance,
    "std": lambda *arguments, **options: flat_at_zero(partial(apply, "sqrt"), _variance(*arguments, **options)),
    "native_layer_norm": _layer_norm,
}
