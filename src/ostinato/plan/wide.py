"""Plans for the wide scan, which serves the forward pass of large batches on Hopper."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from ostinato.plan.overheads import LAUNCH_MICROSECONDS, input_product_microseconds, with_host
from ostinato.plan.problem import Device, Problem, ceil_div, next_power_of_two

TILE_ROWS = 128
CHUNK = 32  # a block's units, and so one piece of the operand
MAX_GATES, MAX_BLOCKS = 4, 32  # a thread holds two products' sums, and a row's scales make one chunk
TABLE_BYTES = 4096  # of shared memory, for the biases and the weights' scales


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
    tile_rows = 16 * ceil_div(problem.batch, 16 * capacity * tiles)
    teams = ceil_div(problem.batch, tiles * tile_rows)
    for fuses_input in (False, True) if problem.input_size else (False,):
        chunks = blocks + fuses_input * ceil_div(problem.input_size, CHUNK)
        if chunks * gates * CHUNK * CHUNK * 2 + TABLE_BYTES > device.shared_bytes:
            continue
        step = tiles * (2.5 + 0.15 * chunks)
        inputs = 0.0 if fuses_input else input_product_microseconds(problem, device)
        total = 4 * LAUNCH_MICROSECONDS + 15 + problem.steps * step + inputs
        yield WidePlan(blocks, teams, tiles, tile_rows, fuses_input, with_host(problem, total, 5, fuses_input))
