"""Plans for the wide scan, which serves the forward pass of large batches on Hopper."""

from collections.abc import Iterator
from dataclasses import dataclass

from ostinato.backends.problem import Problem
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.overheads import PredictedPlan, input_product_microseconds, with_host
from ostinato.spec.sizes import ceil_div, next_power_of_two

TILE_ROWS = 128
FEWEST_ROWS = 96  # idle rows spread the stores over more teams, but are multiplied all the same
CHUNK = 32  # a block's units, and so one piece of the operand
MAX_GATES = 4  # a thread holds the sums of two products
MAX_BLOCKS = 32  # each reads all of h, so the traffic grows with their square
TABLE_BYTES = 4096  # of shared memory, for the biases and the weights' scales
LAUNCHES = 5  # scaling both matrices and x, clearing the counters, and the scan


@dataclass(frozen=True)
class WidePlan(PredictedPlan):
    algorithm = "persistent"
    family = "hopper wide"
    is_portable = False

    blocks: int  # in a team
    teams: int  # for each direction
    tiles: int  # of the batch, which a team takes in turn at every step
    tile_rows: int
    fuses_input: bool

    def waiting_blocks(self, directions: int) -> int:
        return self.blocks * self.teams * directions

    def chunks(self, problem: Problem) -> int:
        return self.blocks + self.fuses_input * ceil_div(problem.input_size, CHUNK)

    def predict(self, problem: Problem, device: Device) -> float:
        costs = device.costs.wide
        moved_values = problem.gates * ((not self.fuses_input) + problem.saves) + problem.extra_values
        step = self.tiles * (costs.tile + costs.chunk * self.chunks(problem) + costs.moved_value * moved_values)
        inputs = input_product_microseconds(problem, device)
        if self.fuses_input:  # a float32 x is scaled first
            size = problem.steps * problem.batch * problem.input_size * (problem.precision == "tf32")
            inputs = size / costs.scaled_per_microsecond
        return with_host(problem, device, costs.loading + problem.steps * step + inputs, LAUNCHES, self.fuses_input)

    def __str__(self) -> str:
        fused = ", input product fused" if self.fuses_input else ""
        return f"{self.family}: {self.teams} x {self.blocks} blocks, {self.tiles} x {self.tile_rows} rows each{fused}"


def wide_plans(problem: Problem, device: Device) -> Iterator[WidePlan]:
    blocks, gates = ceil_div(problem.hidden_size, CHUNK), next_power_of_two(problem.gates)
    capacity = device.processors // (blocks * problem.directions)
    is_plain = not (problem.backward or problem.proj_size or problem.reduced_words or problem.precision == "exact")
    if not (device.has_wgmma and is_plain) or gates > MAX_GATES or blocks > MAX_BLOCKS or not capacity:
        return
    tiles = ceil_div(problem.batch, capacity * TILE_ROWS)
    tile_rows = max(FEWEST_ROWS, ceil_div(problem.batch, capacity * tiles))
    teams = ceil_div(problem.batch, tiles * tile_rows)
    for fuses_input in (False, True) if problem.input_size else (False,):
        plan = WidePlan(blocks, teams, tiles, tile_rows, fuses_input)
        if plan.chunks(problem) * gates * CHUNK * CHUNK * 2 + TABLE_BYTES <= device.shared_bytes:
            yield plan.priced(problem, device)
