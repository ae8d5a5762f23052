"""A copy of the weights that streams at full speed: contiguous along the contraction, padded, and rounded."""

import triton
import triton.language as tl

from ostinato.backends.triton.language.values import Values
from ostinato.backends.triton.step.places import of_direction
from ostinato.backends.triton.tiles.product import round_to_tf32

COPIED_TILE = tl.constexpr(64)


@triton.jit
def copy_weights(matrices: Values, copies: Values, CONFIG: tl.constexpr) -> None:
    SOURCE: tl.constexpr = CONFIG.stored_weights
    row = tl.program_id(0).to(tl.int64) * COPIED_TILE + tl.arange(0, COPIED_TILE)[:, None]
    depth = tl.program_id(1).to(tl.int64) * COPIED_TILE + tl.arange(0, COPIED_TILE)[None, :]
    has_row = row < CONFIG.stage.shape.product_gates * CONFIG.stage.width
    source = of_direction(matrices, tl.program_id(2)) + row * SOURCE.row_stride + depth * SOURCE.depth_stride
    values = tl.load(source, has_row & (depth < SOURCE.depth), 0)
    if CONFIG.dot_precision == "tf32":
        values = round_to_tf32(values)
    copy = of_direction(copies, tl.program_id(2)) + row * CONFIG.weights.row_stride + depth
    tl.store(copy, values, has_row & (depth < CONFIG.weights.depth))
