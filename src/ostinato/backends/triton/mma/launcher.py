"""Launching the Hopper scan."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ostinato.backends.interface import Scan, ScanArgs
from ostinato.backends.problem import Problem
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.mma.geometry import ROW_LANES, TILE_ROWS, Geometry
from ostinato.backends.triton.mma.kernel import mma_scan
from ostinato.backends.triton.mma.pack import PackedMatrix, Packer
from ostinato.backends.triton.mma.plan import MmaPlan
from ostinato.backends.triton.mma.reduction import reduce_in_cluster
from ostinato.backends.triton.mma.teams import Team, fusable_input
from ostinato.backends.triton.runtime.constants import Constants
from ostinato.backends.triton.runtime.launch import Kernel
from ostinato.backends.triton.step.stage import (
    Stage,
    arguments_of,
    input_matrices_of,
    matrices_of,
    new_bias_sums,
    stages_of,
)
from ostinato.spec.layer import Layer
from ostinato.spec.sequences import Span
from ostinato.spec.sizes import ceil_div

PREFETCHED_ITEMS = 8  # about 4 microseconds ahead, several times the latency of memory


@dataclass(frozen=True, repr=False)
class StageConfig(Constants):
    """One stage of a launch."""

    stage: Stage
    geometry: Geometry
    reader: Geometry  # of the stage that multiplies what this one publishes
    matrix_start: int = 0  # among the packed weights
    matrices: tuple[PackedMatrix, ...] = ()  # all that the launch multiplies
    is_guarded: bool = False  # see `fallback`

    @property
    def guarded(self) -> "StageConfig":
        return replace(self, is_guarded=True)

    @property
    def matrix_count(self) -> int:
        return len(self.matrices)

    @property
    def format(self) -> str:
        return "bf16" if self.stage.dtype.is_bf16() else "f16"

    @property
    def has_idle_lanes(self) -> bool:
        return self.geometry.blocks * ROW_LANES * self.geometry.lane_units > self.stage.width

    @property
    def trailing_products(self) -> int:
        """The initial output's gradient takes one more product after the last step."""
        return int(self.stage.backward and self.stage.opens)

    @property
    def matrix(self) -> PackedMatrix:
        shape, product = self.stage.shape, self.geometry.product
        sizes = (shape.product_gates, shape.width, shape.operand_gates, shape.operand_width)
        return PackedMatrix(
            *sizes, self.stage.backward, product.scaled, product.parts, self.stage.directions, self.matrix_start
        )

    @property
    def input_matrix(self) -> PackedMatrix:
        return self.matrix_for_input(self.stage.input_size)

    def matrix_for_input(self, size: int) -> PackedMatrix:
        return replace(self.matrix, operand_width=size, start=self.matrix.end)


@dataclass(frozen=True, repr=False)
class LaunchConfig(Constants):
    configs: tuple[StageConfig, ...]
    count: int
    shared_kilobytes: int


class Buffers(NamedTuple):
    """The packed weights, and the buffers that join a stage to the stage before and after in global memory."""

    weights: Tensor
    operands: Tensor | None
    published: Tensor | None
    order: Tensor | None  # of the sequences, longest first
    # For the float32 fallback:
    matrices: tuple[Tensor, ...] | None = None
    input_matrices: tuple[Tensor, ...] | None = None
    copies: Tensor | None = None
    published_copies: Tensor | None = None


class BatchTiling(NamedTuple):
    tiles: int
    tile_rows: int
    first_direction: int
    steps_ahead: int
    is_ordered: int


@cache
def _kernel(configs: tuple[StageConfig, ...], team: Team, device: Device) -> Kernel:
    """A cooperative launch wants most of the processors at once, so only the others start early."""
    options = {
        "num_warps": 16,
        "maxnreg": 128,
        "launch_cooperative_grid": team.is_global,
        "launch_pdl": not team.is_global,
    }
    return Kernel(mma_scan, LaunchConfig(configs, len(configs), team.shared_kilobytes), device, team.cluster, **options)


