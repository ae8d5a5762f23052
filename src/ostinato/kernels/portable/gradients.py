"""A layer's weight gradients over a few rows, in one launch. cuBLAS would need a call from the host for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ostinato.kernels.constants import Constants
from ostinato.kernels.interpreter import store_rounded
from ostinato.kernels.launch import Kernel
from ostinato.kernels.portable.product import Arithmetic, add_product, load_factor
from ostinato.kernels.values import Fields, Value, Values
from ostinato.layer import Precision
from ostinato.plan import Device
from ostinato.plan.problem import ceil_div

TILE, DEPTH = tl.constexpr(64), tl.constexpr(32)


class Job(NamedTuple):
    out: Tensor
    left: Tensor
    right: Tensor
    depth: int


@dataclass(frozen=True, repr=False)
class Shape(Constants):
    """Of `out = left.T @ right`."""

    left_width: int
    left_pitch: int
    right_width: int
    right_pitch: int

    @property
    def tiles(self) -> int:
        return ceil_div(self.left_width, TILE.value) * ceil_div(self.right_width, TILE.value)


@dataclass(frozen=True, repr=False)
class Launch(Arithmetic):
    shapes: tuple[Shape, ...]
    summed_width: int


@triton.jit
def _multiply_tile(job: Fields, tile: Value, SHAPE: tl.constexpr, LAUNCH: tl.constexpr) -> None:
    across = tl.cdiv(SHAPE.right_width, TILE)
    row = tile // across * TILE + tl.arange(0, TILE)[:, None]
    column = tile % across * TILE + tl.arange(0, TILE)[None, :]
    sums, start = tl.zeros((TILE, TILE), tl.float32), 0
    while start < job.depth:
        depth = start + tl.arange(0, DEPTH)
        has_left = (row < SHAPE.left_width) & (depth[None, :] < job.depth)
        has_right = (column < SHAPE.right_width) & (depth[:, None] < job.depth)
        left = load_factor(job.left + depth[None, :] * SHAPE.left_pitch + row, has_left, False, LAUNCH)
        right = load_factor(job.right + depth[:, None] * SHAPE.right_pitch + column, has_right, False, LAUNCH)
        sums, start = add_product(sums, left, right, LAUNCH), start + DEPTH
    store_rounded(
        job.out + row * SHAPE.right_width + column, sums, (row < SHAPE.left_width) & (column < SHAPE.right_width)
    )


@triton.jit
def _sum_columns(job: Fields, tile: Value, WIDTH: tl.constexpr) -> None:
    column = tile * TILE + tl.arange(0, TILE)
    sums, start = tl.zeros((DEPTH, TILE), tl.float32), 0
    while start < job.depth:
        part = start + tl.arange(0, DEPTH)[:, None]
        sums += tl.load(job.left + part * WIDTH + column[None, :], (part < job.depth) & (column[None, :] < WIDTH), 0)
        start += DEPTH
    store_rounded(job.out + column, tl.sum(sums, 0), column < WIDTH)


@triton.jit
def short_gradients(jobs: Values, summing: Fields, LAUNCH: tl.constexpr) -> None:
    tile = tl.program_id(0)
    for index in tl.static_range(len(jobs)):
        if (tile >= 0) & (tile < LAUNCH.shapes[index].tiles):
            _multiply_tile(jobs[index], tile, LAUNCH.shapes[index], LAUNCH)
        tile -= LAUNCH.shapes[index].tiles
    if summing is not None:  # noqa: SIM102 (only the outer test is a constant)
        if tile >= 0:
            _sum_columns(summing, tile, LAUNCH.summed_width)


@cache
def _kernel(launch: Launch, device: Device) -> Kernel:
    return Kernel(short_gradients, launch, device, num_warps=4)


def write_gradients(
    products: Sequence[tuple[Tensor, Tensor, Tensor]],
    summed: tuple[Tensor, Tensor] | None,
    precision: Precision,
    device: Device,
) -> None:
    """`out = left.T @ right` for each (out, left, right) of `products`, and `out = parts.sum(0)` for (out, parts)."""
    shapes = tuple(Shape(left.shape[1], left.stride(0), right.shape[1], right.stride(0)) for _, left, right in products)
    width = summed[0].numel() if summed else 0
    grid = (sum(shape.tiles for shape in shapes) + ceil_div(width, TILE.value), 1, 1)
    jobs = tuple(Job(*product, len(product[1])) for product in products)
    summing = Job(*summed, summed[1], len(summed[1])) if summed else None
    _kernel(Launch(precision, device.backend, shapes, width), device)(grid, products[0][0].device, jobs, summing)
