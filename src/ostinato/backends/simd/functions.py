"""Elementary functions of vectors, to a few units in the last place of float32 or float64."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from llvmlite import ir

from ostinato.backends.simd.language import (
    Value,
    Variable,
    at_least,
    at_most,
    code,
    intrinsic,
    splat,
    vector_of,
    when,
    where,
)

# In two parts, so that the first times an exponent is exact.
LN2_HIGH, LN2_LOW = 0.693145751953125, 1.42860682030941723212e-6
# Likewise, for up to this angle.
HALF_PI_PARTS, LARGEST_ANGLE = (1.5703125, 0.0004837512969970703, 7.549533620476723e-08, 2.563344151594519e-12), 8192.0
EXP_DEGREE = 5  # in float32; a gate can do with one less


class Format(NamedTuple):
    bits: int
    fraction: int  # bits
    bias: int


def _format() -> Format:
    return Format(64, 52, 1023) if code.dtype == torch.float64 else Format(32, 23, 127)


def _bits(x: Value) -> Value:
    return x.to("bitcast", vector_of(ir.IntType(_format().bits)))


def _llvm(name: str, *operands: Value) -> Value:
    return intrinsic(f"llvm.{name}.v{code.lanes}f{_format().bits}", code.vector, *(operand.ir for operand in operands))


def absolute(x: Value) -> Value:
    return _llvm("fabs", x)


def sqrt(x: Value) -> Value:
    return _llvm("sqrt", x)


def _polynomial(x: Value, coefficients: Sequence[Any]) -> Value:
    """By Estrin's scheme, whose chains are short: a small layer waits for them at every step."""
    pairs = zip(coefficients[::2], coefficients[1::2], strict=False)
    terms = [*(x * odd + even for even, odd in pairs), *coefficients[len(coefficients) // 2 * 2 :]]
    return _polynomial(x * x, terms) if len(terms) > 1 else terms[0]


def _fitted(function: Callable[[float], float], x: Value, low: float, high: float, degree: int) -> Value:
    """The polynomial that meets the function at Chebyshev's points."""
    series = numpy.polynomial.Chebyshev.interpolate(numpy.vectorize(function), degree, (low, high))
    shift, scale = map(float, series.mapparms())
    coefficients = numpy.polynomial.chebyshev.cheb2poly(series.coef).tolist()
    if not shift:
        return _polynomial(x, [coefficient * scale**power for power, coefficient in enumerate(coefficients)])
    return _polynomial(x * scale + shift, coefficients)


def _rounder() -> float:
    """A sum with it has no bits left for a fraction, and its low bits are an exponent field."""
    return 1.5 * 2 ** _format().fraction + _format().bias


def _power_of_two(rounded: Value) -> Value:
    return (_bits(rounded) << _format().fraction).to("bitcast", code.vector)


def _series(term: Callable[[int], float], x: Value, low: float, high: float, float32_degree: int) -> Value:
    """A power series. float32 takes a shorter fit to it, whose own rounding float64 would show."""
    terms = [term(k) for k in range(24) if abs(term(k)) * high**k > 2**-56 * abs(term(0))]
    if code.dtype == torch.float64:
        return _polynomial(x, terms)
    return _fitted(numpy.polynomial.Polynomial(terms), x, low, high, float32_degree)


def _exp_slope(r: Value, rate: float, degree: int) -> Value:
    """expm1(rate * r) / r, for a product within log(2) / 2 of zero."""
    bound = 0.35 / abs(rate)
    return _series(lambda k: rate ** (k + 1) / math.factorial(k + 1), r, -bound, bound, degree)


def _exp_parts(x: Value, rate: float, most: int, degree: int) -> tuple[Value, Value, Value]:
    """2**n, r and q, for which exp(rate * x) = 2**n * (1 + r * q). n is bounded, by `most` above.

    r has the error that rounding a large x has anyway, which a gate cannot feel.
    """
    spacing = math.log(2) / rate
    low, high = sorted((-_format().bias * spacing, most * spacing))
    x = at_most(at_least(x, low), high)
    rounded = x * (1 / spacing) + _rounder()
    r = (rounded - _rounder()) * -spacing + x
    return _power_of_two(rounded), r, _exp_slope(r, rate, degree)


def exp(x: Value) -> Value:
    form = _format()
    x = at_most(at_least(x, -form.bias * math.log(2)), (form.bias + 2) * math.log(2))
    rounded, is_large = x * (1 / math.log(2)) + _rounder(), x > 1.0  # the largest results have a 2**n that overflows
    n = rounded - _rounder()
    r = n * -LN2_LOW + (n * -LN2_HIGH + x)
    fraction = (r * _exp_slope(r, 1.0, EXP_DEGREE) + 1.0) * where(is_large, splat(4.0), 1.0)
    return fraction * _power_of_two(where(is_large, rounded - 2.0, rounded))


def _expm1(x: Value, rate: float) -> Value:
    scale, r, q = _exp_parts(x, rate, _format().bias, EXP_DEGREE)
    return scale * r * q + (scale - 1.0)


def expm1(x: Value) -> Value:
    return where(x > 1.0, exp(x) - 1.0, _expm1(x, 1.0))


def _odds_against(x: Value) -> Value:
    """exp(-x), which may reach zero or infinity a little early."""
    scale, r, q = _exp_parts(x, -1.0, _format().bias + 1, EXP_DEGREE - 1)
    return scale * (r * q + 1.0)


def sigmoid(x: Value) -> Value:
    return 1.0 / (_odds_against(x) + 1.0)


def sigmoid_complement(x: Value) -> Value:
    """1 - sigmoid(x), which would cancel in an open gate."""
    return where(x < 0.0, 1.0 - sigmoid(x), _odds_against(x) * sigmoid(x))


def tanh(x: Value) -> Value:
    less_one = _expm1(x, 2.0)
    return less_one / (less_one + 2.0)


def tanh_slope(x: Value) -> Value:
    """1 - tanh(x)**2, likewise."""
    scale, r, q = _exp_parts(x, 2.0, _format().bias, EXP_DEGREE)
    ratio = scale * (r * q + 1.0)
    inverse = 1.0 / (ratio + 1.0)
    return ratio * inverse * (4.0 * inverse)


def log(x: Value) -> Value:
    """x = 2**n * m, with m within a factor of sqrt(2) from 1. Then log(m) = 2 * atanh(s), for s = (m - 1) / (m + 1)."""
    form, bits = _format(), _bits(x)
    n = bits - _bits(splat(math.sqrt(0.5))) >> form.fraction
    m = (bits - (n << form.fraction)).to("bitcast", code.vector)
    s = (m - 1.0) / (m + 1.0)
    rest = _series(lambda k: 2 / (2 * k + 3), s * s, 0.0, 0.03, 3)
    usual = n.to("sitofp", code.vector) * math.log(2) + (s * s * rest + 2.0) * s
    return where(x > 0.0, where(x < math.inf, usual, x), where(x == 0.0, splat(-math.inf), math.nan))


def log1p(x: Value) -> Value:
    """The ratio undoes the rounding of the sum."""
    rounded = x + 1.0
    return where(rounded == 1.0, x, log(rounded) * where(x > 1.0, 1.0, x / (rounded - 1.0)))


def erf(x: Value) -> Value:
    degree, size = 20 if code.dtype == torch.float64 else 8, at_most(absolute(x), 6.0)
    near = x * _series(
        lambda k: 2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1), x * x, 0.0, 1.0, 5
    )
    scaled = _fitted(
        lambda t: math.erfc(1 / t - 2) * math.exp((1 / t - 2) ** 2), 1.0 / (size + 2.0), 1 / 8, 1 / 3, degree
    )
    return where(size < 1.0, near, _llvm("copysign", 1.0 - scaled * _odds_against(size * size), x))


def floor(x: Value) -> Value:
    """LLVM's own would call the C library on an older x86."""
    whole = _llvm("copysign", splat(2.0 ** _format().fraction), x)
    nearest = x + whole - whole
    return where(absolute(x) < 2.0 ** _format().fraction, where(nearest > x, nearest - 1.0, nearest), x)


def _sine(x: Value, quarter_turns: int) -> Value:
    """sin(x + quarter_turns * pi / 2). Far from zero it takes the C library's, which reduces an angle exactly."""
    rounded = x * (2 / math.pi) + (rounder := 1.5 * 2 ** _format().fraction)
    r, quadrant = x, _bits(rounded) + quarter_turns
    for part in HALF_PI_PARTS:
        r = (rounded - rounder) * -part + r
    sine = _series(lambda k: (-1) ** k / math.factorial(2 * k + 1), r * r, 0.0, 0.62, 4)
    cosine = _series(lambda k: (-1) ** k / math.factorial(2 * k), r * r, 0.0, 0.62, 4)
    near = where(quadrant & 1 == 0, r * sine, cosine)
    result = Variable(where(quadrant & 2 == 0, near, 0.0 - near))
    is_far = absolute(x) > LARGEST_ANGLE
    with when(is_far.to("bitcast", ir.IntType(code.lanes)) != 0):
        result.value = where(is_far, _llvm("cos" if quarter_turns else "sin", x), result.value)
    return result.value


def sin(x: Value) -> Value:
    return _sine(x, 0)


def cos(x: Value) -> Value:
    return _sine(x, 1)