class MmaScan(Scan):
    def __init__(self, layer: Layer, problem: Problem, plan: MmaPlan, device: Device) -> None:
        self.layer = layer
        self.plan = plan
        self.fuses_input = plan.fuses_input
        self.stages = stages_of(layer, problem, device, plan.fuses_input)
        if (geometry := plan.team.stages[0]).partials_bytes:
            self.stages = (replace(self.stages[0], reduce=reduce_in_cluster, block_units=geometry.units),)
        geometries = plan.team.stages
        configs: tuple[StageConfig, ...] = ()
        for index, stage in enumerate(self.stages):
            configs += (
                StageConfig(stage, geometries[index], geometries[index - 1], configs[-1].matrix.end if configs else 0),
            )
        matrices = tuple(config.matrix for config in configs)
        if input_size := fusable_input(problem):
            matrices += (configs[0].matrix_for_input(input_size),)
        multiplied = matrices[: len(configs) + plan.fuses_input]
        self.kernel = _kernel(tuple(replace(config, matrices=multiplied) for config in configs), plan.team, device)
        self.packer = Packer(matrices, device)

    def __call__(self, args: ScanArgs) -> Tensor | None:
        plan, where = self.plan, args.like.device
        # The cell is backward's last stage.
        bias_sums = new_bias_sums(self.layer, args, plan.teams * plan.team.stages[-1].cell_groups * TILE_ROWS)
        arguments = tuple([arguments_of(stage, args, bias_sums) for stage in self.stages])
        operands = [self._operand_buffers(geometry, where) for geometry in plan.team.stages]
        matrices, inputs = (
            [matrices_of(stage, args) for stage in self.stages],
            input_matrices_of(self.stages[0], args),
        )
        packed = self.packer((*matrices, inputs) if inputs else tuple(matrices))
        # Unless they are sorted, the lengths only fill the argument, so that one kernel serves both.
        order = args.sequences.lengths if self.stages[0].ends_early else None
        if order is not None and plan.waves > 1:
            order = order.argsort(descending=True, stable=True)
        fallbacks: list[tuple[Any, ...]] = [()] * len(operands)
        if plan.team.stages[0].product.scaled:
            copies = [self._operand_copies(geometry, where) for geometry in plan.team.stages]
            fallbacks = [(own, inputs, copies[index], copies[index - 1]) for index, own in enumerate(matrices)]
        all_buffers = tuple(
            Buffers(packed, operands[index], operands[index - 1], order, *own) for index, own in enumerate(fallbacks)
        )
        grid = (plan.team.blocks, plan.teams, plan.directions_at_once)
        steps_ahead = ceil_div(PREFETCHED_ITEMS, plan.tiles)
        tilings = [
            BatchTiling(plan.tiles, plan.tile_rows, direction, steps_ahead, int(plan.waves > 1))
            for direction in range(0, self.layer.directions, plan.directions_at_once)
        ]
        launch = self.kernel.bind(grid, where, (arguments, all_buffers), (tilings[0], Span(0, 0)))
        for span in args.spans:
            for buffer in operands:
                if buffer is not None:
                    buffer.zero_()
            for tiling in tilings:
                launch(tiling, span)
        return bias_sums

    def _operand_buffers(self, geometry: Geometry, where: torch.device) -> Tensor | None:
        if geometry.gather != "global":
            return None
        operands = self.layer.directions * self.plan.teams * self.plan.tiles * 2
        words = operands * geometry.product.reducers * geometry.gathered_bytes // 4
        return torch.empty(words, dtype=torch.int32, device=where)

    def _operand_copies(self, geometry: Geometry, where: torch.device) -> Tensor:
        rows = self.layer.directions * self.plan.teams * self.plan.tiles * self.plan.tile_rows
        return torch.empty(2 * rows * geometry.product.whole_depth, dtype=torch.int32, device=where)
