"""Plans for the warp scan, where a warp holds all the weights of a tiny layer."""

from collections.abc import Iterator
from dataclasses import dataclass

from ostinato.backends.problem import Problem
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.overheads import PredictedPlan, input_product_microseconds, with_host
from ostinato.spec.sizes import ceil_div, next_power_of_two

MAX_WEIGHTS = 160  # of a lane's 255 registers


@dataclass(frozen=True)
class WarpPlan(PredictedPlan):
    algorithm = "persistent"
    family = "warp"
    is_portable = False

    lanes: int  # for each sequence
    warps: int  # for each direction
    fuses_input: bool

    def predict(self, problem: Problem, device: Device) -> float:
        """A lone warp is bound by latency, and many by issuing instructions."""
        costs, gpu = device.costs.warp, device.costs.gpu
        cell = costs.backward if problem.backward else costs.forward
        instructions = costs.weight * _weights(problem, self.fuses_input) + cell
        warps_a_scheduler = ceil_div(self.warps * problem.directions, 4 * device.processors)
        alone = costs.latency + costs.lone_instruction * instructions
        step = max(alone, costs.issued_instruction * warps_a_scheduler * instructions) / gpu.cycles_per_microsecond
        products = 0.0 if self.fuses_input else input_product_microseconds(problem, device)
        total = gpu.launch + costs.loading + problem.steps * step + products
        return with_host(problem, device, total, 1, self.fuses_input)

    def __str__(self) -> str:
        fused = ", input product fused" if self.fuses_input else ""
        return f"{self.family}: {self.warps} x {32 // self.lanes} rows{fused}"


def warp_plans(problem: Problem, device: Device) -> Iterator[WarpPlan]:
    if not device.has_ptx or problem.proj_size or problem.hidden_size > 32:
        return
    lanes = max(4, next_power_of_two(problem.hidden_size))
    warps = ceil_div(problem.batch * lanes, 32)
    for fuses_input in (False,) if problem.backward else (False, True):
        fits = _weights(problem, fuses_input) + 4 * problem.extra_values <= MAX_WEIGHTS
        if fits and (not fuses_input or 0 < problem.input_size <= 4 * lanes):
            yield WarpPlan(lanes, warps, fuses_input).priced(problem, device)


def _weights(problem: Problem, fuses_input: bool) -> int:
    return problem.gates * (problem.hidden_size + fuses_input * problem.input_size)
