"""Powers of two that let float16 carry float32's range. It has TF32's precision at half the size."""

import triton
import triton.language as tl

from ostinato.kernels.interpreter import store_rounded
from ostinato.kernels.values import Value, Values
from ostinato.layer import SECTION_ALIGNMENT

VECTOR = tl.constexpr(SECTION_ALIGNMENT)
WIDE_TOP = tl.constexpr(14)  # peaks in [2^14, 2^15): all of float16's range lies below, and rounding cannot overflow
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


@triton.jit
def halving_scales(peak: Value) -> Values:
    """`scales_for` a row of a `Halved` matrix. Zeros get an inverse of zero, and so no weight in the other factor."""
    factor, inverse = scales_for(peak, WIDE_TOP)
    return factor, tl.where(peak > 0, inverse, 0.0)


@triton.jit
def store_halved(
    rows: Value,
    scales: Value,
    exists: Value,
    units: Value,
    sections: Values,
    WIDTH: tl.constexpr,
    STREAMS: tl.constexpr,
) -> None:
    """Store some tensors side by side as rows of a `Halved` matrix. They must hold all WIDTH units."""
    SIZE: tl.constexpr = len(sections) * WIDTH
    factor, inverse = halving_scales(row_peaks(sections, units < WIDTH))
    tl.store(scales, inverse, exists)
    for index in tl.static_range(len(sections)):
        store_rounded(rows + index * WIDTH + units, sections[index] * factor, exists & (units < WIDTH), STREAMS)
    if SIZE % VECTOR.value != 0:
        padding = SIZE // VECTOR.value * VECTOR.value + tl.arange(0, VECTOR)[None, :]
        tl.store(rows + padding, 0.0, exists & (padding >= SIZE))


@triton.jit
def store_halved_factors(
    rows: Value,
    scales: Value,
    direction: Value,
    height: Value,
    exists: Value,
    units: Value,
    slots: Values,
    FACTORS: tl.constexpr,
) -> None:
    """Store `GateFactors`, even over the slots that they came from. Each one's scales start on a vector."""
    tl.debug_barrier()
    rows = rows.to(tl.pointer_type(tl.float16))
    for factor in tl.static_range(FACTORS.count):
        sections = ()
        for gate in tl.static_range(FACTORS.gates):
            sections += (slots[FACTORS.slots[factor][gate]],)
        own_scales = scales + (direction * FACTORS.count + factor) * VECTOR * tl.cdiv(height, VECTOR).to(tl.int64)
        store_halved(rows + factor * FACTORS.pitch, own_scales, exists, units, sections, FACTORS.width, True)
