"""Plans for the row scan, where a warp holds all the weights of a tiny layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from ostinato.plan.overheads import LAUNCH_MICROSECONDS, input_product_microseconds, with_host
from ostinato.plan.problem import CYCLES_PER_MICROSECOND, Device, Problem, ceil_div, next_power_of_two

MAX_WEIGHTS = 160  # of a lane's 255 registers


@dataclass(frozen=True)
class RowPlan:
    algorithm: ClassVar[str] = "persistent"
    family: ClassVar[str] = "warp"

    lanes: int  # for each sequence
    warps: int  # for each direction
    fuses_input: bool
    microseconds: float  # a prediction, for ranking

    def waiting_blocks(self, directions: int) -> int:
        return 1

    def __str__(self) -> str:
        fused = ", input product fused" if self.fuses_input else ""
        return f"{self.family}: {self.warps} x {32 // self.lanes} rows{fused}"


def row_plans(problem: Problem, device: Device) -> Iterator[RowPlan]:
    if problem.proj_size or problem.hidden_size > 32:
        return
    lanes = max(4, next_power_of_two(problem.hidden_size))
    warps = ceil_div(problem.batch * lanes, 32)
    for fuses_input in (False,) if problem.backward else (False, True):
        weights = problem.gates * (problem.hidden_size + fuses_input * problem.input_size)
        if weights + 4 * problem.extra_values > MAX_WEIGHTS or (
            fuses_input and not 0 < problem.input_size <= 4 * lanes
        ):
            continue
        # Fitted to timings on an H200: a lone warp is bound by latency, and many by issuing instructions.
        instructions = 1.2 * weights + (140 if problem.backward else 60)
        warps_a_scheduler = ceil_div(warps * problem.directions, 4 * device.processors)
        step = max(30 + 1.35 * instructions, 1.6 * warps_a_scheduler * instructions) / CYCLES_PER_MICROSECOND
        products = 0.0 if fuses_input else input_product_microseconds(problem, device)
        yield RowPlan(
            lanes,
            warps,
            fuses_input,
            with_host(problem, LAUNCH_MICROSECONDS + 2 + problem.steps * step + products, 1, fuses_input),
        )
