"""Finding the `GateFactors` in a layer's gradients, and making them in place after a scan that wrote float32."""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ostinato.kernels.constants import Constants
from ostinato.kernels.halved_rows import store_halved_factors
from ostinato.kernels.launch import Kernel
from ostinato.kernels.values import SECTION, Value, aligned
from ostinato.layer import GateFactors
from ostinato.matmul import section
from ostinato.plan import Device
from ostinato.plan.problem import ceil_div, next_power_of_two

BLOCK_ELEMENTS = 4096  # 16 a thread, or one row if that is longer


def factor_values(gradients: Tensor, factors: GateFactors, kind: str, direction: int) -> Tensor:
    """Of the left factor for the gradient of a weight or bias of this kind."""
    return section(gradients.view(torch.float16), direction, factors.index_for(kind) * factors.pitch, factors.pitch)


@dataclass(frozen=True, repr=False)
class WholeRows(Constants):
    factors: GateFactors

    @property
    def slots(self) -> int:
        return 1 + max(map(max, self.factors.slots))

    @property
    def padded_width(self) -> int:
        return next_power_of_two(self.factors.width)

    @property
    def at_once(self) -> int:
        return ceil_div(BLOCK_ELEMENTS, next_power_of_two(self.slots) * self.padded_width)


@triton.jit
def halve_slots(gradients: Value, scales: Value, height: Value, pitch: Value, ROWS: tl.constexpr) -> None:
    WIDTH: tl.constexpr = ROWS.factors.width
    row, direction = tl.program_id(0) * ROWS.at_once + tl.arange(0, ROWS.at_once)[:, None], tl.program_id(1)
    units = tl.arange(0, ROWS.padded_width)[None, :]
    rows = gradients + (row.to(tl.int64) * tl.num_programs(1) + direction) * aligned(pitch, SECTION)
    slots = ()
    for slot in tl.static_range(ROWS.slots):
        slots += (tl.load(rows + slot * WIDTH + units, (row < height) & (units < WIDTH), 0),)
    store_halved_factors(rows, scales + row, direction, height, row < height, units, slots, ROWS.factors)


@cache
def _kernel(rows: WholeRows, device: Device) -> Kernel:
    return Kernel(halve_slots, rows, device, num_warps=8)


def halve_in_place(gradients: Tensor, scales: Tensor, factors: GateFactors, device: Device) -> None:
    (height, directions, pitch), rows = gradients.shape, WholeRows(factors)
    grid = ceil_div(height, rows.at_once), directions, 1
    _kernel(rows, device)(grid, gradients.device, gradients, scales, height, pitch)
