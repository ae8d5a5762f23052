"""Products of float32 matrices in float16, which has TF32's precision at half the bytes and twice the rate."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ostinato.kernels.constants import Constants
from ostinato.kernels.launch import Kernel
from ostinato.kernels.portable import halving
from ostinato.kernels.portable.buffers import placeholder
from ostinato.kernels.portable.halving import Matrix, Scales
from ostinato.layer import rounded_up
from ostinato.matmul import matmul
from ostinato.plan import Device
from ostinato.plan.problem import ceil_div
from ostinato.product_group import Halved


class Matrices(NamedTuple):
    """A scan's weights, by direction."""

    each: tuple[Tensor, ...]
    scales: tuple[Tensor, ...] | None = None  # if they are halved

    @classmethod
    def halved(cls, each: Sequence[Tensor], halve: Callable[[Tensor, Device], Halved], device: Device) -> "Matrices":
        return cls(*zip(*(halve(matrix, device) for matrix in each), strict=True))


@cache
def _kernel(device: Device) -> Kernel:
    return Kernel(halving.rescale, Constants(), device, num_warps=8, maxnreg=64)  # four blocks on a processor


def _launch(
    job: tl.constexpr,
    source: Tensor,
    target: Tensor,
    device: Device,
    row_scales: Tensor | None,
    column_scales: Tensor | None = None,
    peaks: Tensor | None = None,
) -> None:
    def given(tensor: Tensor | None, dtype: torch.dtype) -> Tensor:
        return tensor if tensor is not None and tensor.dtype == dtype else placeholder(dtype, source.device)

    height, width = target.shape
    halves, out = (Matrix(given(target, own), target.stride(0), height, width) for own in (torch.float16, source.dtype))
    of_rows, of_columns = given(row_scales, source.dtype), given(column_scales, source.dtype)
    scales = Scales(of_rows, len(of_rows), of_columns, given(peaks, torch.int32))
    blocks = ceil_div(height, halving.TILE_ROWS.value) * ceil_div(width, halving.TILE_COLUMNS.value)
    grid = ceil_div(height, halving.STRIP_ROWS.value) if job is halving.HALVE_ROWS else blocks, 1, 1
    _kernel(device)(
        grid, source.device, job.value, Matrix(source, source.stride(0), *source.shape), halves, out, scales
    )


def _room_for(like: Tensor, height: int, width: int, scaled_axis: int) -> Halved:
    values = like.new_empty(height, rounded_up(width), dtype=torch.float16)
    return Halved(values, like.new_empty(values.shape[scaled_axis]))


def halve_rows(matrix: Tensor, device: Device, out: Halved | None = None) -> Halved:
    """Without `out`, rows of zeros bring the height to a multiple of eight."""
    out = out or _room_for(matrix, rounded_up(len(matrix)), matrix.shape[1], 0)
    _launch(halving.HALVE_ROWS, matrix, out.values, device, out.scales)
    return out


def _fill_columns(matrix: Tensor, out: Halved, row_scales: Tensor | None, device: Device) -> Halved:
    peaks = out.scales.new_zeros(len(out.scales), dtype=torch.int32)
    for job in (halving.FIND_COLUMN_PEAKS, halving.HALVE_COLUMNS):
        _launch(job, matrix, out.values, device, row_scales, out.scales, peaks)
    return out


def halve_columns(matrix: Tensor, device: Device) -> Halved:
    """Rows of zeros bring the height to a multiple of eight."""
    return _fill_columns(matrix, _room_for(matrix, rounded_up(len(matrix)), matrix.shape[1], 1), None, device)


def multiply_halved(out: Tensor, left: Halved, right: Halved, device: Device, accumulate: bool) -> None:
    """`left` has a scale for each row, and `right` for each column."""
    product = out.new_empty(len(left.values), right.values.shape[1])
    matmul(product, left.values, right.values, "half")
    _launch(halving.ADD_UNSCALED if accumulate else halving.UNSCALE, product, out, device, left.scales, right.scales)


def multiply_transposed(out: Tensor, left: Halved, right: Tensor, device: Device, sums: Sequence[Tensor]) -> None:
    """`out = left.T @ right`, and each of `sums` gets the sums of the left factor's columns.

    The left one's scales lie along the contraction, so they move into the right one as it is halved.
    """
    height, width = right.shape
    halved = _fill_columns(right, _room_for(right, height, width + bool(sums), 1), left.scales, device)
    product = out.new_empty(left.values.shape[1], halved.values.shape[1])
    matmul(product, left.values, halved.values, "half", transpose_left=True)
    _launch(halving.UNSCALE, product, out, device, None, halved.scales)
    for own in sums:
        torch.mul(product[: len(own), width], halved.scales[width], out=own)
