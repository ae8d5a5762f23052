"""The factors of a stepwise scan's product, as its `Method` wants them, and the products that a library makes."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ostinato.kernels.launch import Kernel
from ostinato.kernels.portable.buffers import initial_output, placeholder, write_first_operand
from ostinato.kernels.portable.copy import COPIED_TILE, copy_weights
from ostinato.kernels.portable.parts import Part
from ostinato.kernels.sweeps.stage import matrices_of
from ostinato.layer import Sweep
from ostinato.matmul import bind_matmuls, matmul
from ostinato.plan import Device
from ostinato.plan.problem import ceil_div


@cache
def _copy_kernel(part: Part, device: Device) -> Kernel:
    return Kernel(copy_weights, part, device, num_warps=4)


def matrices_for(part: Part, sweep: Sweep, device: Device) -> tuple[Tensor, ...]:
    stage, matrices = part.stage, matrices_of(part.stage, sweep)
    if part.method == "library":
        shape = (part.products_pitch, part.operand.depth)[:: -1 if stage.backward else 1]
        pad = (0, shape[1] - matrices[0].shape[1], 0, shape[0] - matrices[0].shape[0])
        return tuple(torch.constant_pad_nd(matrix, pad) if any(pad) else matrix for matrix in matrices)
    if part.method != "streamed":
        return matrices
    shape = (stage.shape.product_gates * stage.width, part.weights.depth)
    copies = tuple(matrix.new_empty(shape) for matrix in matrices)
    grid = (ceil_div(shape[0], COPIED_TILE.value), ceil_div(shape[1], COPIED_TILE.value), stage.directions)
    _copy_kernel(part, device)(grid, matrices[0].device, matrices, copies)
    return copies


def new_operands(part: Part, sweep: Sweep, publications: int) -> Tensor:
    """[2, directions, batch, pitch]. They start with the initial output, unless a direct method reads that in place."""
    stage, like = part.stage, sweep.weights[0].weight_hh
    shape = (2, stage.directions, sweep.sequences.batch, part.operand.row_stride)
    if part.method == "direct":
        is_used = publications > 1 or not stage.opens
        return like.new_empty(shape) if is_used else placeholder(like.dtype, like.device)
    write_first_operand(part, initial_output(stage, sweep), (operands := like.new_zeros(shape))[0])
    return operands


def library_multiplier(
    part: Part, products: Tensor, operands: Tensor, matrices: tuple[Tensor, ...]
) -> Callable[[int], None]:
    """A function that makes a step's products."""
    stage = part.stage
    by_direction = [
        bind_matmuls(products[direction], operands[:, direction].unbind(), matrix, part.precision, not stage.backward)
        for direction, matrix in enumerate(matrices)
    ]

    def multiply(step: int) -> None:
        if step == 0 and stage.backward and stage.opens:
            products.zero_()
            return
        for by_parity in by_direction:
            by_parity[step % 2]()

    return multiply


def add_last_product(part: Part, sweep: Sweep, operands: Tensor, gradients: Tensor) -> None:
    """The initial output's gradient takes one more product after the last step."""
    by_slot = gradients.view(-1, sweep.sequences.batch, part.stage.width)
    for direction, weights in enumerate(sweep.weights):
        gates, gradient = operands[direction, :, : len(weights.weight_hh)], by_slot[sweep.first_slot + direction]
        if gradient.dtype == gates.dtype:
            matmul(gradient, gates, weights.weight_hh, part.precision, accumulate=True)
        else:  # overlapping layers carry their states in float32
            matmul(product := gates.new_empty(gradient.shape), gates, weights.weight_hh, part.precision)
            gradient.add_(product)
