"""Launching the plain-Triton scan."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ostinato.kernels.launch import Kernel
from ostinato.kernels.portable.copy import COPIED_TILE, copy_weights
from ostinato.kernels.portable.parts import Part, Parts, parts_of
from ostinato.kernels.portable.scan import COUNTER_STRIDE, portable_scan
from ostinato.kernels.sweeps.stage import (
    Arguments,
    arguments_of,
    input_matrices_of,
    matrices_of,
    new_bias_sums,
    stages_of,
)
from ostinato.layer import Layer, Sweep
from ostinato.matmul import matmul
from ostinato.plan import Device, PortablePlan, Problem
from ostinato.plan.problem import ceil_div
from ostinato.sequences import Span


class Link(NamedTuple):
    """A stage's weights, and the buffers that join it to the stage before and after."""

    matrices: tuple[Tensor, ...]
    input_matrices: tuple[Tensor, ...] | None
    first_operand: Tensor | None  # the initial output, if step 0 reads it in place
    products: Tensor | None  # [directions, batch, pitch], if a library makes them
    operands: Tensor  # [2, directions, batch, pitch]
    published: Tensor
    publications: int  # later ones have no reader
    operand_counters: Tensor | None
    published_counters: Tensor | None
    parked: Tensor  # [directions, batch, states, width]


class Turn(NamedTuple):
    """The steps of a span that one launch runs."""

    first: int
    last: int
    teams: int


@cache
def _scan_kernel(parts: tuple[Part, ...], warps: int, pipelining: int, device: Device) -> Kernel:
    constants = Parts(parts, len(parts), sum(part.tile.blocks for part in parts))
    return Kernel(
        portable_scan, constants, device, num_warps=warps, num_stages=pipelining, launch_cooperative_grid=parts[0].waits
    )


@cache
def _copy_kernel(part: Part, device: Device) -> Kernel:
    return Kernel(copy_weights, part, device, num_warps=4)


@cache
def _placeholder(dtype: torch.dtype, where: torch.device) -> Tensor:
    """Stands for a buffer that a one-step call never touches, so that it runs the same compiled kernel."""
    return torch.empty(0, dtype=dtype, device=where)


