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
from ostinato.spec.sizes import ceil_div, planned_rows

ROWS, UNITS = tl.constexpr(8), tl.constexpr(128)

# The interpreter runs plain functions, and refuses a jit function whose module does not import Triton.
_jit: Any = (lambda function: function) if INTERPRETING else triton.jit
_mix, _mask_bits = _jit(masks.mix), _jit(masks.mask_bits)


@triton.jit
def _coordinates(row: Value, layout: Values) -> Values:
    """As `Dropout.coordinates`."""
    steps, batch, step_stride, batch_stride, offsets, caller_rows, first_step = layout
    if offsets is None:
        step, sequence = row // step_stride % steps, row // batch_stride % batch
    else:  # a binary search for the last step that starts at or before the row
        step, remaining = row * 0, steps
        while remaining > 1:
            middle = step + remaining // 2
            step = tl.where(tl.load(offsets + middle) <= row, middle, step)
            remaining -= remaining // 2
        sequence = row - tl.load(offsets + step)
    if caller_rows is not None:
        sequence = tl.load(caller_rows + sequence)
    if first_step is not None:
        step += tl.load(first_step)
    return step, sequence


@triton.jit
def drop_elements(
    data: Value, seed: Value, layout: Values, rows: Fields, sizes: Values, rate: Values, CONSTANTS: tl.constexpr
) -> None:
    layer, width = sizes
    threshold_high, threshold_low, scale = rate
    index = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    exists = index < rows.runs * rows.length
    row = tl.where(exists, row_among(index, rows.first, rows.length, rows.stride), rows.first).to(tl.int64)
    unit = tl.program_id(1) * UNITS + tl.arange(0, UNITS)[None, :]
    step, sequence = _coordinates(row, layout)
    bits = _mask_bits(_mix, tl.load(seed), layer, step, sequence, unit)
    keeps = bits >= (threshold_high.to(tl.int64) << 16) + threshold_low
    address, mask = data + row * width + unit, exists & (unit < width)
    store_rounded(address, tl.where(keeps, tl.load(address, mask).to(tl.float32) * scale, 0.0), mask)


def drop_in_place(data: Tensor, rows: Rows, dropout: masks.Dropout, layer: int, device: Device) -> None:
    width, own = data.shape[-1], dropout.sequences
    grid = (ceil_div(planned_rows(rows.runs * rows.length), ROWS.value), ceil_div(width, UNITS.value), 1)
    layout = own.steps, own.batch, own.step_stride, own.batch_stride, own.offsets, own.caller_rows, dropout.first_step
    rate = (*divmod(dropout.threshold, 1 << 16), dropout.scale)
    kernel = Kernel.shared(drop_elements, Constants(), device, num_warps=4)
    kernel(grid, data.device, data, dropout.seed, layout, rows, (layer, width), rate)
