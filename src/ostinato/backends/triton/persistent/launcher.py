"""Launching the persistent plain-Triton scan."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ostinato.backends.interface import Scan, ScanArgs
from ostinato.backends.problem import Problem
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.persistent.exchange import COUNTER_STRIDE, INITIAL_BUFFER
from ostinato.backends.triton.persistent.kernel import persistent_scan
from ostinato.backends.triton.runtime.launch import Kernel
from ostinato.backends.triton.step.stage import arguments_of, matrices_of, new_bias_sums, stages_of
from ostinato.backends.triton.tiles.block import StepRange
from ostinato.backends.triton.tiles.buffers import initial_output, new_parked_states, write_first_operand
from ostinato.backends.triton.tiles.config import LaunchConfig, StageConfig, configs_of
from ostinato.backends.triton.tiles.plan import TiledPlan
from ostinato.spec.layer import Layer
from ostinato.spec.sizes import ceil_div


class Buffers(NamedTuple):
    """A stage's weights, and the buffers that join it to the stage before and after."""

    matrices: tuple[Tensor, ...]
    operands: Tensor | None  # [3, directions, batch, pitch]
    published: Tensor | None
    operand_counters: Tensor | None
    published_counters: Tensor | None
    parked: Tensor


@cache
def _kernel(configs: tuple[StageConfig, ...], warps: int, device: Device) -> Kernel:
    constants, waits = (
        LaunchConfig(configs, len(configs), sum(config.tile.blocks for config in configs)),
        configs[0].exchange != "none",
    )
    return Kernel(persistent_scan, constants, device, num_warps=warps, num_stages=1, launch_cooperative_grid=waits)


class PersistentScan(Scan):
    def __init__(self, layer: Layer, problem: Problem, plan: TiledPlan, device: Device) -> None:
        self.layer = layer
        self.configs = configs_of(stages_of(layer, problem, device, False), plan, device)
        # The interpreter runs blocks one after another, so it takes a team a stage and a step at a time.
        self.in_one_launch = device.platform != "interpreter" or plan.blocks == 1
        launches = [self.configs] if self.in_one_launch else [(config,) for config in self.configs]
        self.kernels = [_kernel(launch, plan.warps, device) for launch in launches]
        self.grids = [(plan.teams * sum(config.tile.blocks for config in own), layer.directions, 1) for own in launches]
        self.batch_tiles = ceil_div(problem.batch, plan.tiles[0].rows)

    def __call__(self, args: ScanArgs) -> Tensor | None:
        where = args.like.device
        bias_sums = new_bias_sums(self.layer, args, self.batch_tiles)
        arguments = tuple([arguments_of(config.stage, args, bias_sums) for config in self.configs])
        for span in args.spans:
            # An idle step past the end adds the last product to the initial output's gradient.
            all_buffers, end = self._buffers(args, where), span.steps + self.configs[0].stage.backward
            if self.in_one_launch:
                self.kernels[0](self.grids[0], where, arguments, all_buffers, StepRange(0, end, end), span)
                continue
            for step in range(end):
                for kernel, grid, own, buffers in zip(self.kernels, self.grids, arguments, all_buffers, strict=True):
                    kernel(grid, where, (own,), (buffers,), StepRange(step, step + 1, end), span)
        return bias_sums

    def _buffers(self, args: ScanArgs, where: torch.device) -> tuple[Buffers, ...]:
        messages = [self._message_buffers(config, args, where) for config in self.configs]
        size = self.batch_tiles * self.layer.directions * COUNTER_STRIDE.value
        counters = [
            torch.zeros(size, dtype=torch.int32, device=where) if config.exchange == "counted" else None
            for config in self.configs
        ]
        return tuple(
            Buffers(
                matrices_of(config.stage, args),
                *(messages[index], messages[index - 1], counters[index], counters[index - 1]),
                new_parked_states(config.stage, args, not self.in_one_launch),
            )
            for index, config in enumerate(self.configs)
        )

    def _message_buffers(self, config: StageConfig, args: ScanArgs, where: torch.device) -> Tensor | None:
        if config.exchange == "none":
            return None
        shape = (INITIAL_BUFFER.value + 1, self.layer.directions, args.sequences.batch, config.message_pitch)
        buffer = torch.zeros(
            shape, dtype=torch.float32 if config.has_float32_messages else self.layer.dtype, device=where
        )
        write_first_operand(config, initial_output(config.stage, args), buffer[INITIAL_BUFFER.value])
        return buffer
