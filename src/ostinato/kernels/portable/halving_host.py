"""Products of float32 matrices in float16, which has TF32's precision at half the bytes and twice the rate."""

from dataclasses import dataclass
from functools import cache
from math import gcd
from typing import Any

import torch
from torch import Tensor

from ostinato.kernels.constants import Constants
from ostinato.kernels.launch import Kernel
from ostinato.kernels.portable.halving import (
    TILE_COLUMNS,
    TILE_ROWS,
    Matrix,
    halve_each_column,
    halve_each_row,
    unscale,
)
from ostinato.layer import GateFactors, rounded_up
from ostinato.matmul import matmul
from ostinato.plan import Device
from ostinato.plan.problem import ceil_div, next_power_of_two
from ostinato.product_group import Halved

BLOCK_ELEMENTS = 4096  # or one row, if that is longer


@dataclass(frozen=True, repr=False)
class WholeRows(Constants):
    factors: GateFactors
    alignment: int  # of the source's rows

    @property
    def slots(self) -> int:
        return 1 + max(map(max, self.factors.slots))

    @property
    def padded_width(self) -> int:
        return next_power_of_two(self.factors.width)

    @property
    def at_once(self) -> int:
        return ceil_div(BLOCK_ELEMENTS, next_power_of_two(self.slots) * self.padded_width)


@dataclass(frozen=True, repr=False)
class Tiles(Constants):
    alignment: int  # the elements of a vector, which divide every pitch and width


@cache
def _kernel(function: Any, constants: Constants, device: Device) -> Kernel:
    return Kernel(function, constants, device, num_warps=8)


def _described(matrix: Tensor) -> Matrix:
    return Matrix(matrix, matrix.stride(0), *matrix.shape)


def _launch_over_tiles(function: Any, source: Tensor, target: Tensor, device: Device, *arguments: Any) -> None:
    alignment = gcd(4, source.stride(0), source.shape[1], target.stride(0), target.shape[1])
    grid = ceil_div(len(target), TILE_ROWS.value) * ceil_div(target.shape[1], TILE_COLUMNS.value), 1, 1
    _kernel(function, Tiles(alignment), device)(grid, target.device, _described(source), _described(target), *arguments)


def _room_for(matrix: Tensor, scaled_axis: int, pads_height: bool) -> Halved:
    shape = rounded_up(len(matrix)) if pads_height else len(matrix), rounded_up(matrix.shape[1])
    return Halved(matrix.new_empty(shape, dtype=torch.float16), matrix.new_empty(shape[scaled_axis]))


def write_factors(source: Tensor, factors: GateFactors, out: Halved, device: Device) -> None:
    rows = WholeRows(factors, gcd(4, source.stride(0)))
    grid = ceil_div(len(out.values), rows.at_once), 1, 1
    _kernel(halve_each_row, rows, device)(grid, source.device, _described(source), _described(out.values), out.scales)


def halve_rows(matrix: Tensor, device: Device, out: Halved | None = None) -> Halved:
    """Without `out`, rows of zeros bring the height to a multiple of eight."""
    out = out or _room_for(matrix, 0, True)
    write_factors(matrix, GateFactors(((0,),), matrix.shape[1]), out, device)
    return out


def halve_columns(matrix: Tensor, device: Device, row_scales: Tensor | None = None) -> Halved:
    """A right factor. Where the left one is transposed, its scales lie along the contraction: give them here."""
    is_weighted = row_scales is not None
    out = _room_for(matrix, 1, not is_weighted)
    peaks = out.scales.new_zeros(len(out.scales), dtype=torch.int32)
    for knows_peaks in (0, 1):
        arguments = row_scales if is_weighted else out.scales, peaks, out.scales, (int(is_weighted), knows_peaks)
        _launch_over_tiles(halve_each_column, matrix, out.values, device, *arguments)
    return out


def multiply_halved(
    out: Tensor, left: Halved, right: Halved, device: Device, transpose_left: bool = False, accumulate: bool = False
) -> None:
    """`left` has a scale for each row, and `right` comes from `halve_columns`."""
    product = out.new_empty(left.values.shape[transpose_left], right.values.shape[1])
    matmul(product, left.values, right.values, "half", transpose_left)
    flags = int(not transpose_left), int(accumulate)
    _launch_over_tiles(unscale, product, out, device, left.scales, right.scales, flags)
