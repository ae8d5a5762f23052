"""Whether some products outside the time loop share one plain-Triton launch, or each is a call of cuBLAS."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ostinato.backends.gemm import Form
from ostinato.backends.triton.device import Device
from ostinato.spec.layer import Precision
from ostinato.spec.sizes import ceil_div

# What the launch may take of the GPU, in microseconds, for each library call that it saves. A small one takes about 5,
# and 25 or more of the host. cuBLAS too is slower on rows that are not multiples of 16 bytes.
ALLOWANCE, UNALIGNED_ALLOWANCE = 10.0, 15.0
ALLOWANCE_PER_DEPTH = 1e-4  # cuBLAS takes that long even where the result is tiny

SPLIT_BLOCKS = 3  # for each processor; more would gain little
# Up to this depth cuBLAS often leaves TF32 unused, and a ReLU after the product would magnify the difference.
MAX_EXACT_DEPTH = 32

# On Hopper, cuBLAS's fast TF32 kernels need the right factor contiguous along the contraction. On an H200 a
# weight's gradient then took 0.53 to 0.68 of the time from 512 columns on, and about as long below.
LEAST_COPIED_WIDTH = 512
COPIED_VALUES, MOST_COPIES = 2**22, 8  # so that a copy stays in L2, unless that takes too many launches


@dataclass(frozen=True)
class GroupTile:
    """The defaults were the fastest of the sizes timed on an H200."""

    height: int
    width: int = 64
    depth: int = 32

    def count(self, height: int, width: int) -> int:
        return ceil_div(height, self.height) * ceil_div(width, self.width)


class GroupPlan(NamedTuple):
    tile: GroupTile
    precision: Precision
    splits: int  # of the contraction
    uses_library: bool = False  # for the products, so that the launch only sums


Sizes = tuple[tuple[int, int, int], ...]  # each product's height, width and depth


def _is_unaligned(row_lengths: Iterable[int], precision: Precision) -> bool:
    return any(length % (8 if precision == "half" else 4) for length in row_lengths)


def group_microseconds(sizes: Sizes, terms: int, form: Form, plan: GroupPlan, device: Device) -> float:
    costs, piece = device.costs.gemm, device.costs.gemm[plan.precision]
    if _is_unaligned((row for own in sizes for row in form.row_lengths(*own)), plan.precision):
        piece *= costs.unaligned_half if plan.precision == "half" else costs.unaligned_float
    pieces = terms * ceil_div(sizes[0][2], plan.tile.depth * plan.splits) + costs.pieces_for_both_ends
    blocks = plan.splits * sum(plan.tile.count(height, width) for height, width, _ in sizes)
    slowdown = 1 + costs.slowdown_per_block * blocks / device.processors
    return costs.launch + costs.adding * (plan.splits > 1) + piece * pieces * slowdown


@lru_cache(maxsize=4096)
def group_plan(sizes: Sizes, terms: int, sums: int, form: Form, precision: Precision, device: Device) -> GroupPlan:
    # From 64 rows on Triton uses wgmma, whose TF32 form needs each piece to pass through shared memory twice.
    tile = GroupTile(64 if precision == "half" else 32)
    tiles, depth = sum(tile.count(height, width) for height, width, _ in sizes), sizes[0][2]
    if precision == "tf32" and form.transposes_right and depth <= MAX_EXACT_DEPTH:
        precision = "exact"
    # Elsewhere than in a weight gradient, a second launch would cost the host as much as cuBLAS does.
    most = min(SPLIT_BLOCKS * device.processors // tiles, depth // (2 * tile.depth)) if form.transposes_left else 1
    plans = (GroupPlan(tile, precision, splits) for splits in (1, max(1, most)))
    microseconds, plan = min((group_microseconds(sizes, terms, form, plan, device), plan) for plan in plans)
    is_odd = _is_unaligned((row for own in sizes for row in (own[1], *form.row_lengths(*own))), precision)
    allowed = (len(sizes) * terms + sums) * (UNALIGNED_ALLOWANCE if is_odd else ALLOWANCE)
    allowed += len(sizes) * depth * ALLOWANCE_PER_DEPTH
    return plan if microseconds < allowed else GroupPlan(tile, precision, 1, uses_library=True)


def copied_rows(height: int, width: int, depth: int, form: Form, precision: Precision, device: Device) -> int:
    """How many rows of a weight gradient's right factor to transpose at a time, or 0."""
    gain = depth * width * (height * device.costs.gemm.saving_per_multiply - device.costs.gemm.copied_value)
    copies = min(ceil_div(depth * width, COPIED_VALUES), MOST_COPIES)
    is_eligible = form.transposes_left and precision == "tf32" and device.has_wgmma
    is_faster = is_eligible and width >= LEAST_COPIED_WIDTH and gain > copies * device.costs.gemm.copy
    return 32 * ceil_div(depth, 32 * copies) if is_faster else 0