class PortableScan:
    def __init__(self, layer: Layer, problem: Problem, plan: PortablePlan, device: Device, saves: bool) -> None:
        self.layer = layer
        self.plan = plan
        self.fuses_input = plan.fuses_input
        self.device = device
        self.stages = stages_of(layer, problem, device, plan.fuses_input, saves)
        self.parts = parts_of(self.stages, plan, device)
        # The interpreter runs blocks one after another, so it takes even the persistent kernel a step at a time.
        self.in_one_launch = plan.method == "resident" and device.backend != "interpreter"
        launches = [self.parts] if self.in_one_launch else [(part,) for part in self.parts]
        self.kernels = [_scan_kernel(launch, plan.warps, plan.pipelining, device) for launch in launches]
        self.grids = [
            (plan.teams * sum(part.tile.blocks for part in launch), layer.directions, 1) for launch in launches
        ]
        self.batch_tiles = ceil_div(problem.batch, plan.tiles[0].rows)

    def __call__(self, sweep: Sweep) -> Tensor | None:
        where = sweep.weights[0].weight_hh.device
        initial_gradient = sweep.leaving[0] if self.stages[0].backward else None
        bias_sums = new_bias_sums(self.layer, sweep, self.batch_tiles)
        arguments = tuple([arguments_of(stage, sweep, bias_sums) for stage in self.stages])
        matrices = [self._matrices(part, sweep) for part in self.parts]
        for span in sweep.spans:
            links = self._links(sweep, matrices, span.steps + (initial_gradient is not None), where)
            if self.in_one_launch:
                self.kernels[0](self.grids[0], where, arguments, links, Turn(0, span.steps, self.plan.teams), span)
            else:
                self._launch_each_step(arguments, links, span, where)
            if initial_gradient is not None:
                self._add_last_product(sweep, links[0].operands[span.steps % 2], initial_gradient)
        return bias_sums

    def _launch_each_step(
        self, arguments: tuple[Arguments, ...], links: tuple[Link, ...], span: Span, where: torch.device
    ) -> None:
        launchers = [
            kernel.bind(grid, where, ((stage_arguments,), (link,)), (Turn(0, 1, self.plan.teams), span))
            for kernel, grid, stage_arguments, link in zip(self.kernels, self.grids, arguments, links, strict=True)
        ]
        multipliers = [self._multiplier(part, link) for part, link in zip(self.parts, links, strict=True)]
        for step in range(span.steps):
            turn = Turn(step, step + 1, self.plan.teams)
            for multiply, launch in zip(multipliers, launchers, strict=True):
                if multiply:
                    multiply(step)
                launch(turn, span)

    def _multiplier(self, part: Part, link: Link) -> Callable[[int], None] | None:
        """Makes a step's products by library calls, if the kernel does not."""
        if link.products is None:
            return None
        products, operands = link.products.unbind(), [buffers.unbind() for buffers in link.operands]
        is_backward, precision = part.stage.backward, self.layer.precision

        def multiply(step: int) -> None:
            for result, operand, matrix in zip(products, operands[step % 2], link.matrices, strict=True):
                if step or not (is_backward and part.stage.opens):
                    matmul(result, operand, matrix, precision, transpose_right=not is_backward)
                else:
                    result.zero_()

        return multiply

    def _add_last_product(self, sweep: Sweep, operands: Tensor, initial_gradient: Tensor) -> None:
        """The initial output's gradient takes one more product after the last step."""
        gradients = initial_gradient.view(-1, sweep.sequences.batch, self.layer.output_size)
        for direction, weights in enumerate(sweep.weights):
            gates = operands[direction, :, : self.layer.gate_size]
            matmul(
                gradients[sweep.first_slot + direction], gates, weights.weight_hh, self.layer.precision, accumulate=True
            )

    def _links(
        self, sweep: Sweep, matrices: list[tuple[Tensor, ...]], rounds: int, where: torch.device
    ) -> tuple[Link, ...]:
        directions, batch = self.layer.directions, sweep.sequences.batch
        operands = [self._operand_buffers(part, sweep, rounds, where) for part in self.parts]
        counter_size = self.batch_tiles * directions * COUNTER_STRIDE.value
        counters = [
            torch.zeros(counter_size, dtype=torch.int32, device=where) if part.waits else None for part in self.parts
        ]
        links = []
        for index, part in enumerate(self.parts):
            stage, parked = part.stage, _placeholder(torch.float32, where)
            if sweep.sequences.steps > 1 and not self.in_one_launch:
                parked = parked.new_empty(directions * batch * stage.cell.states * stage.width)
            reads_in_place = part.method == "direct" and stage.opens and not stage.backward
            first_operand, products = sweep.entering[0] if reads_in_place else None, None
            if part.method == "library":
                products = operands[index].new_empty(directions, batch, part.products_pitch)
            buffers = (operands[index], operands[index - 1], rounds, counters[index], counters[index - 1], parked)
            links.append(Link(matrices[index], input_matrices_of(stage, sweep), first_operand, products, *buffers))
        return tuple(links)

    def _operand_buffers(self, part: Part, sweep: Sweep, rounds: int, where: torch.device) -> Tensor:
        stage, directions, batch = part.stage, self.layer.directions, sweep.sequences.batch
        unused, shape = _placeholder(self.layer.dtype, where), (2, directions, batch, part.operand.row_stride)
        if part.method == "direct":
            return unused.new_empty(shape) if rounds > 1 or not stage.opens else unused
        buffers = unused.new_zeros(shape)
        if stage.opens and not stage.backward and (initial := sweep.entering[0]) is not None:
            depth = stage.shape.depth
            buffers[0, :, :, :depth] = initial.view(-1, batch, depth)[sweep.first_slot : sweep.first_slot + directions]
        return buffers

    def _matrices(self, part: Part, sweep: Sweep) -> tuple[Tensor, ...]:
        matrices, directions = matrices_of(part.stage, sweep), self.layer.directions
        if part.method == "library":
            shape = (part.products_pitch, part.operand.depth)[:: -1 if part.stage.backward else 1]
            pad = (0, shape[1] - matrices[0].shape[1], 0, shape[0] - matrices[0].shape[0])
            return tuple(torch.constant_pad_nd(matrix, pad) if any(pad) else matrix for matrix in matrices)
        if part.method != "streamed":
            return matrices
        shape = (part.stage.shape.product_gates * part.stage.width, part.weights.depth)
        copies = tuple(matrix.new_empty(shape) for matrix in matrices)
        grid = (ceil_div(shape[0], COPIED_TILE.value), ceil_div(shape[1], COPIED_TILE.value), directions)
        _copy_kernel(part, self.device)(grid, matrices[0].device, matrices, copies)
        return copies
