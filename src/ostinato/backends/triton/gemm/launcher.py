"""Launching a group of small products."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from math import gcd
from typing import TypeVar

import torch
from torch import Tensor

from ostinato.backends.gemm import ColumnSum, Form, Gemm
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.gemm.kernel import SUMMED_TILE, Job, grouped_products
from ostinato.backends.triton.gemm.plan import GroupPlan, GroupTile
from ostinato.backends.triton.runtime.launch import Kernel
from ostinato.backends.triton.tiles.product import Arithmetic
from ostinato.spec.sequences import Rows
from ostinato.spec.sizes import ceil_div, next_power_of_two

# The length of a list of jobs is part of a compilation, so it is padded: to this, or to a power of two.
FEWEST_SLOTS = 4  # the two weight gradients of two directions

Entry = TypeVar("Entry")


@dataclass(frozen=True, repr=False)
class Launch(Arithmetic):
    starts_early: bool
    tile: GroupTile
    transposes_left: bool
    transposes_right: bool
    # The elements of a vector, which divide every pitch and every row's length.
    out_alignment: int
    left_alignment: int
    right_alignment: int


@cache
def _kernel(launch: Launch, device: Device) -> Kernel:
    return Kernel(grouped_products, launch, device, num_warps=4, num_stages=4, launch_pdl=launch.starts_early)


def _alignment(matrices: Iterable[Tensor]) -> int:
    return min(gcd(16 // matrix.itemsize, matrix.stride(0), matrix.shape[1]) for matrix in matrices)


def _padded(entries: list[Entry], slots: int) -> tuple[Entry, ...] | None:
    return (*entries, *entries[-1:] * (slots - len(entries))) or None


def _job(product: Gemm, term: int, out: Tensor, form: Form) -> Job:
    left, right, rows = product.lefts[term], product.rights[term], product.rows or Rows(0, len(product.out))
    pitches = out.stride(0), left.stride(0), right.stride(0)
    return Job(out, left, right, *pitches, *product.sizes(form), rows.first, rows.length, rows.stride)


def launch_group(
    products: Sequence[Gemm], column_sums: Sequence[ColumnSum], form: Form, plan: GroupPlan, device: Device
) -> None:
    """A split contraction leaves float32 parts, which a second launch adds in a fixed order."""
    outs = [product.out for product in products]
    if plan.splits > 1:
        outs = [out.new_empty(plan.splits * len(out), out.shape[1], dtype=torch.float32) for out in outs]
    pairs, terms = list(zip(products, outs, strict=True)), range(len(products[0].lefts))
    slots = max(FEWEST_SLOTS, next_power_of_two(max(len(products), len(column_sums))))
    jobs = tuple(_padded([_job(own, term, out, form) for own, out in pairs], slots) for term in terms)
    factors = [own.lefts[0] for own in products], [own.rights[0] for own in products]
    alignments = map(_alignment, (outs, *factors))
    kernel = _kernel(
        Launch(plan.precision, device.platform, device.starts_kernels_early, plan.tile, *form, *alignments), device
    )

    def launch(multiplied: Sequence[Gemm], summed: Sequence[ColumnSum], splits: int) -> None:
        tiles = [plan.tile.count(*product.sizes(form)[:2]) for product in multiplied]
        tiles += [ceil_div(out.numel(), SUMMED_TILE.value) for out, _ in summed]
        sums = _padded([(out, parts, parts.stride(0), len(parts), out.numel()) for out, parts in summed], slots)
        kernel((max(tiles), len(tiles), splits), outs[0].device, jobs, sums, len(multiplied))

    launch(() if plan.uses_library else products, column_sums, plan.splits)
    if plan.splits > 1:
        launch((), [ColumnSum(own.out, out.view(plan.splits, -1)) for own, out in pairs], 1)
