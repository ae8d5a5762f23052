"""Whether some products outside the time loop share one plain-Triton launch, or each is a call of cuBLAS.

The predictions are fitted to 358 timings on an H200 (24% error).
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ostinato.layer import Precision
from ostinato.plan.problem import Device, ceil_div
from ostinato.product_group import Form

# What the launch may take of the GPU, in microseconds, for each library call that it saves. A small one takes about 5,
# and 25 or more of the host. cuBLAS too is slower on rows that are not multiples of 16 bytes.
ALLOWANCE, UNALIGNED_ALLOWANCE = 10.0, 15.0
ALLOWANCE_PER_DEPTH = 1e-4  # cuBLAS takes that long even where the result is tiny

PIECE_MICROSECONDS = {"half": 0.14, "tf32": 0.25, "exact": 0.38}  # of one tile's depth
UNALIGNED_SLOWDOWN = {"half": 2.7, "tf32": 1.45, "exact": 1.45}
LAUNCH_MICROSECONDS, ADDING_MICROSECONDS = 2.4, 3.7  # the second launch adds a split's parts
PIECES_FOR_BOTH_ENDS = 2.3  # filling a tile's pipeline, and storing it
SLOWDOWN_PER_BLOCK = 0.76  # of those that share a processor
SPLIT_BLOCKS = 3  # for each processor; by the slowdown above, more would gain little
# Up to this depth cuBLAS often leaves TF32 unused, and a ReLU after the product would magnify the difference.
MAX_EXACT_DEPTH = 32

# From Hopper on, cuBLAS's fast TF32 kernels need the right factor contiguous along the contraction. On an H200 a
# weight's gradient then took 0.53 to 0.68 of the time from 512 columns on, and about as long below.
LEAST_COPIED_WIDTH, SAVING_PER_MULTIPLY = 512, 3.2e-9  # microseconds
COPY_MICROSECONDS, COPY_MICROSECONDS_PER_VALUE = 7.0, 2.7e-6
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


@lru_cache(maxsize=4096)
def group_plan(
    sizes: tuple[tuple[int, int, int], ...], terms: int, sums: int, form: Form, precision: Precision, device: Device
) -> GroupPlan:
    """`sizes` has each product's height, width and depth."""
    # From 64 rows on Triton uses wgmma, whose TF32 form needs each piece to pass through shared memory twice.
    tile, vector = (GroupTile(64), 8) if precision == "half" else (GroupTile(32), 4)
    tiles, depth = sum(tile.count(height, width) for height, width, _ in sizes), sizes[0][2]
    if precision == "tf32" and form.transposes_right and depth <= MAX_EXACT_DEPTH:
        precision = "exact"
    has_odd_factors = any(row % vector for own in sizes for row in form.row_lengths(*own))
    piece = PIECE_MICROSECONDS[precision] * (UNALIGNED_SLOWDOWN[precision] if has_odd_factors else 1)

    def microseconds(splits: int) -> float:
        pieces = terms * ceil_div(depth, tile.depth * splits) + PIECES_FOR_BOTH_ENDS
        slowdown = 1 + SLOWDOWN_PER_BLOCK * tiles * splits / device.processors
        return LAUNCH_MICROSECONDS + ADDING_MICROSECONDS * (splits > 1) + piece * pieces * slowdown

    # Elsewhere than in a weight gradient, a second launch would cost the host as much as cuBLAS does.
    most = min(SPLIT_BLOCKS * device.processors // tiles, depth // (2 * tile.depth)) if form.transposes_left else 1
    splits = min((1, max(1, most)), key=microseconds)
    is_odd = has_odd_factors or any(width % vector for _, width, _ in sizes)
    allowed = (len(sizes) * terms + sums) * (UNALIGNED_ALLOWANCE if is_odd else ALLOWANCE)
    allowed += len(sizes) * depth * ALLOWANCE_PER_DEPTH
    uses_library = microseconds(splits) >= allowed
    return GroupPlan(tile, precision, 1 if uses_library else splits, uses_library)


def copied_rows(height: int, width: int, depth: int, form: Form, precision: Precision, device: Device) -> int:
    """How many rows of a weight gradient's right factor to transpose at a time, or 0."""
    gain = depth * width * (height * SAVING_PER_MULTIPLY - COPY_MICROSECONDS_PER_VALUE)
    copies = min(ceil_div(depth * width, COPIED_VALUES), MOST_COPIES)
    is_faster = (
        form.transposes_left and precision == "tf32" and device.starts_kernels_early and width >= LEAST_COPIED_WIDTH
    )
    return 32 * ceil_div(depth, 32 * copies) if is_faster and gain > copies * COPY_MICROSECONDS else 0
