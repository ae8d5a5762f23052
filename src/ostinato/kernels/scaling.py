"""Powers of two that let float16 carry float32's range. It has TF32's precision at half the size."""

import triton
import triton.language as tl

from ostinato.kernels.values import Value, Values

FULL_TOP = tl.constexpr(14)  # peaks in [2^14, 2^15): all of float16's range lies below, and rounding cannot overflow
TAGGABLE_TOP = tl.constexpr(-1)  # peaks in [1/2, 1): bit 14 of every value is then clear


@triton.jit
def magnitude(values: Value) -> Value:
    """Integers that order as the absolute values do, with NaN above infinity."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scales_for(peak: Value, TOP: tl.constexpr) -> Values:
    """The factor that gives the largest `magnitude` the exponent TOP, and its inverse. Both are normal numbers."""
    exponent = peak >> 23
    if TOP < 0:
        inverse = tl.minimum(tl.maximum(exponent - TOP, 1), 253)
    else:
        inverse = tl.maximum(exponent - TOP, 1)
    return ((254 - inverse) << 23).to(tl.float32, bitcast=True), (inverse << 23).to(tl.float32, bitcast=True)


@triton.jit
def row_peaks(sections: Values, is_real: Value) -> Value:
    """The largest `magnitude` in each row of some tensors [rows, units], as a column."""
    peaks = magnitude(sections[0])
    for index in tl.static_range(1, len(sections)):
        peaks = tl.maximum(peaks, magnitude(sections[index]))
    return tl.max(tl.where(is_real, peaks, 0), 1, keep_dims=True)
