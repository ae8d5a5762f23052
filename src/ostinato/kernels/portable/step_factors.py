"""The factors of a stepwise scan's product, as its `Method` wants them, and the products that a library makes."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ostinato.kernels.launch import Kernel
from ostinato.kernels.portable.buffers import initial_output, placeholder, write_first_operand
from ostinato.kernels.portable.copy import COPIED_TILE, copy_weights
from ostinato.kernels.portable.gate_factors import factor_values
from ostinato.kernels.portable.halving_host import Matrices, halve_columns, halve_rows, multiply_halved
from ostinato.kernels.portable.parts import Part
from ostinato.kernels.sweeps.stage import matrices_of
from ostinato.layer import Sweep
from ostinato.matmul import MAX_PITCH, bind_matmul, matmul
from ostinato.plan import Device
from ostinato.plan.problem import ceil_div
from ostinato.product_group import Halved

HEIGHT_STEP = 128  # of a packed step's product: a size that cuBLAS has not met costs the host 0.1 ms


class Operands(NamedTuple):
    buffers: Tensor  # [2, directions, batch, pitch]
    scales: Tensor | None = None  # [2, directions, batch], if they are halved
    first_copied: int = 0  # the values of earlier steps' operands are read from the gate factors


@cache
def _copy_kernel(part: Part, device: Device) -> Kernel:
    return Kernel(copy_weights, part, device, num_warps=4)


def matrices_for(part: Part, sweep: Sweep, device: Device) -> Matrices:
    stage, matrices = part.stage, matrices_of(part.stage, sweep)
    if part.method == "halved":
        return Matrices.halved(matrices, halve_columns if stage.backward else halve_rows, device)
    if part.method == "library":
        shape = (part.products_pitch, part.operand.depth)[:: -1 if stage.backward else 1]
        pad = (0, shape[1] - matrices[0].shape[1], 0, shape[0] - matrices[0].shape[0])
        return Matrices(tuple(torch.constant_pad_nd(matrix, pad) if any(pad) else matrix for matrix in matrices))
    if part.method != "streamed":
        return Matrices(matrices)
    shape = (stage.shape.product_gates * stage.width, part.weights.depth)
    copies = tuple(matrix.new_empty(shape) for matrix in matrices)
    grid = (ceil_div(shape[0], COPIED_TILE.value), ceil_div(shape[1], COPIED_TILE.value), stage.directions)
    _copy_kernel(part, device)(grid, matrices[0].device, matrices, copies)
    return Matrices(copies)


def new_operands(part: Part, sweep: Sweep, publications: int, device: Device) -> Operands:
    """They start with the initial output, unless a direct method reads that in place."""
    stage, like = part.stage, sweep.weights[0].weight_hh
    shape = (2, stage.directions, sweep.sequences.batch, part.operand.row_stride)
    if part.method == "direct":
        is_used = publications > 1 or not stage.opens
        return Operands(like.new_empty(shape) if is_used else placeholder(like.dtype, like.device))
    initial = initial_output(stage, sweep)
    if part.method != "halved":
        write_first_operand(part, initial, (values := like.new_zeros(shape))[0])
        return Operands(values)
    values, scales = like.new_zeros(shape, dtype=torch.float16), like.new_zeros(shape[:-1])
    if initial is not None:
        halve_rows(initial.flatten(0, 1), device, Halved(values[0].flatten(0, 1), scales[0]))
    # In batch-major data, a step's rows lie a whole sequence apart. cuBLAS counts that in halves.
    if sweep.gradient_scales is None or 2 * sweep.gradients.stride(0) * sweep.sequences.batch_stride > MAX_PITCH:
        return Operands(values, scales)
    return Operands(values, scales, sweep.sequences.steps)  # only `add_last_product` needs a copy


def _left_factors(part: Part, sweep: Sweep, operands: Operands, direction: int) -> Callable[[int], Tensor]:
    """The operand of each step. A second copy of the gate gradients would crowd the states out of L2."""
    factors, sequences = part.stage.halved_gradients, sweep.sequences
    if not (factors and operands.first_copied):
        by_turn = operands.buffers[:, direction].unbind()
        return lambda step: by_turn[step % 2]
    gradients_at = sequences.by_step(factor_values(sweep.gradients, factors, "weight_hh", direction), HEIGHT_STEP)
    if direction or part.stage.reverse:  # so backward's steps follow the time
        return lambda step: gradients_at(step - 1)
    return lambda step: gradients_at(sequences.steps - step)


def library_multiplier(
    part: Part, sweep: Sweep, products: Tensor, operands: Operands, matrices: Matrices
) -> Callable[[int], None]:
    """A function that makes a step's products."""
    stage, precision = part.stage, "half" if part.method == "halved" else part.precision
    lefts = [_left_factors(part, sweep, operands, direction) for direction in range(stage.directions)]
    by_direction = [
        (bind_matmul(products[direction], left_at(1), matrix, precision, not stage.backward), left_at)
        for direction, (left_at, matrix) in enumerate(zip(lefts, matrices.each, strict=True))
    ]

    def multiply(step: int) -> None:
        if step == 0 and stage.backward and stage.opens:
            products.zero_()
            return
        for product, left_at in by_direction:
            product(left_at(step))

    return multiply


def add_last_product(
    part: Part, sweep: Sweep, operands: Operands, matrices: Matrices, turn: int, gradients: Tensor, device: Device
) -> None:
    """The initial output's gradient takes one more product after the last step."""
    by_slot = gradients.view(-1, sweep.sequences.batch, part.stage.width)
    for direction, weights in enumerate(sweep.weights):
        operand, gradient = operands.buffers[turn, direction], by_slot[sweep.first_slot + direction]
        gates = operand[:, : len(weights.weight_hh)]
        if operands.scales is not None and matrices.scales is not None:
            left = Halved(operand, operands.scales[turn, direction])
            right = Halved(matrices.each[direction], matrices.scales[direction])
            multiply_halved(gradient, left, right, device, accumulate=True)
        elif gradient.dtype == gates.dtype:
            matmul(gradient, gates, weights.weight_hh, part.precision, accumulate=True)
        else:  # overlapping layers carry their states in float32
            matmul(product := gates.new_empty(gradient.shape), gates, weights.weight_hh, part.precision)
            gradient.add_(product)
