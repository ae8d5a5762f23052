"""Launching the plain-Triton scan a step at a time."""

from functools import cache
from typing import NamedTuple

from torch import Tensor

from ostinato.kernels.launch import Kernel
from ostinato.kernels.portable.block import Turn
from ostinato.kernels.portable.buffers import new_parked_states
from ostinato.kernels.portable.parts import Part, parts_of
from ostinato.kernels.portable.step_factors import add_last_product, library_multiplier, matrices_for, new_operands
from ostinato.kernels.portable.stepwise import stepwise_scan
from ostinato.kernels.sweeps.stage import arguments_of, input_matrices_of, new_bias_sums, stages_of
from ostinato.layer import Layer, Scan, Sweep
from ostinato.plan import Device, PortablePlan, Problem


class Link(NamedTuple):
    """A stage's weights, and the buffers that join it to the stage before and after."""

    matrices: tuple[Tensor, ...]
    input_matrices: tuple[Tensor, ...] | None
    first_operand: Tensor | None  # the initial output, if step 0 reads it in place
    products: Tensor | None  # [directions, batch, pitch], if a library makes them
    operands: Tensor  # [2, directions, batch, pitch]
    published: Tensor
    publications: int  # later ones have no reader
    parked: Tensor


@cache
def _scan_kernel(part: Part, warps: int, pipelining: int, device: Device) -> Kernel:
    return Kernel(stepwise_scan, part, device, num_warps=warps, num_stages=pipelining, launch_pdl=part.starts_early)


class StepwiseScan(Scan):
    def __init__(self, layer: Layer, problem: Problem, plan: PortablePlan, device: Device) -> None:
        self.layer = layer
        self.teams = plan.teams
        self.fuses_input = plan.fuses_input
        self.device = device
        self.parts = parts_of(stages_of(layer, problem, device, plan.fuses_input), plan, device)
        self.kernels = [_scan_kernel(part, plan.warps, plan.pipelining, device) for part in self.parts]

    def __call__(self, sweep: Sweep) -> Tensor | None:
        where = sweep.weights[0].weight_hh.device
        initial_gradient = sweep.leaving[0] if self.parts[0].stage.backward else None
        bias_sums = new_bias_sums(self.layer, sweep, self.teams)
        matrices = [matrices_for(part, sweep, self.device) for part in self.parts]
        for span in sweep.spans:
            links, stages = self._links(sweep, matrices, span.steps + (initial_gradient is not None)), []
            for part, kernel, link in zip(self.parts, self.kernels, links, strict=True):
                grid = (self.teams * part.tile.blocks, self.layer.directions, 1)
                launch = kernel.bind(
                    grid, where, (arguments_of(part.stage, sweep, bias_sums), link), (Turn(0, 0, 0), span)
                )
                multiply = None
                if link.products is not None:
                    multiply = library_multiplier(part, link.products, link.operands, link.matrices)
                stages.append((multiply, launch))
            for step in range(span.steps):
                turn = Turn(step, step + 1, span.steps)
                for multiply, launch in stages:
                    if multiply:
                        multiply(step)
                    launch(turn, span)
            if initial_gradient is not None:
                add_last_product(self.parts[0], sweep, links[0].operands[span.steps % 2], initial_gradient)
        return bias_sums

    def _links(self, sweep: Sweep, matrices: list[tuple[Tensor, ...]], publications: int) -> tuple[Link, ...]:
        operands, links = [new_operands(part, sweep, publications) for part in self.parts], []
        for index, part in enumerate(self.parts):
            stage, parked = part.stage, new_parked_states(part.stage, sweep, sweep.sequences.steps > 1)
            reads_in_place = part.method == "direct" and stage.opens and not stage.backward
            first_operand, products = sweep.entering[0] if reads_in_place else None, None
            if part.method == "library":
                shape = stage.directions, sweep.sequences.batch, part.products_pitch
                products = sweep.weights[0].weight_hh.new_empty(shape)
            buffers = (products, operands[index], operands[index - 1], publications, parked)
            links.append(Link(matrices[index], input_matrices_of(stage, sweep), first_operand, *buffers))
        return tuple(links)
