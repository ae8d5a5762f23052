"""Products of float32 matrices in float16, which has TF32's precision at half the bytes and twice the rate."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ostinato.kernels.constants import Constants
from ostinato.kernels.launch import Kernel
from ostinato.kernels.portable import halving
from ostinato.kernels.portable.buffers import placeholder
from ostinato.kernels.portable.halving import Matrix, Peaks, Scales
from ostinato.layer import rounded_up
from ostinato.matmul import matmul
from ostinato.plan import Device
from ostinato.plan.problem import ceil_div
from ostinato.product_group import Halved

BLOCKS_A_PROCESSOR, REGISTERS = 4, 64  # four blocks of 256 such threads fill a processor's registers
SECTOR, LINE = 16, 64  # in halves; with blocks writing to the same ones, a pass took 30% longer on an H100
MAX_MERGED_WIDTH = 512  # a wider factor's product is bound by arithmetic, so merging would only cost memory
# To save a reading, a large matrix's peaks are guessed from a sample. A bad guess redoes its tile's columns.
# The size is an estimate of where a reading outlasts one more launch. The spacing is a prime, so as not to follow the
# batch. The headroom costs four of the 28 bits of range.
LEAST_SAMPLED_VALUES, SAMPLE_SPACING, HEADROOM = 2**23, 17, 16.0


class Matrices(NamedTuple):
    """A scan's weights, by direction."""

    each: tuple[Tensor, ...]
    scales: tuple[Tensor, ...] | None = None  # if they are halved

    @classmethod
    def halved(cls, each: Sequence[Tensor], halve: Callable[[Tensor, Device], Halved], device: Device) -> "Matrices":
        return cls(*zip(*(halve(matrix, device) for matrix in each), strict=True))


@cache
def _kernel(device: Device) -> Kernel:
    return Kernel(halving.rescale, Constants(), device, num_warps=8, maxnreg=REGISTERS)


def _launch(
    job: tl.constexpr,
    source: Tensor,
    target: Tensor,
    device: Device,
    row_scales: Tensor | None,
    column_scales: Tensor | None = None,
    peaks: Peaks | None = None,
) -> None:
    def given(tensor: Tensor | None, dtype: torch.dtype) -> Tensor:
        return tensor if tensor is not None and tensor.dtype == dtype else placeholder(dtype, source.device)

    height, width = target.shape
    halves, out = (Matrix(given(target, own), target.stride(0), height, width) for own in (torch.float16, source.dtype))
    of_rows, of_columns = given(row_scales, source.dtype), given(column_scales, source.dtype)
    unused = placeholder(torch.int32, source.device)
    scales, peaks = Scales(of_rows, len(of_rows), of_columns), peaks or Peaks(unused, unused)
    down, across = ceil_div(height, halving.TILE_ROWS.value), ceil_div(width, halving.TILE_COLUMNS.value)
    if job is halving.HALVE_ROWS:
        down, across = ceil_div(height, halving.STRIP_ROWS.value), 1
    elif job.value < halving.UNSCALE.value:
        down = min(down, max(1, BLOCKS_A_PROCESSOR * device.processors // across))
    matrix = Matrix(source, source.stride(0), *source.shape)
    _kernel(device)((down * across, 1, 1), source.device, job.value, matrix, halves, out, scales, peaks)


def _room_for(like: Tensor, height: int, width: int, scaled_axis: int) -> Halved:
    values = like.new_empty(height, rounded_up(width), dtype=torch.float16)
    return Halved(values, like.new_empty(values.shape[scaled_axis]))


def halve_rows(matrix: Tensor, device: Device, out: Halved | None = None) -> Halved:
    """Without `out`, rows of zeros bring the height to a multiple of eight."""
    out = out or _room_for(matrix, rounded_up(len(matrix)), matrix.shape[1], 0)
    _launch(halving.HALVE_ROWS, matrix, out.values, device, out.scales)
    return out


def _fill_columns(matrix: Tensor, out: Halved, row_scales: Tensor | None, device: Device) -> Halved:
    guessed, missed = out.scales.new_zeros(2, len(out.scales), dtype=torch.int32).unbind()
    peaks, jobs = Peaks(guessed, missed), [halving.GUESS_COLUMN_PEAKS, halving.HALVE_COLUMNS]
    if matrix.numel() >= LEAST_SAMPLED_VALUES:
        peaks, jobs = peaks._replace(spacing=SAMPLE_SPACING, headroom=HEADROOM), [*jobs, halving.MEND_COLUMNS]
    for job in jobs:
        _launch(job, matrix, out.values, device, row_scales, out.scales, peaks)
    return out


def halve_columns(matrix: Tensor, device: Device) -> Halved:
    """Rows of zeros bring the height to a multiple of eight."""
    return _fill_columns(matrix, _room_for(matrix, rounded_up(len(matrix)), matrix.shape[1], 1), None, device)


def multiply_halved(out: Tensor, left: Halved, right: Halved, device: Device, accumulate: bool) -> None:
    """`left` has a scale for each row, and `right` for each column."""
    shape = len(left.values), right.values.shape[1]
    product = out if out.shape == shape and not accumulate else out.new_empty(shape)
    matmul(product, left.values, right.values, "half")
    _launch(halving.ADD_UNSCALED if accumulate else halving.UNSCALE, product, out, device, left.scales, right.scales)


def multiply_transposed(
    outs: Sequence[Tensor], left: Halved, rights: Sequence[Tensor], device: Device, sums: Sequence[Tensor]
) -> None:
    """`out = left.T @ right` for each pair, and each of `sums` gets the sums of the left factor's columns.

    The left one's scales lie along the contraction, so they move into the right ones as those are halved side by side.
    """
    if len(rights) > 1 and min(right.shape[1] for right in rights) > MAX_MERGED_WIDTH:
        multiply_transposed(outs[:1], left, rights[:1], device, sums)
        return multiply_transposed(outs[1:], left, rights[1:], device, ())
    *starts, _ = accumulate((rounded_up(right.shape[1], SECTOR) for right in rights), initial=0)
    ones = starts[-1] + rights[-1].shape[1]
    width = rounded_up(ones + bool(sums))
    values = left.values.new_empty(len(left.values), rounded_up(width, LINE))[:, :width]
    scales = left.scales.new_empty(width)
    columns = [slice(*bounds) for bounds in zip(starts, [*starts[1:], None], strict=True)]
    for right, own in zip(rights, columns, strict=True):
        _fill_columns(right, Halved(values[:, own], scales[own]), left.scales, device)
    product = scales.new_empty(left.values.shape[1], width)
    matmul(product, left.values, values, "half", transpose_left=True)
    for out, own in zip(outs, columns, strict=True):
        _launch(halving.UNSCALE, product[:, own], out, device, None, scales[own])
    for total in sums:
        torch.mul(product[: len(total), ones], scales[ones], out=total)
