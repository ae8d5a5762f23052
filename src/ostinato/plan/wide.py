"""Plans for the wide scan, which serves the forward pass of large batches on Hopper."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from ostinato.plan.overheads import input_product_microseconds, with_host
from ostinato.plan.problem import Device, Problem, ceil_div, next_power_of_two

TILE_ROWS = 128
FEWEST_ROWS = 96  # idle rows spread the stores over more teams, but are multiplied all the same
CHUNK = 32  # a block's units, and so one piece of the operand
MAX_GATES = 4  # a thread holds the sums of two products
MAX_BLOCKS = 32  # each reads all of h, so the traffic grows with their square
TABLE_BYTES = 4096  # of shared memory, for the biases and the weights' scales
LAUNCHES = 5  # scaling both matrices and x, clearing the counters, and the scan
LOADING_MICROSECONDS = 25.0  # scaling the weights, and bringing them to shared memory
SCALED_VALUES_PER_MICROSECOND = 6.3e5  # four bytes in and two out, at the 3.8 TB/s measured on an H200


@dataclass(frozen=True)
class WidePlan:
    algorithm: ClassVar[str] = "persistent"
    family: ClassVar[str] = "hopper wide"

    blocks: int  # in a team
    teams: int  # for each direction
    tiles: int  # of the batch, which a team takes in turn at every step
    tile_rows: int
    fuses_input: bool
    microseconds: float  # a prediction, for ranking

    def waiting_blocks(self, directions: int) -> int:
        return self.blocks * self.teams * directions

    def __str__(self) -> str:
        fused = ", input product fused" if self.fuses_input else ""
        return f"{self.family}: {self.teams} x {self.blocks} blocks, {self.tiles} x {self.tile_rows} rows each{fused}"


def wide_plans(problem: Problem, device: Device) -> Iterator[WidePlan]:
    blocks, gates = ceil_div(problem.hidden_size, CHUNK), next_power_of_two(problem.gates)
    capacity = device.processors // (blocks * problem.directions)
    is_plain = not (problem.backward or problem.proj_size or problem.reduced_words or problem.precision == "exact")
    if not is_plain or gates > MAX_GATES or blocks > MAX_BLOCKS or not capacity:
        return
    tiles = ceil_div(problem.batch, capacity * TILE_ROWS)
    tile_rows = max(FEWEST_ROWS, ceil_div(problem.batch, capacity * tiles))
    teams = ceil_div(problem.batch, tiles * tile_rows)
    for fuses_input in (False, True) if problem.input_size else (False,):
        chunks = blocks + fuses_input * ceil_div(problem.input_size, CHUNK)
        if chunks * gates * CHUNK * CHUNK * 2 + TABLE_BYTES > device.shared_bytes:
            continue
        moved_values = problem.gates * ((not fuses_input) + problem.saves) + problem.extra_values
        step = tiles * (3.6 + 0.11 * chunks + 0.45 * moved_values)  # fitted to 128 to 512 units on an H200
        inputs = input_product_microseconds(problem, device)
        if fuses_input:  # a float32 x is scaled first
            size = problem.steps * problem.batch * problem.input_size * (problem.precision == "tf32")
            inputs = size / SCALED_VALUES_PER_MICROSECOND
        total = LOADING_MICROSECONDS + problem.steps * step + inputs
        yield WidePlan(blocks, teams, tiles, tile_rows, fuses_input, with_host(problem, total, LAUNCHES, fuses_input))
