"""The factors of a stepwise scan's product, as its `Method` wants them, and the products that a library makes."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ostinato.backends.blas import bind_matmuls, matmul
from ostinato.backends.interface import ScanArgs
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.language import Values
from ostinato.backends.triton.runtime.launch import Kernel
from ostinato.backends.triton.step.places import of_direction
from ostinato.backends.triton.tiles.buffers import initial_output, placeholder, write_first_operand
from ostinato.backends.triton.tiles.config import StageConfig
from ostinato.backends.triton.tiles.product import round_to_tf32
from ostinato.spec.sizes import ceil_div

COPIED_TILE = tl.constexpr(64)


@triton.jit
def copy_weights(matrices: Values, copies: Values, CONFIG: tl.constexpr) -> None:
    """The copy streams at full speed: it is contiguous along the contraction, padded, and rounded."""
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


def matrices_for(config: StageConfig, args: ScanArgs, device: Device) -> tuple[Tensor, ...]:
    stage, matrices = config.stage, config.stage.matrices(args)
    if config.method == "library":
        shape = (config.products_pitch, config.operand.depth)[:: -1 if stage.backward else 1]
        pad = (0, shape[1] - matrices[0].shape[1], 0, shape[0] - matrices[0].shape[0])
        return tuple(torch.constant_pad_nd(matrix, pad) if any(pad) else matrix for matrix in matrices)
    if config.method != "streamed":
        return matrices
    shape = (stage.shape.product_gates * stage.width, config.weights.depth)
    copies = tuple(matrix.new_empty(shape) for matrix in matrices)
    grid = (ceil_div(shape[0], COPIED_TILE.value), ceil_div(shape[1], COPIED_TILE.value), stage.directions)
    Kernel.shared(copy_weights, config, device, num_warps=4)(grid, matrices[0].device, matrices, copies)
    return copies


def new_operands(config: StageConfig, args: ScanArgs, publications: int) -> Tensor:
    """[2, directions, batch, pitch]. They start with the initial output, unless a direct method reads that in place."""
    stage, like = config.stage, args.like
    shape = (2, stage.directions, args.sequences.batch, config.operand.row_stride)
    if config.method == "direct":
        is_used = publications > 1 or not stage.opens
        return like.new_empty(shape) if is_used else placeholder(like.dtype, like.device)
    write_first_operand(config, initial_output(stage, args), (operands := like.new_zeros(shape))[0])
    return operands


def library_multiplier(
    config: StageConfig, products: Tensor, operands: Tensor, matrices: tuple[Tensor, ...]
) -> Callable[[int], None]:
    """A function that makes a step's products."""
    stage = config.stage
    factors = [(products[index], operands[:, index].unbind(), matrix) for index, matrix in enumerate(matrices)]
    by_direction = bind_matmuls(factors, config.precision, not stage.backward)

    def multiply(step: int) -> None:
        if step == 0 and stage.backward and stage.opens:
            products.zero_()
            return
        for by_parity in by_direction:
            by_parity[step % 2]()

    return multiply


def add_last_product(config: StageConfig, args: ScanArgs, operands: Tensor, gradients: Tensor) -> None:
    """The initial output's gradient takes one more product after the last step."""
    by_slot = gradients.view(-1, args.sequences.batch, config.stage.width)
    for direction, weights in enumerate(args.weights):
        gates, gradient = operands[direction, :, : len(weights.matrices[0])], by_slot[args.first_slot + direction]
        if gradient.dtype == gates.dtype:
            matmul(gradient, gates, weights.matrices[0], config.precision, accumulate=True)
        else:  # overlapping layers carry their states in float32
            matmul(product := gates.new_empty(gradient.shape), gates, weights.matrices[0], config.precision)
            gradient.add_(product)
