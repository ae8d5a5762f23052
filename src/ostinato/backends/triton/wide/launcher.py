"""Launching the wide scan."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ostinato.backends.interface import ScanArgs
from ostinato.backends.triton.runtime.constants import Constants
from ostinato.backends.triton.runtime.launch import Kernel
from ostinato.backends.triton.step.stage import KernelScan, Stage
from ostinato.backends.triton.tiles.buffers import new_parked_states
from ostinato.backends.triton.wide.factors import Factor, scaled_rows
from ostinato.backends.triton.wide.kernel import COUNTER_STRIDE, WARPS, wide_scan
from ostinato.backends.triton.wide.plan import CHUNK, TILE_ROWS, WidePlan
from ostinato.errors import DoesNotFitError
from ostinato.spec.sequences import Span
from ostinato.spec.sizes import next_power_of_two, rounded_up


@dataclass(frozen=True, repr=False)
class Wide(Constants):
    stage: Stage
    blocks: int

    @property
    def is_scaled(self) -> bool:
        return self.stage.precision == "tf32"

    @property
    def padded_gates(self) -> int:
        return next_power_of_two(self.stage.cell.gates)

    @property
    def matrix_pitch(self) -> int:
        return rounded_up(self.stage.width) if self.is_scaled else self.stage.width

    @property
    def input_pitch(self) -> int:
        return rounded_up(self.stage.input_size) if self.is_scaled else self.stage.input_size


class Buffers(NamedTuple):
    """The factors in 16 bits, with scales if they were float32, and the buffers between steps."""

    matrices: Factor  # each field by direction
    input_matrices: Factor | None
    inputs: Factor | None
    operands: Tensor  # [tiles, directions, 2, blocks, TILE_ROWS, CHUNK]
    scales: Tensor | None
    copies: Tensor | None  # of the operands in float32, and each line's least magnitude
    least: Tensor | None
    counters: Tensor
    parked: Tensor


class BatchTiling(NamedTuple):
    tiles: int
    tile_rows: int


class TurnTakingKernel(Kernel):
    """A block's barrier within a warpgroup's turn would hang, and Triton is free to insert one."""

    def compile(self, arguments: Sequence[Any]) -> Any:
        compiled = super().compile(arguments)
        if has_barrier_in_turn(compiled.asm["ptx"]):
            raise DoesNotFitError("this version of Triton makes its warpgroups wait for each other")
        return compiled


def has_barrier_in_turn(ptx: str) -> bool:
    """A turn starts at the last of our own barriers before the first product."""
    before, _, after = ptx.partition("wgmma.mma_async")
    run = before.rpartition("bar.sync %")[2] + after.partition("bar.arrive")[0]
    return bool(re.search(r"\bbar(rier)?(\.cta)?\.(sync|red)", run))


class WideScan(KernelScan):
    plan: WidePlan

    def configure(self, stages: tuple[Stage, ...]) -> None:
        self.wide = Wide(replace(stages[0], streams=True), self.plan.blocks)
        options = {"num_warps": WARPS.value, "launch_cooperative_grid": True}
        self.kernel = TurnTakingKernel.shared(wide_scan, self.wide, self.device, **options)

    def __call__(self, args: ScanArgs) -> None:
        plan, stage, directions, like = self.plan, self.wide.stage, self.layer.directions, args.like
        x = args.x.view(-1, stage.input_size) if args.x is not None and self.fuses_input else None
        shape, is_scaled = (plan.teams * plan.tiles, directions, 2, plan.blocks, TILE_ROWS), self.wide.is_scaled
        input_matrices = stage.input_matrices(args)
        buffers = Buffers(
            self._by_direction(stage.matrices(args)),
            self._by_direction(input_matrices) if input_matrices else None,
            None if x is None else self._in_16_bits(x),
            like.new_empty(*shape, CHUNK, dtype=torch.float16 if is_scaled else like.dtype),
            like.new_empty(shape) if is_scaled else None,
            like.new_empty(*shape, CHUNK) if is_scaled else None,
            like.new_empty(shape, dtype=torch.int32) if is_scaled else None,
            like.new_empty(*shape[:2], WARPS.value, COUNTER_STRIDE.value, dtype=torch.int32),
            new_parked_states(stage, args, True),
        )
        arguments = stage.arguments(args, None), buffers, BatchTiling(plan.tiles, plan.tile_rows)
        launch = self.kernel.bind((plan.blocks, directions, plan.teams), like.device, arguments, (Span(0, 0),))
        for span in args.spans:
            buffers.counters.zero_()
            launch(span)

    def _in_16_bits(self, matrix: Tensor) -> Factor:
        return scaled_rows(matrix, self.device) if self.wide.is_scaled else Factor(matrix)

    def _by_direction(self, matrices: tuple[Tensor, ...]) -> Factor:
        fields = zip(*map(self._in_16_bits, matrices), strict=True)
        return Factor(*(None if own[0] is None else own for own in fields))
