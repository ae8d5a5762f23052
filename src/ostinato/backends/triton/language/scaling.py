"""Multiplying float32 values in float16, which has TF32's precision at half the size.

Each row of a factor is scaled by a power of two, so that its peak is near the top of float16's range. Values 2^28 below
the peak then underflow, which TF32's would not. That is harmless where they are added to the peak's own term. So a
row of the weights falls into one of three classes:

    DENSE        no weight is negligible, so every result has a term from the operand's peak
    SPARSE       some are, as after pruning; if the operand underflowed, a tiny result may be wrong
    UNDERFLOWED  some weights themselves underflowed; any tiny result may be wrong

The scans test for such results, and compute them again in float32.
"""

import triton
import triton.language as tl

from ostinato.backends.triton.language import Value, Values

TOP = tl.constexpr(14)  # peaks in [2^14, 2^15): all of float16's range lies below, and rounding cannot overflow
LEAST_NORMAL = tl.constexpr(-14)  # float16's exponent
NEGLIGIBLE = tl.constexpr(2.0**-9)  # a scaled weight whose term's rounding no longer hides 256 underflows
EXTRA_BITS = tl.constexpr(7)  # that a second float16 part must keep, for an error under 1e-5
HUGE = tl.constexpr(127 + 80 << 23)  # the bits of a weights' inverse scale from which a sum times it may overflow
DENSE, SPARSE, UNDERFLOWED = map(tl.constexpr, range(3))


@triton.jit
def magnitude(values: Value) -> Value:
    """Integers that order as the absolute values do, with NaN above infinity."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def normal_magnitude(values: Value) -> Value:
    """Unsigned integers that order as the absolute values do, but with zero and subnormals above all others."""
    return (values.to(tl.int32, bitcast=True) * 2 - (1 << 24)).to(tl.uint32, bitcast=True)


@triton.jit
def scales_for(peak: Value) -> Values:
    """The factor that gives the largest `magnitude` the exponent TOP, and its inverse. Both are normal numbers."""
    inverse = tl.maximum((peak >> 23) - TOP, 1)
    return ((254 - inverse) << 23).to(tl.float32, bitcast=True), (inverse << 23).to(tl.float32, bitcast=True)


@triton.jit
def underflows(least: Value, inverse: Value, PARTS: tl.constexpr) -> Value:
    """Whether scaling loses precision in a value with this `normal_magnitude`."""
    exponent = (least >> 24).to(tl.int32) + 1 - (inverse.to(tl.int32, bitcast=True) >> 23)
    return exponent < LEAST_NORMAL + (PARTS - 1) * EXTRA_BITS


@triton.jit
def _wider(
    peak: Value, least: Value, least_normal: Value, peak_2: Value, least_2: Value, least_normal_2: Value
) -> Values:
    return tl.maximum(peak, peak_2), tl.minimum(least, least_2), tl.minimum(least_normal, least_normal_2)


@triton.jit
def no_extremes(ROWS: tl.constexpr) -> Values:
    zeros = tl.zeros((ROWS, 1), tl.int32)
    return zeros, zeros + 0x7FFFFFFF, normal_magnitude(zeros.to(tl.float32))


@triton.jit
def with_extremes(extremes: Values, values: Value, is_real: Value) -> Values:
    """Each row's largest and least `magnitude` and least `normal_magnitude`, with these values. Padding is zero."""
    each = magnitude(values), tl.where(is_real, magnitude(values), 0x7FFFFFFF), normal_magnitude(values)
    peak, least, least_normal = tl.reduce(each, 1, _wider, keep_dims=True)
    return _wider(extremes[0], extremes[1], extremes[2], peak, least, least_normal)


@triton.jit
def threshold_for(extremes: Values, depth: Value, PARTS: tl.constexpr) -> Value:
    """Below this times the operand's inverse scale, a row's result is tiny. Its sign gives the row's class.

    Underflow adds about 2^-11.6 sqrt(depth) to a scaled sum, which above that is less than TF32's own error.
    """
    STRICTNESS: tl.constexpr = 2.0 ** ((PARTS - 1) * EXTRA_BITS)
    peak, least, least_normal = extremes
    factor, inverse = scales_for(peak)
    size = inverse * (tl.sqrt(depth * 4.0) * STRICTNESS)
    is_sparse = (peak > 0) & (least.to(tl.float32, bitcast=True) * factor < NEGLIGIBLE * STRICTNESS)
    threshold = tl.where(underflows(least_normal, inverse, PARTS), -size, tl.where(is_sparse, size, 0.0))
    return tl.where(magnitude(inverse) < HUGE, threshold, float("-inf"))


@triton.jit
def class_of(threshold: Value) -> Value:
    return tl.where(threshold < 0, UNDERFLOWED, (threshold > 0).to(tl.int32))


@triton.jit
def may_be_wrong(size: Value, threshold: Value, operand_inverse: Value, operand_underflowed: Value) -> Value:
    """`size` is at most the sum of the sizes of a result's terms. An operand of zeros must have an inverse of zero."""
    is_at_risk = (threshold < 0) | ((threshold > 0) & operand_underflowed)
    return is_at_risk & (operand_inverse > 0) & ~(size > tl.abs(threshold) * operand_inverse)


@triton.jit
def unless_vanishing(inverse: Value) -> Value:
    """Zero for the least inverse scale, whose row is nothing but zeros or what a gradient has faded to."""
    return tl.where(magnitude(inverse) > 1 << 23, inverse, 0.0)
