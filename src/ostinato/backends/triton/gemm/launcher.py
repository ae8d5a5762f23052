"""Running a group of products: small ones in one launch, and large ones through cuBLAS."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ostinato.backends.blas import matmul, multiply_each
from ostinato.backends.gemm import ColumnSum, Form, Gemm
from ostinato.backends.replay import tie_to_length
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.gemm.kernel import SUMMED_TILE, Job, grouped_products
from ostinato.backends.triton.gemm.plan import GroupPlan, GroupTile, copied_rows, group_plan
from ostinato.backends.triton.gemm.transpose import VECTOR, transposed
from ostinato.backends.triton.runtime.launch import Kernel
from ostinato.backends.triton.tiles.product import Arithmetic
from ostinato.spec.layer import Precision
from ostinato.spec.sequences import Rows
from ostinato.spec.sizes import ceil_div, next_power_of_two

MAX_JOBS = 16  # of either kind in a launch, whose every block picks its own from the list
MAX_SUMMED_PARTS = 1024  # one block adds a column's parts, and more would outlast PyTorch's own sum
# The length of a list of jobs is part of a compilation, so it is padded: to this, or to a power of two.
FEWEST_SLOTS = 4  # the two weight gradients of two directions

Entry = TypeVar("Entry")


class Factor(NamedTuple):
    is_depth_major: bool
    alignment: int  # the elements of a vector, which divide every pitch and every row's length


@dataclass(frozen=True, repr=False)
class Launch(Arithmetic):
    starts_early: bool
    tile: GroupTile
    left: Factor
    right: Factor
    out_alignment: int


def multiply_all(
    products: Sequence[Gemm], form: Form, precision: Precision, device: Device, column_sums: Sequence[ColumnSum] = ()
) -> None:
    """The products have equally many terms."""
    if max(len(products), len(column_sums)) > MAX_JOBS:
        multiply_all(products[:MAX_JOBS], form, precision, device, column_sums[:MAX_JOBS])
        return multiply_all(products[MAX_JOBS:], form, precision, device, column_sums[MAX_JOBS:])
    if not products:
        return multiply_each(products, form, precision, column_sums)
    column_sums = [
        ColumnSum(out, parts.sum(0)[None] if len(parts) > MAX_SUMMED_PARTS else parts) for out, parts in column_sums
    ]
    sizes, terms = tuple(own.planned_sizes(form) for own in products), len(products[0].lefts)
    plan = group_plan(sizes, terms, len(column_sums), form, precision, device)
    if plan.uses_library:
        others = [own for own in products if not _multiplied_with_copy(own, form, precision, device)]
        multiply_each(others, form, precision)
    if column_sums or not plan.uses_library:
        launch_group(products, column_sums, form, plan, device)


def _multiplied_with_copy(product: Gemm, form: Form, precision: Precision, device: Device) -> bool:
    """Make a weight's gradient from a transposed copy of its right factor, a part at a time, if that pays."""
    if not (rows := copied_rows(*product.planned_sizes(form), form, precision, device)):
        return False
    tie_to_length()
    (left,), (right,) = product.lefts, product.rights
    end = len(left) // VECTOR.value * VECTOR.value
    for first in range(0, end, rows):
        part = slice(first, min(first + rows, end))
        matmul(product.out, left[part], transposed(right[part], device), precision, True, True, first > 0)
    if end < len(left):
        matmul(product.out, left[end:], right[end:], precision, True, False, True)
    return True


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
    left = Factor(form.transposes_left, _alignment(own.lefts[0] for own in products))
    right = Factor(not form.transposes_right, _alignment(own.rights[0] for own in products))
    early = device.starts_kernels_early
    constants = Launch(plan.precision, device.platform, early, plan.tile, left, right, _alignment(outs))
    kernel = Kernel.shared(grouped_products, constants, device, num_warps=4, num_stages=4, launch_pdl=early)

    def launch(multiplied: Sequence[Gemm], summed: Sequence[ColumnSum], splits: int) -> None:
        tiles = [plan.tile.count(*product.planned_sizes(form)[:2]) for product in multiplied]
        tiles += [ceil_div(out.numel(), SUMMED_TILE.value) for out, _ in summed]
        sums = _padded([(out, parts, parts.stride(0), len(parts), out.numel()) for out, parts in summed], slots)
        kernel((max(tiles), len(tiles), splits), outs[0].device, jobs, sums, len(multiplied))

    launch(() if plan.uses_library else products, column_sums, plan.splits)
    if plan.splits > 1:
        launch((), [ColumnSum(own.out, out.view(plan.splits, -1)) for own, out in pairs], 1)
