"""Applying the dropout mask in place."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ostinato.backends import masks
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.language import Fields, Value, Values
from ostinato.backends.triton.runtime.constants import Constants
from ostinato.backends.triton.runtime.interpreter import INTERPRETING, store_rounded
from ostinato.backends.triton.runtime.launch import Kernel
from ostinato.backends.triton.step.places import row_among
from ostinato.spec.sequences import Rows

ROWS, UNITS = tl.constexpr(8), tl.constexpr(128)

# The interpreter runs plain functions, and refuses a jit function whose module does not import Triton.
_jit: Any = (lambda function: function) if INTERPRETING else triton.jit
_mix, _mask_bits = _jit(masks.mix), _jit(masks.mask_bits)


@triton.jit
def drop_elements(
    data: Value, seed: Value, coordinates: Values, rows: Fields, sizes: Values, rate: Values, CONSTANTS: tl.constexpr
) -> None:
    steps, sequences = coordinates
    layer, width = sizes
    threshold_high, threshold_low, scale = rate
    index = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    row = row_among(index, rows.first, rows.length, rows.stride).to(tl.int64)
    exists = index < rows.runs * rows.length
    unit = tl.program_id(1) * UNITS + tl.arange(0, UNITS)[None, :]
    step, sequence = tl.load(steps + row, exists), tl.load(sequences + row, exists)
    bits = _mask_bits(_mix, tl.load(seed), layer, step, sequence, unit)
    keeps = bits >= (threshold_high.to(tl.int64) << 16) + threshold_low
    address, mask = data + row * width + unit, exists & (unit < width)
    store_rounded(address, tl.where(keeps, tl.load(address, mask).to(tl.float32) * scale, 0.0), mask)


def drop_in_place(data: Tensor, rows: Rows, dropout: masks.Dropout, layer: int, device: Device) -> None:
    width = data.shape[-1]
    grid = (triton.cdiv(rows.runs * rows.length, ROWS.value), triton.cdiv(width, UNITS.value), 1)
    rate = (*divmod(dropout.threshold, 1 << 16), dropout.scale)
    kernel = Kernel.shared(drop_elements, Constants(), device, num_warps=4)
    kernel(grid, data.device, data, dropout.seed, dropout.coordinates, rows, (layer, width), rate)
