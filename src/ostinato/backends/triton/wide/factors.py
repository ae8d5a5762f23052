"""Turning the rows of a float32 matrix into scaled float16. Sizes are run-time values, so all share one compilation."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ostinato.backends.triton.device import Device
from ostinato.backends.triton.language import SECTION, Fields, Value, Values, aligned, scaling
from ostinato.backends.triton.runtime.constants import Constants
from ostinato.backends.triton.runtime.interpreter import loop_bound
from ostinato.backends.triton.runtime.launch import Kernel
from ostinato.spec.sizes import ceil_div, planned_rows, rounded_up

ROWS, COLUMNS = tl.constexpr(32), tl.constexpr(128)  # 16 values a thread


class Factor(NamedTuple):
    """A matrix in 16 bits. If it was float32, its rows are padded with zeros to 16 bytes, and scaled."""

    rounded: Any
    scales: Any = None
    thresholds: Any = None
    original: Any = None


@triton.jit
def _load(matrix: Value, row: Value, first: Value, height: Value, width: Value) -> Values:
    column = first + tl.arange(0, COLUMNS)[None, :]
    is_real = (row < height) & (column < width)
    return tl.load(matrix + row * width + column, is_real, 0), is_real


@triton.jit
def _scale_rows(factor: Fields, height: Value, width: Value) -> None:
    """The second reading finds the rows in the caches."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    extremes = scaling.no_extremes(ROWS)
    for first in range(0, loop_bound(width), COLUMNS):
        values, is_real = _load(factor.original, row, first, height, width)
        extremes = scaling.with_extremes(extremes, values, is_real)
    scale, inverse = scaling.scales_for(extremes[0])
    pitch = tl.cdiv(width, SECTION) * SECTION
    for first in range(0, loop_bound(width), COLUMNS):
        values, is_real = _load(factor.original, row, first, height, width)
        column = first + tl.arange(0, COLUMNS)[None, :]
        tl.store(factor.rounded + row * pitch + column, values * scale, (row < height) & (column < pitch))
    tl.store(factor.scales + row, inverse, row < height)
    tl.store(factor.thresholds + row, scaling.threshold_for(extremes, width, 1), row < height)


@triton.jit
def scale_rows(factor: Fields, height: Value, width: Value, CONSTANTS: tl.constexpr) -> None:
    if width % 4 == 0:
        _scale_rows(factor, height, aligned(width, 4))
    else:
        _scale_rows(factor, height, width)


def scaled_rows(matrix: Tensor, device: Device) -> Factor:
    height, width = matrix.shape
    values = matrix.new_empty(height, rounded_up(width), dtype=torch.float16)
    factor = Factor(values, matrix.new_empty(height), matrix.new_empty(height), matrix)
    kernel = Kernel.shared(scale_rows, Constants(), device, num_warps=8, maxnreg=64)  # four blocks to a processor
    kernel((ceil_div(planned_rows(height), ROWS.value), 1, 1), matrix.device, factor, height, width)
    return factor
