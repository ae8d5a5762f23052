"""Launching the persistent plain-Triton scan."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ostinato.kernels.launch import Kernel
from ostinato.kernels.portable.block import Turn
from ostinato.kernels.portable.buffers import initial_output, new_parked_states, write_first_operand
from ostinato.kernels.portable.exchange import COUNTER_STRIDE, INITIAL_BUFFER
from ostinato.kernels.portable.parts import Part, Parts, parts_of
from ostinato.kernels.portable.resident import resident_scan
from ostinato.kernels.sweeps.stage import arguments_of, matrices_of, new_bias_sums, stages_of
from ostinato.layer import Layer, Scan, Sweep
from ostinato.plan import Device, PortablePlan, Problem
from ostinato.plan.problem import ceil_div


class Link(NamedTuple):
    """A stage's weights, and the buffers that join it to the stage before and after."""

    matrices: tuple[Tensor, ...]
    operands: Tensor | None  # [3, directions, batch, pitch]
    published: Tensor | None
    operand_counters: Tensor | None
    published_counters: Tensor | None
    parked: Tensor


@cache
def _kernel(parts: tuple[Part, ...], warps: int, device: Device) -> Kernel:
    constants, waits = Parts(parts, len(parts), sum(part.tile.blocks for part in parts)), parts[0].exchange != "none"
    return Kernel(resident_scan, constants, device, num_warps=warps, num_stages=1, launch_cooperative_grid=waits)


class ResidentScan(Scan):
    def __init__(self, layer: Layer, problem: Problem, plan: PortablePlan, device: Device) -> None:
        self.layer = layer
        self.parts = parts_of(stages_of(layer, problem, device, False), plan, device)
        # The interpreter runs blocks one after another, so it takes a team a stage and a step at a time.
        self.in_one_launch = device.backend != "interpreter" or plan.blocks == 1
        launches = [self.parts] if self.in_one_launch else [(part,) for part in self.parts]
        self.kernels = [_kernel(launch, plan.warps, device) for launch in launches]
        self.grids = [(plan.teams * sum(part.tile.blocks for part in own), layer.directions, 1) for own in launches]
        self.batch_tiles = ceil_div(problem.batch, plan.tiles[0].rows)

    def __call__(self, sweep: Sweep) -> Tensor | None:
        where = sweep.weights[0].weight_hh.device
        bias_sums = new_bias_sums(self.layer, sweep, self.batch_tiles)
        arguments = tuple([arguments_of(part.stage, sweep, bias_sums) for part in self.parts])
        for span in sweep.spans:
            # An idle step past the end adds the last product to the initial output's gradient.
            links, end = self._links(sweep, where), span.steps + self.parts[0].stage.backward
            if self.in_one_launch:
                self.kernels[0](self.grids[0], where, arguments, links, Turn(0, end, end), span)
                continue
            for step in range(end):
                for kernel, grid, own, link in zip(self.kernels, self.grids, arguments, links, strict=True):
                    kernel(grid, where, (own,), (link,), Turn(step, step + 1, end), span)
        return bias_sums

    def _links(self, sweep: Sweep, where: torch.device) -> tuple[Link, ...]:
        messages = [self._message_buffers(part, sweep, where) for part in self.parts]
        size = self.batch_tiles * self.layer.directions * COUNTER_STRIDE.value
        counters = [
            torch.zeros(size, dtype=torch.int32, device=where) if part.exchange == "counted" else None
            for part in self.parts
        ]
        return tuple(
            Link(
                matrices_of(part.stage, sweep),
                *(messages[index], messages[index - 1], counters[index], counters[index - 1]),
                new_parked_states(part.stage, sweep, not self.in_one_launch),
            )
            for index, part in enumerate(self.parts)
        )

    def _message_buffers(self, part: Part, sweep: Sweep, where: torch.device) -> Tensor | None:
        if part.exchange == "none":
            return None
        shape = (INITIAL_BUFFER.value + 1, self.layer.directions, sweep.sequences.batch, part.message_pitch)
        buffers = torch.zeros(
            shape, dtype=torch.float32 if part.has_float32_messages else self.layer.dtype, device=where
        )
        write_first_operand(part, initial_output(part.stage, sweep), buffers[INITIAL_BUFFER.value])
        return buffers
