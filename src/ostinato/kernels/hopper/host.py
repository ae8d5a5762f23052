"""Launching the Hopper scan."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ostinato.kernels.constants import Constants
from ostinato.kernels.hopper.pack import Matrix, Packer
from ostinato.kernels.hopper.reduction import reduce_in_cluster
from ostinato.kernels.hopper.scan import hopper_scan
from ostinato.kernels.launch import Kernel
from ostinato.kernels.sweeps.stage import (
    Stage,
    arguments_of,
    input_matrices_of,
    matrices_of,
    new_bias_sums,
    stages_of,
)
from ostinato.layer import Layer, Scan, Sweep
from ostinato.plan import Device, HopperPlan, Problem
from ostinato.plan.geometry import ROW_LANES, TILE_ROWS, Geometry
from ostinato.plan.problem import ceil_div
from ostinato.plan.teams import Team, fusable_input
from ostinato.sequences import Span

PREFETCHED_ITEMS = 8  # about 4 microseconds ahead, several times the latency of memory


@dataclass(frozen=True, repr=False)
class Part(Constants):
    """One stage of a launch."""

    stage: Stage
    geometry: Geometry
    reader: Geometry  # of the stage that multiplies what this one publishes
    matrix_start: int = 0  # among the packed weights
    matrices: tuple[Matrix, ...] = ()  # all that the launch multiplies
    is_guarded: bool = False  # see `fallback`

    @property
    def guarded(self) -> "Part":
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
    def matrix(self) -> Matrix:
        shape, product = self.stage.shape, self.geometry.product
        sizes = (shape.product_gates, shape.width, shape.operand_gates, shape.operand_width)
        return Matrix(
            *sizes, self.stage.backward, product.scaled, product.parts, self.stage.directions, self.matrix_start
        )

    @property
    def input_matrix(self) -> Matrix:
        return self.matrix_for_input(self.stage.input_size)

    def matrix_for_input(self, size: int) -> Matrix:
        return replace(self.matrix, operand_width=size, start=self.matrix.end)


@dataclass(frozen=True, repr=False)
class Parts(Constants):
    parts: tuple[Part, ...]
    count: int
    shared_kilobytes: int


class Link(NamedTuple):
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


class Spread(NamedTuple):
    tiles: int
    tile_rows: int
    first_direction: int
    steps_ahead: int
    is_ordered: int


@cache
def _kernel(parts: tuple[Part, ...], team: Team, device: Device) -> Kernel:
    """A cooperative launch wants most of the processors at once, so only the others start early."""
    options = {
        "num_warps": 16,
        "maxnreg": 128,
        "launch_cooperative_grid": team.is_global,
        "launch_pdl": not team.is_global,
    }
    return Kernel(hopper_scan, Parts(parts, len(parts), team.shared_kilobytes), device, team.cluster, **options)


class HopperScan(Scan):
    def __init__(self, layer: Layer, problem: Problem, plan: HopperPlan, device: Device) -> None:
        self.layer = layer
        self.plan = plan
        self.fuses_input = plan.fuses_input
        self.stages = stages_of(layer, problem, device, plan.fuses_input)
        if (geometry := plan.team.stages[0]).partials_bytes:
            self.stages = (replace(self.stages[0], reduce=reduce_in_cluster, block_units=geometry.units),)
        geometries = plan.team.stages
        parts: tuple[Part, ...] = ()
        for index, stage in enumerate(self.stages):
            parts += (Part(stage, geometries[index], geometries[index - 1], parts[-1].matrix.end if parts else 0),)
        matrices = tuple(part.matrix for part in parts)
        if input_size := fusable_input(problem):
            matrices += (parts[0].matrix_for_input(input_size),)
        multiplied = matrices[: len(parts) + plan.fuses_input]
        self.kernel = _kernel(tuple(replace(part, matrices=multiplied) for part in parts), plan.team, device)
        self.packer = Packer(matrices, device)

    def __call__(self, sweep: Sweep) -> Tensor | None:
        plan, where = self.plan, sweep.weights[0].weight_hh.device
        # The cell is backward's last stage.
        bias_sums = new_bias_sums(self.layer, sweep, plan.teams * plan.team.stages[-1].cell_groups * TILE_ROWS)
        arguments = tuple([arguments_of(stage, sweep, bias_sums) for stage in self.stages])
        operands = [self._operand_buffers(geometry, where) for geometry in plan.team.stages]
        matrices, inputs = (
            [matrices_of(stage, sweep) for stage in self.stages],
            input_matrices_of(self.stages[0], sweep),
        )
        packed = self.packer((*matrices, inputs) if inputs else tuple(matrices))
        # Unless they are sorted, the lengths only fill the argument, so that one kernel serves both.
        order = sweep.sequences.lengths if self.stages[0].ends_early else None
        if order is not None and plan.waves > 1:
            order = order.argsort(descending=True, stable=True)
        fallbacks: list[tuple[Any, ...]] = [()] * len(operands)
        if plan.team.stages[0].product.scaled:
            copies = [self._operand_copies(geometry, where) for geometry in plan.team.stages]
            fallbacks = [(own, inputs, copies[index], copies[index - 1]) for index, own in enumerate(matrices)]
        links = tuple(
            Link(packed, operands[index], operands[index - 1], order, *own) for index, own in enumerate(fallbacks)
        )
        grid = (plan.team.blocks, plan.teams, plan.directions_at_once)
        steps_ahead = ceil_div(PREFETCHED_ITEMS, plan.tiles)
        spreads = [
            Spread(plan.tiles, plan.tile_rows, direction, steps_ahead, int(plan.waves > 1))
            for direction in range(0, self.layer.directions, plan.directions_at_once)
        ]
        launch = self.kernel.bind(grid, where, (arguments, links), (spreads[0], Span(0, 0)))
        for span in sweep.spans:
            for buffers in operands:
                if buffers is not None:
                    buffers.zero_()
            for spread in spreads:
                launch(spread, span)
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
