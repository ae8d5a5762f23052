"""Launching the persistent plain-Triton scan."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ostinato.backends.interface import ScanArgs
from ostinato.backends.triton.persistent.exchange import COUNTER_STRIDE, INITIAL_BUFFER
from ostinato.backends.triton.persistent.kernel import persistent_scan
from ostinato.backends.triton.runtime.constants import Constants
from ostinato.backends.triton.runtime.launch import Kernel
from ostinato.backends.triton.step.stage import KernelScan, Stage
from ostinato.backends.triton.tiles.block import StepRange
from ostinato.backends.triton.tiles.buffers import initial_output, new_parked_states, write_first_operand
from ostinato.backends.triton.tiles.config import StageConfig, configs_of
from ostinato.backends.triton.tiles.plan import TiledPlan
from ostinato.spec.sizes import ceil_div


class Buffers(NamedTuple):
    """A stage's weights, and the buffers that join it to the stage before and after."""

    matrices: tuple[Tensor, ...]
    operands: Tensor | None  # [3, directions, batch, pitch]
    published: Tensor | None
    operand_counters: Tensor | None
    published_counters: Tensor | None
    parked: Tensor


@dataclass(frozen=True, repr=False)
class LaunchConfig(Constants):
    configs: tuple[StageConfig, ...]
    blocks: int  # of a team


class PersistentScan(KernelScan):
    plan: TiledPlan

    def configure(self, stages: tuple[Stage, ...]) -> None:
        plan, device = self.plan, self.device
        self.configs = configs_of(stages, plan, device)
        # The interpreter runs blocks one after another, so it takes a team a stage and a step at a time.
        self.in_one_launch = device.platform != "interpreter" or plan.blocks == 1
        apart = [LaunchConfig((config,), config.tile.blocks) for config in self.configs]
        launches = [LaunchConfig(self.configs, plan.blocks)] if self.in_one_launch else apart
        options = {"num_warps": plan.warps, "num_stages": 1, "launch_cooperative_grid": plan.exchange != "none"}
        self.kernels = [Kernel.shared(persistent_scan, launch, device, **options) for launch in launches]
        self.grids = [(plan.teams * launch.blocks, self.layer.directions, 1) for launch in launches]
        self.batch_tiles = ceil_div(self.problem.batch, plan.tiles[0].rows)

    def __call__(self, args: ScanArgs) -> Tensor | None:
        where = args.like.device
        bias_sums = self.new_bias_sums(args, self.batch_tiles)
        arguments = tuple([config.stage.arguments(args, bias_sums) for config in self.configs])
        for span in args.spans:
            # An idle step past the end adds the last product to the initial output's gradient.
            all_buffers, end = self._buffers(args), span.steps + self.configs[0].stage.backward
            if self.in_one_launch:
                self.kernels[0](self.grids[0], where, arguments, all_buffers, StepRange(0, end, end), span)
                continue
            for step in range(end):
                for kernel, grid, own, buffers in zip(self.kernels, self.grids, arguments, all_buffers, strict=True):
                    kernel(grid, where, (own,), (buffers,), StepRange(step, step + 1, end), span)
        return bias_sums

    def _buffers(self, args: ScanArgs) -> tuple[Buffers, ...]:
        messages, counters = zip(*(self._exchange_buffers(config, args) for config in self.configs), strict=True)
        return tuple(
            Buffers(
                config.stage.matrices(args),
                *(messages[index], messages[index - 1], counters[index], counters[index - 1]),
                new_parked_states(config.stage, args, not self.in_one_launch),
            )
            for index, config in enumerate(self.configs)
        )

    def _exchange_buffers(self, config: StageConfig, args: ScanArgs) -> tuple[Tensor | None, Tensor | None]:
        """A stage's messages and their counters."""
        if config.exchange == "none":
            return None, None
        like, directions = args.like, self.layer.directions
        shape = (INITIAL_BUFFER.value + 1, directions, args.sequences.batch, config.message_pitch)
        messages = like.new_zeros(shape, dtype=torch.float32 if config.has_float32_messages else like.dtype)
        write_first_operand(config, initial_output(config.stage, args), messages[INITIAL_BUFFER.value])
        size = self.batch_tiles * directions * COUNTER_STRIDE.value
        return messages, like.new_zeros(size, dtype=torch.int32) if config.exchange == "counted" else None
