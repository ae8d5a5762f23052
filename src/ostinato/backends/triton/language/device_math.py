"""Float32 functions for generated cells, in four ``MATH`` modes.

- ``"portable"``: plain Triton, for the interpreter and AMD.
- ``"accurate"``: NVIDIA's one-instruction exp2 and reciprocal, good to about 2 ulp. Subnormals count as zero.
- ``"exp_tanh"``: the same, but a sigmoid near 1 may be biased by an ulp.
- ``"approx_tanh"``: as "exp_tanh", and tanh is the hardware's approximation, with a relative error of up to 2**-11.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _instruction(PTX: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(PTX, "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)


@triton.jit
def exp2(x: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    return tl.exp2(x) if MATH == "portable" else _instruction("ex2.approx.ftz.f32 $0, $1;", x)


@triton.jit
def reciprocal(x: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    return 1.0 / x if MATH == "portable" else _instruction("rcp.approx.ftz.f32 $0, $1;", x)


@triton.jit
def exp(x: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    return exp2(x * LOG2_E, MATH)


@triton.jit
def expm1(x: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    series = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * (1 / 40320))))
    return tl.where(tl.abs(x) < 0.5, x * (1.0 + x * (0.5 + x * (1 / 6 + x * series))), exp(x, MATH) - 1.0)


@triton.jit
def log1p(x: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    # The ratio undoes the rounding of the sum.
    rounded = 1.0 + x
    is_lost = rounded == 1.0
    ratio = tl.where(x > 1.0, 1.0, x * reciprocal(tl.where(is_lost, 1.0, rounded - 1.0), MATH))
    return tl.where(is_lost, x, tl.log(rounded) * ratio)


@triton.jit
def _closed_gate(x: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    small = exp2(tl.abs(x) * -LOG2_E, MATH)
    return small * reciprocal(1.0 + small, MATH)


@triton.jit
def sigmoid(x: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    # Never through tanh: a nearly closed gate would lose its relative accuracy.
    if MATH == "approx_tanh" or MATH == "exp_tanh":
        gate = reciprocal(1.0 + exp2(x * -LOG2_E, MATH), MATH)
    else:  # a reciprocal near 1 is biased, which adds up in a long memory
        closed = _closed_gate(x, MATH)
        gate = tl.where(x > 0, 1.0 - closed, closed)
    return gate


@triton.jit
def sigmoid_complement(x: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    """1 - sigmoid(x), which would cancel in an open gate. It shares its slow instructions with `sigmoid`."""
    if MATH == "approx_tanh":
        complement = 1.0 - sigmoid(x, MATH)
    elif MATH == "exp_tanh":
        complement = tl.where(x < 0, 1.0 - sigmoid(x, MATH), exp2(x * -LOG2_E, MATH) * sigmoid(x, MATH))
    else:
        complement = tl.where(x > 0, _closed_gate(x, MATH), 1.0 - _closed_gate(x, MATH))
    return complement


@triton.jit
def tanh_slope(x: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    """1 - tanh(x)**2, likewise."""
    if MATH == "approx_tanh":
        slope = 1.0 - tanh(x, MATH) * tanh(x, MATH)
    else:
        gap = _half_gap(x, MATH)
        slope = 4.0 * (gap - gap * gap)
    return slope


@triton.jit
def _half_gap(x: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    """Between |tanh(x)| and 1."""
    return reciprocal(1.0 + exp2(tl.abs(x) * (2.0 * LOG2_E), MATH), MATH)


@triton.jit
def tanh(x: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    return _instruction("tanh.approx.f32 $0, $1;", x) if MATH == "approx_tanh" else _accurate_tanh(x, MATH)


@triton.jit
def _accurate_tanh(x: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    far = 1.0 - 2.0 * _half_gap(x, MATH)
    # That difference cancels near zero. This is a minimax fit on [0, 0.55], with a relative error of 3.7e-8.
    square = x * x
    near = x * (1.0 + square * (-0.33332947 + square * (0.13320725 + square * (-0.052671738 + square * 0.016437436))))
    return tl.where(tl.abs(x) >= 0.55, _with_sign_of(x, far), near)


@triton.jit
def _with_sign_of(x: tl.tensor, magnitude: tl.tensor) -> tl.tensor:
    sign_bit = x.to(tl.int32, bitcast=True) & -0x80000000
    return (magnitude.to(tl.int32, bitcast=True) | sign_bit).to(tl.float32, bitcast=True)
