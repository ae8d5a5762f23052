"""Launching the plain-Triton scan a step at a time."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ostinato.kernels.launch import Kernel
from ostinato.kernels.portable.block import Turn
from ostinato.kernels.portable.buffers import initial_output, new_parked_states, placeholder, write_first_operand
from ostinato.kernels.portable.copy import COPIED_TILE, copy_weights
from ostinato.kernels.portable.halving_host import halve_columns, halve_rows, multiply_halved
from ostinato.kernels.portable.parts import Part, parts_of
from ostinato.kernels.portable.stepwise import stepwise_scan
from ostinato.kernels.sweeps.stage import arguments_of, input_matrices_of, matrices_of, new_bias_sums, stages_of
from ostinato.layer import Layer, Scan, Sweep
from ostinato.matmul import bind_matmuls, matmul
from ostinato.plan import Device, PortablePlan, Problem
from ostinato.plan.portable import LIBRARY_METHODS
from ostinato.plan.problem import ceil_div
from ostinato.product_group import Halved

Matrices = tuple[tuple[Tensor, ...], tuple[Tensor, ...] | None]  # by direction, and their scales if they are halved


class Link(NamedTuple):
    """A stage's weights, and the buffers that join it to the stage before and after."""

    matrices: tuple[Tensor, ...]
    matrix_scales: tuple[Tensor, ...] | None  # if they are halved
    input_matrices: tuple[Tensor, ...] | None
    first_operand: Tensor | None  # the initial output, if step 0 reads it in place
    products: Tensor | None  # [directions, batch, pitch], if a library makes them
    operands: Tensor  # [2, directions, batch, pitch]
    scales: Tensor | None  # [2, directions, batch], if they are halved
    published: Tensor
    publications: int  # later ones have no reader
    parked: Tensor


@cache
def _scan_kernel(part: Part, warps: int, pipelining: int, device: Device) -> Kernel:
    return Kernel(stepwise_scan, part, device, num_warps=warps, num_stages=pipelining, launch_pdl=part.starts_early)


@cache
def _copy_kernel(part: Part, device: Device) -> Kernel:
    return Kernel(copy_weights, part, device, num_warps=4)


