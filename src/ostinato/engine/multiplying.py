"""Running a group of products: small ones in one launch, and large ones through cuBLAS."""

from collections.abc import Sequence

import torch

from ostinato.layer import Precision
from ostinato.matmul import matmul
from ostinato.plan import Device
from ostinato.plan.grouped import copied_rows, group_plan
from ostinato.product_group import Form, Product, Summing

MAX_JOBS = 16  # of either kind in a launch, whose every block picks its own from the list
MAX_SUMMED_PARTS = 1024  # one block adds a column's parts, and more would outlast PyTorch's own sum


def multiply_all(
    products: Sequence[Product],
    form: Form,
    precision: Precision,
    device: Device | None,
    summings: Sequence[Summing] = (),
) -> None:
    """The products have equally many terms. `device` is None where no kernel may run."""
    if max(len(products), len(summings)) > MAX_JOBS:
        multiply_all(products[:MAX_JOBS], form, precision, device, summings[:MAX_JOBS])
        return multiply_all(products[MAX_JOBS:], form, precision, device, summings[MAX_JOBS:])
    if device is None or not products:
        return _by_library(products, form, precision, summings)
    from ostinato.kernels.portable.grouped_host import launch_group

    summings = [Summing(out, parts.sum(0)[None] if len(parts) > MAX_SUMMED_PARTS else parts) for out, parts in summings]
    sizes, terms = tuple(own.sizes(form) for own in products), len(products[0].lefts)
    plan = group_plan(sizes, terms, len(summings), form, precision, device)
    if plan.uses_library:
        _by_library(
            [own for own in products if not _multiplied_with_copy(own, form, precision, device)], form, precision, ()
        )
    if summings or not plan.uses_library:
        launch_group(products, summings, form, plan, device)


def _multiplied_with_copy(product: Product, form: Form, precision: Precision, device: Device) -> bool:
    """Make a weight's gradient from a transposed copy of its right factor, a part at a time, if that pays."""
    from ostinato.kernels.portable.transpose import VECTOR, transposed

    if not (rows := copied_rows(*product.sizes(form), form, precision, device)):
        return False
    (left,), (right,) = product.lefts, product.rights
    end = len(left) // VECTOR.value * VECTOR.value
    for first in range(0, end, rows):
        part = slice(first, min(first + rows, end))
        matmul(product.out, left[part], transposed(right[part], device), precision, True, True, first > 0)
    if end < len(left):
        matmul(product.out, left[end:], right[end:], precision, True, False, True)
    return True


def _by_library(products: Sequence[Product], form: Form, precision: Precision, summings: Sequence[Summing]) -> None:
    for out, lefts, rights, rows in products:
        for term, (left, right) in enumerate(zip(lefts, rights, strict=True)):
            result, factor = (rows.of(out), rows.of(left)) if rows else (out, left)
            matmul(result, factor, right, precision, *form, term > 0)
    for out, parts in summings:
        if out.dtype == parts.dtype:
            torch.sum(parts, 0, out=out)
        else:
            out.copy_(parts.sum(0))
