"""Turning a warpgroup's tensors into chunks of a product's operand. `BlockProduct` describes their layout."""

from typing import NamedTuple

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ostinato.backends.triton.language import Value, Values, ptx
from ostinato.backends.triton.language.scaling import normal_magnitude, scales_for, underflows
from ostinato.backends.triton.mma import layout
from ostinato.backends.triton.mma.lanes import any_in_row, max_in_row, own_row, row_lane, to_lane_values
from ostinato.backends.triton.mma.pack import SHIFTED_SCALE

FLOAT16_MAX, BFLOAT16_MAX = (gl.constexpr(torch.finfo(dtype).max) for dtype in (torch.float16, torch.bfloat16))
SIGN, INFINITY = gl.constexpr(-(2**31)), gl.constexpr(0x7F800000)


class Encoded(NamedTuple):
    """A thread's share of some chunks."""

    parts: Values  # [chunk][part][value]: floats that are ready to round
    inverse_scale: Value  # its bits, with the sign that `fallback` reads


@gluon.jit
def _largest(values: Values) -> Value:
    """The largest absolute value, or NaN if any is: it orders as `scaling.magnitude` does."""
    if len(values) == 1:
        largest = gl.abs(values[0])
    else:
        halves = _largest(values[: len(values) // 2]), _largest(values[len(values) // 2 :])
        largest = gl.maximum(halves[0], halves[1], tl.PropagateNan.ALL)
    return largest


@gluon.jit
def _least(magnitudes: Values) -> Value:
    least = magnitudes[0]
    for index in gl.static_range(1, len(magnitudes)):
        least = gl.minimum(least, magnitudes[index])
    return least


@gluon.jit
def _sparing_last_bit(value: Value, FORMAT: gl.constexpr) -> Value:
    """The nearest 16-bit value whose last bit is clear. The largest, infinity and NaN are left to lose that bit."""
    DTYPE: gl.constexpr = gl.bfloat16 if FORMAT == "bf16" else gl.float16
    bits = value.to(DTYPE, fp_downcast_rounding="rtz").to(gl.int16, bitcast=True)
    has_room = gl.abs(value) < (BFLOAT16_MAX if FORMAT == "bf16" else FLOAT16_MAX)
    return gl.where(has_room, (bits + 1 & -2).to(DTYPE, bitcast=True).to(gl.float32), value)


@gluon.jit
def _parts(values: Values, SPARES_BIT: gl.constexpr, FORMAT: gl.constexpr, PRODUCT: gl.constexpr) -> Values:
    """A word's last bit belongs to the first of its two values."""
    highs, lows = (), ()
    for index in gl.static_range(len(values)):
        high = values[index]
        if PRODUCT.parts == 2:  # as a high part, infinity would meet the weights' low parts too, with either sign
            high = gl.where(gl.abs(high) == float("inf"), 0.0, high)
        if SPARES_BIT and index % 2 == 0:
            is_first = row_lane() * len(values) % 2 == 0
            high = gl.where(is_first, _sparing_last_bit(high, FORMAT), high)
        highs += (high,)
        lows += (values[index] - high.to(gl.float16).to(gl.float32),)
    return (highs, lows)[: PRODUCT.parts]


@gluon.jit
def encode(
    tensors: Values, IS_TAGGED: gl.constexpr, IS_GUARDED: gl.constexpr, FORMAT: gl.constexpr, PRODUCT: gl.constexpr
) -> Encoded:
    """Scale each sequence by itself, so that neither its range nor a NaN in it matters to the others."""
    chunks = [to_lane_values(tensor.to(gl.float32)) for tensor in tensors]
    word = gl.to_tensor(0)
    if PRODUCT.scaled:
        values = ()
        for chunk in gl.static_range(len(chunks)):
            values += chunks[chunk]
        peak = max_in_row(_largest(values).to(gl.int32, bitcast=True))
        scale, inverse = scales_for(peak)
        word = (inverse * (1 / SHIFTED_SCALE)).to(gl.int32, bitcast=True)
        if IS_GUARDED:
            least = _least([normal_magnitude(value) for value in values])
            word |= gl.where(any_in_row(underflows(least, inverse, PRODUCT.parts)), SIGN, 0)
            word = gl.where(peak > INFINITY, 0, word)  # nothing would mend a NaN, and a diverged run should not crawl
        chunks = [[value * scale for value in chunk] for chunk in chunks]
    return Encoded([_parts(chunk, IS_TAGGED, FORMAT, PRODUCT) for chunk in chunks], word)


@gluon.jit
def to_words(values: Values, FORMAT: gl.constexpr) -> Values:
    """Round a lane's values into words. With one value a lane, both lanes of a pair get the pair's word."""
    if len(values) == 1:
        other, is_even = ptx.from_lane(values[0], 1), row_lane() % 2 == 0
        words = (ptx.pack_halves(gl.where(is_even, values[0], other), gl.where(is_even, other, values[0]), FORMAT),)
    else:
        words = [ptx.pack_halves(values[at], values[at + 1], FORMAT) for at in gl.tuple(range(0, len(values), 2))]
    return words


@gluon.jit
def value_offset(PRODUCT: gl.constexpr) -> Value:
    """The byte of this thread's first value in a part of a chunk."""
    return layout.operand_byte(own_row(), row_lane() * PRODUCT.lane_values, PRODUCT)


@gluon.jit
def has_values(PRODUCT: gl.constexpr) -> Value:
    return row_lane() * PRODUCT.lane_values < PRODUCT.chunk_width


@gluon.jit
def scale_offset(PRODUCT: gl.constexpr) -> Value:
    return PRODUCT.scale_offset + own_row() * 4


@gluon.jit
def store_locally(operand: Value, encoded: Encoded, FORMAT: gl.constexpr, PRODUCT: gl.constexpr) -> None:
    """Write a whole operand into this block's shared memory."""
    for chunk in gl.static_range(PRODUCT.chunks):
        for part in gl.static_range(PRODUCT.parts):
            values = encoded.parts[chunk][part]
            address = operand + value_offset(PRODUCT) + (chunk * PRODUCT.chunk_bytes + part * PRODUCT.part_bytes)
            if len(values) == 1:
                ptx.store_shared_half(address, ptx.pack_halves(values[0], values[0], FORMAT))
            else:
                ptx.store_shared(address, to_words(values, FORMAT), has_values(PRODUCT))
    if PRODUCT.scaled:
        ptx.store_shared(operand + scale_offset(PRODUCT), (encoded.inverse_scale,), row_lane() == 0)
