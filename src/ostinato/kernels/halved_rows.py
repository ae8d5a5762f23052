"""Storing the rows of a `Halved` matrix, from a block that holds them whole."""

import triton
import triton.language as tl

from ostinato.kernels.scaling import FULL_TOP, row_peaks, scales_for
from ostinato.kernels.values import SECTION, Value, Values


@triton.jit
def halving_scales(peak: Value) -> Values:
    """`scales_for` a row of a `Halved` matrix. Zeros get an inverse of zero, and so no weight in the other factor."""
    factor, inverse = scales_for(peak, FULL_TOP)
    return factor, tl.where(peak > 0, inverse, 0.0)


@triton.jit
def store_halved(rows: Value, exists: Value, units: Value, sections: Values, WIDTH: tl.constexpr) -> Value:
    """Store some tensors side by side as rows of a `Halved` matrix, and return their scales.

    They must hold all WIDTH units.
    """
    SIZE: tl.constexpr = len(sections) * WIDTH
    factor, inverse = halving_scales(row_peaks(sections, units < WIDTH))
    for index in tl.static_range(len(sections)):
        tl.store(rows + index * WIDTH + units, sections[index] * factor, exists & (units < WIDTH))
    if SIZE % SECTION.value != 0:
        padding = SIZE // SECTION.value * SECTION.value + tl.arange(0, SECTION)[None, :]
        tl.store(rows + padding, 0.0, exists & (padding >= SIZE))
    return inverse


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
    """Store `GateFactors`, even over the slots that they came from. Each one's scales start on 16 bytes."""
    tl.debug_barrier()
    rows = rows.to(tl.pointer_type(tl.float16))
    for factor in tl.static_range(FACTORS.count):
        sections = ()
        for gate in tl.static_range(FACTORS.gates):
            sections += (slots[FACTORS.slots[factor][gate]],)
        own_scales = scales + (direction * FACTORS.count + factor) * SECTION * tl.cdiv(height, SECTION).to(tl.int64)
        inverse = store_halved(rows + factor * FACTORS.pitch, exists, units, sections, FACTORS.width)
        tl.store(own_scales, inverse, exists)
