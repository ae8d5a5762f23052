"""Running a group of products: small ones in one launch, and large ones through cuBLAS."""

from collections.abc import Sequence

from ostinato.backends.blas import matmul, multiply_each
from ostinato.backends.gemm import ColumnSum, Form, Gemm
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.gemm.launcher import launch_group
from ostinato.backends.triton.gemm.plan import copied_rows, group_plan
from ostinato.backends.triton.gemm.transpose import VECTOR, transposed
from ostinato.spec.layer import Precision

MAX_JOBS = 16  # of either kind in a launch, whose every block picks its own from the list
MAX_SUMMED_PARTS = 1024  # one block adds a column's parts, and more would outlast PyTorch's own sum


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
    sizes, terms = tuple(own.sizes(form) for own in products), len(products[0].lefts)
    plan = group_plan(sizes, terms, len(column_sums), form, precision, device)
    if plan.uses_library:
        multiply_each(
            [own for own in products if not _multiplied_with_copy(own, form, precision, device)], form, precision
        )
    if column_sums or not plan.uses_library:
        launch_group(products, column_sums, form, plan, device)


def _multiplied_with_copy(product: Gemm, form: Form, precision: Precision, device: Device) -> bool:
    """Make a weight's gradient from a transposed copy of its right factor, a part at a time, if that pays."""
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