class StepwiseScan(Scan):
    def __init__(self, layer: Layer, problem: Problem, plan: PortablePlan, device: Device) -> None:
        self.layer = layer
        self.teams = plan.teams
        self.fuses_input = plan.fuses_input
        self.device = device
        stages = stages_of(layer, problem, device, plan.fuses_input)
        self.halves_gradients = plan.method == "halved" and problem.backward and layer.input_size > 0
        if plan.method == "halved":
            stages = (replace(stages[0], halved_gradients=layer.gate_factors, streams=True),)
        self.parts = parts_of(stages, plan, device)
        self.kernels = [_scan_kernel(part, plan.warps, plan.pipelining, device) for part in self.parts]

    def __call__(self, sweep: Sweep) -> Tensor | None:
        where = sweep.weights[0].weight_hh.device
        initial_gradient = sweep.leaving[0] if self.parts[0].stage.backward else None
        bias_sums = new_bias_sums(self.layer, sweep, self.teams)
        matrices = [self._matrices(part, sweep) for part in self.parts]
        for span in sweep.spans:
            links, stages = self._links(sweep, matrices, span.steps + (initial_gradient is not None), where), []
            for part, kernel, link in zip(self.parts, self.kernels, links, strict=True):
                grid = (self.teams * part.tile.blocks, self.layer.directions, 1)
                launch = kernel.bind(
                    grid, where, (arguments_of(part.stage, sweep, bias_sums), link), (Turn(0, 0, 0), span)
                )
                stages.append((self._multiplier(part, link), launch))
            for step in range(span.steps):
                turn = Turn(step, step + 1, span.steps)
                for multiply, launch in stages:
                    if multiply:
                        multiply(step)
                    launch(turn, span)
            if initial_gradient is not None:
                self._add_last_product(sweep, links[0], span.steps % 2, initial_gradient)
        return bias_sums

    def _multiplier(self, part: Part, link: Link) -> Callable[[int], None] | None:
        """Makes a step's products by library calls, if the kernel does not."""
        if link.products is None:
            return None
        is_backward, precision = part.stage.backward, "half" if part.method == "halved" else self.layer.precision
        by_direction = [
            bind_matmuls(
                link.products[direction], link.operands[:, direction].unbind(), matrix, precision, not is_backward
            )
            for direction, matrix in enumerate(link.matrices)
        ]
        clear = link.products.zero_

        def multiply(step: int) -> None:
            if step == 0 and is_backward and part.stage.opens:
                clear()
                return
            for products in by_direction:
                products[step % 2]()

        return multiply

    def _add_last_product(self, sweep: Sweep, link: Link, turn: int, initial_gradient: Tensor) -> None:
        """The initial output's gradient takes one more product after the last step."""
        gradients = initial_gradient.view(-1, sweep.sequences.batch, self.layer.output_size)
        for direction, weights in enumerate(sweep.weights):
            operand, gradient = link.operands[turn, direction], gradients[sweep.first_slot + direction]
            gates = operand[:, : self.layer.gate_size]
            if link.scales is not None and link.matrix_scales is not None:
                left = Halved(operand, link.scales[turn, direction])
                right = Halved(link.matrices[direction], link.matrix_scales[direction])
                multiply_halved(gradient, left, right, self.device, accumulate=True)
            elif gradient.dtype == gates.dtype:
                matmul(gradient, gates, weights.weight_hh, self.layer.precision, accumulate=True)
            else:  # overlapping layers carry their states in float32
                matmul(product := gates.new_empty(gradient.shape), gates, weights.weight_hh, self.layer.precision)
                gradient.add_(product)

    def _links(
        self, sweep: Sweep, matrices: list[Matrices], publications: int, where: torch.device
    ) -> tuple[Link, ...]:
        directions, batch = self.layer.directions, sweep.sequences.batch
        operands = [self._operand_buffers(part, sweep, publications, where) for part in self.parts]
        links = []
        for index, part in enumerate(self.parts):
            stage, parked = part.stage, new_parked_states(part.stage, sweep, sweep.sequences.steps > 1)
            reads_in_place = part.method == "direct" and stage.opens and not stage.backward
            first_operand, products = sweep.entering[0] if reads_in_place else None, None
            if part.method in LIBRARY_METHODS:
                products = placeholder(self.layer.dtype, where).new_empty(directions, batch, part.products_pitch)
            factors = (*matrices[index], input_matrices_of(stage, sweep), first_operand, products, *operands[index])
            links.append(Link(*factors, operands[index - 1][0], publications, parked))
        return tuple(links)

    def _operand_buffers(
        self, part: Part, sweep: Sweep, publications: int, where: torch.device
    ) -> tuple[Tensor, Tensor | None]:
        """With their scales, if they are halved."""
        stage, directions, batch = part.stage, self.layer.directions, sweep.sequences.batch
        unused, shape = placeholder(self.layer.dtype, where), (2, directions, batch, part.operand.row_stride)
        if part.method == "direct":
            return unused.new_empty(shape) if publications > 1 or not stage.opens else unused, None
        initial = initial_output(stage, sweep)
        if part.method != "halved":
            write_first_operand(part, initial, (buffers := unused.new_zeros(shape))[0])
            return buffers, None
        buffers, scales = unused.new_zeros(shape, dtype=torch.float16), unused.new_zeros(shape[:-1])
        if initial is not None:
            halve_rows(initial.flatten(0, 1), self.device, Halved(buffers[0].flatten(0, 1), scales[0]))
        return buffers, scales

    def _matrices(self, part: Part, sweep: Sweep) -> Matrices:
        matrices, directions = matrices_of(part.stage, sweep), self.layer.directions
        if part.method == "halved":
            halved = [
                halve_columns(m, self.device) if part.stage.backward else halve_rows(m, self.device) for m in matrices
            ]
            return tuple(own.values for own in halved), tuple(own.scales for own in halved)
        if part.method == "library":
            shape = (part.products_pitch, part.operand.depth)[:: -1 if part.stage.backward else 1]
            pad = (0, shape[1] - matrices[0].shape[1], 0, shape[0] - matrices[0].shape[0])
            return tuple(torch.constant_pad_nd(matrix, pad) if any(pad) else matrix for matrix in matrices), None
        if part.method != "streamed":
            return matrices, None
        shape = (part.stage.shape.product_gates * part.stage.width, part.weights.depth)
        copies = tuple(matrix.new_empty(shape) for matrix in matrices)
        grid = (ceil_div(shape[0], COPIED_TILE.value), ceil_div(shape[1], COPIED_TILE.value), directions)
        _copy_kernel(part, self.device)(grid, matrices[0].device, matrices, copies)
        return copies, None
