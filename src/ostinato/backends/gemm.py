"""Matrix products that are ready at the same time, and so can share a launch."""

from typing import NamedTuple

from torch import Tensor

from ostinato.spec.sequences import Rows
from ostinato.spec.sizes import planned_rows


class Form(NamedTuple):
    transposes_left: bool
    transposes_right: bool

    def row_lengths(self, height: int, width: int, depth: int) -> tuple[int, int]:
        """Of the two factors as they lie in memory."""
        return height if self.transposes_left else depth, depth if self.transposes_right else width

    def planned(self, height: int, width: int, depth: int) -> tuple[int, int, int]:
        """With the size that counts the batch's rows rounded up."""
        return (height, width, planned_rows(depth)) if self.transposes_left else (planned_rows(height), width, depth)


INPUT_PRODUCT, INPUT_GRADIENT, WEIGHT_GRADIENT = Form(False, True), Form(False, False), Form(True, False)


class Gemm(NamedTuple):
    """`out` is the sum of `left @ right` over pairs of one shape. Every matrix has contiguous rows."""

    out: Tensor  # of a weight gradient, contiguous
    lefts: tuple[Tensor, ...]
    rights: tuple[Tensor, ...]
    rows: Rows | None = None  # of `out` and the lefts, if not all

    def sizes(self, form: Form) -> tuple[int, int, int]:
        """Height, width and depth."""
        height = self.rows.runs * self.rows.length if self.rows else self.out.shape[0]
        return height, self.out.shape[1], self.rights[0].shape[form.transposes_right]

    def planned_sizes(self, form: Form) -> tuple[int, int, int]:
        return form.planned(*self.sizes(form))


class ColumnSum(NamedTuple):
    """`out` is the sum of the float32 `parts` along their first axis. Each part is contiguous."""

    out: Tensor
    parts: Tensor
