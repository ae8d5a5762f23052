"""Launching the mma scan."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ostinato.backends.interface import ScanArgs
from ostinato.backends.triton.mma.geometry import ROW_LANES, TILE_ROWS, BlockProduct, Geometry
from ostinato.backends.triton.mma.kernel import mma_scan
from ostinato.backends.triton.mma.pack import PackedMatrix, Packer
from ostinato.backends.triton.mma.plan import MmaPlan
from ostinato.backends.triton.mma.reduction import reduce_in_cluster
from ostinato.backends.triton.mma.teams import fusable_input
from ostinato.backends.triton.runtime.constants import Constants
from ostinato.backends.triton.runtime.launch import Kernel
from ostinato.backends.triton.step.stage import KernelScan, Stage
from ostinato.spec.sequences import Span
from ostinato.spec.sizes import ceil_div

PREFETCHED_ITEMS = 8  # about 4 microseconds ahead, several times the latency of memory


@dataclass(frozen=True, repr=False)
class StageConfig(Constants):
    """One stage of a launch."""

    stage: Stage
    geometry: Geometry
    reader: Geometry  # of the stage that multiplies what this one publishes
    matrix: PackedMatrix
    matrices: tuple[PackedMatrix, ...]  # all that the launch multiplies
    starts_early: bool  # whether the device can start a kernel before the last has ended
    is_guarded: bool = False  # see `fallback`
    is_input: bool = False

    @property
    def guarded(self) -> "StageConfig":
        return replace(self, is_guarded=True)

    @property
    def of_input(self) -> "StageConfig":
        """With x's `matrix` and `product` in place of the recurrent ones."""
        return replace(self, matrix=self.matrices[-1], is_input=True)

    @property
    def product(self) -> BlockProduct | None:
        return self.geometry.input_product if self.is_input else self.geometry.product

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


@dataclass(frozen=True, repr=False)
class LaunchConfig(Constants):
    configs: tuple[StageConfig, ...]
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


def _packed_matrices(stages: tuple[Stage, ...], product: BlockProduct, input_size: int) -> tuple[PackedMatrix, ...]:
    """Each stage's, and then any input's, end to end."""
    matrices, start = [], 0
    for stage in stages:
        shape = stage.shape
        sizes = shape.product_gates, shape.width, shape.operand_gates, shape.operand_width
        matrices.append(PackedMatrix(*sizes, stage.backward, product.scaled, product.parts, stage.directions, start))
        start = matrices[-1].end
    return (*matrices, replace(matrices[0], operand_width=input_size, start=start)) if input_size else (*matrices,)


class MmaScan(KernelScan):
    plan: MmaPlan

    def configure(self, stages: tuple[Stage, ...]) -> None:
        team, geometries = self.plan.team, self.plan.team.stages
        if geometries[0].partials_bytes:
            stages = (replace(stages[0], reduce=reduce_in_cluster, block_units=geometries[0].units),)
        matrices = _packed_matrices(stages, geometries[0].product, fusable_input(self.problem))
        self.stages, self.packer = stages, Packer(matrices, self.device)
        multiplied, early = matrices[: len(stages) + self.fuses_input], self.device.starts_kernels_early
        configs = tuple(
            StageConfig(stage, geometries[index], geometries[index - 1], matrices[index], multiplied, early)
            for index, stage in enumerate(stages)
        )
        # A cooperative launch wants most of the processors at once, so only the others start early.
        start = {"launch_cooperative_grid": team.is_global, "launch_pdl": early and not team.is_global}
        options = {"cluster": team.cluster, "num_warps": 16, "maxnreg": 128, **start}
        self.kernel = Kernel.shared(mma_scan, LaunchConfig(configs, team.shared_kilobytes), self.device, **options)

    def __call__(self, args: ScanArgs) -> Tensor | None:
        plan, where = self.plan, args.like.device
        # The cell is backward's last stage.
        bias_sums = self.new_bias_sums(args, plan.teams * plan.team.stages[-1].cell_groups * TILE_ROWS)
        arguments = tuple([stage.arguments(args, bias_sums) for stage in self.stages])
        operands, copies = zip(*(self._operand_buffers(geometry, where) for geometry in plan.team.stages), strict=True)
        matrices, inputs = [stage.matrices(args) for stage in self.stages], self.stages[0].input_matrices(args)
        packed = self.packer((*matrices, inputs) if inputs else tuple(matrices))
        # Unless they are sorted, the lengths only fill the argument, so that one kernel serves both.
        order = args.sequences.lengths if self.stages[0].ends_early else None
        if order is not None and plan.waves > 1:
            order = order.argsort(descending=True, stable=True)
        all_buffers: tuple[Buffers, ...] = ()
        for index, own in enumerate(matrices):
            fallback = () if copies[index] is None else (own, inputs, copies[index], copies[index - 1])
            all_buffers += (Buffers(packed, operands[index], operands[index - 1], order, *fallback),)
        grid = (plan.team.blocks, plan.teams, plan.directions_at_once)
        steps_ahead, is_ordered = ceil_div(PREFETCHED_ITEMS, plan.tiles), int(plan.waves > 1)
        firsts = range(0, self.layer.directions, plan.directions_at_once)
        tilings = [BatchTiling(plan.tiles, plan.tile_rows, first, steps_ahead, is_ordered) for first in firsts]
        launch = self.kernel.bind(grid, where, (arguments, all_buffers), (tilings[0], Span(0, 0)))
        for span in args.spans:
            for buffer in operands:
                if buffer is not None:
                    buffer.zero_()
            for tiling in tilings:
                launch(tiling, span)
        return bias_sums

    def _operand_buffers(self, geometry: Geometry, where: torch.device) -> tuple[Tensor | None, Tensor | None]:
        """For a stage's operands, if they pass through global memory, and for their float32 copies, if scaled."""
        product, operands = geometry.product, self.layer.directions * self.plan.teams * self.plan.tiles * 2
        words = partial(torch.empty, dtype=torch.int32, device=where)
        posted = words(operands * product.reducers * geometry.gathered_bytes // 4) if self.plan.team.is_global else None
        return posted, words(operands * self.plan.tile_rows * product.whole_depth) if product.scaled else None
