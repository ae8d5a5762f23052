"""Plans for the mma scan: one block, a cluster or the whole GPU holds the weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from math import inf, log

from ostinato.backends.problem import Problem
from ostinato.backends.triton import overheads
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.mma.cycles import step_cycles
from ostinato.backends.triton.mma.geometry import TILE_ROWS
from ostinato.backends.triton.mma.teams import Team, possible_teams
from ostinato.backends.triton.overheads import COMPILATION_HANDICAP, PredictedPlan
from ostinato.spec.sizes import ceil_div

MAX_TEAMS = 65535  # the limit of a grid's second axis

# Each team is a compilation. A layer keeps to the few that best cover all batches, unless another is much faster.
FAVOURITES = 3

# What two waves may be predicted to cost if all the sequences turn out to be long. At batch 2048 on an H200 they cost
# 19% with full lengths and saved 21% with ragged ones.
RAGGED_ALLOWANCE = 1.07
SORTING_MICROSECONDS = 20.0  # an estimate, for the argsort of the lengths


@dataclass(frozen=True)
class MmaPlan(PredictedPlan):
    algorithm = "persistent"
    is_portable = False

    team: Team
    teams: int  # for each direction
    tiles: int  # of the batch, which a team takes in turn at every step
    tile_rows: int
    directions_at_once: int
    waves: int  # turns that the device needs to run all teams

    @property
    def fuses_input(self) -> bool:
        return self.team.stages[0].input_product is not None

    @property
    def family(self) -> str:  # type: ignore[override]
        return "mma " + ("grid" if self.team.is_global else "cluster" if self.team.blocks > 1 else "block")

    def waiting_blocks(self, directions: int) -> int:
        return self.team.blocks * (self.teams * self.directions_at_once if self.team.is_global else 1)

    def predict(self, problem: Problem, device: Device) -> float:
        costs, gpu, stages = device.costs.mma, device.costs.gpu, self.team.stages
        step = step_cycles(problem, stages, self.tiles, self.tile_rows, self.waves, costs) / gpu.cycles_per_microsecond
        fragments = max(stage.product.fragments for stage in stages)
        loading = self.waves * (costs.loading + costs.loaded_fragment * fragments)
        loading += SORTING_MICROSECONDS if problem.is_ragged and self.waves > 1 else 0.0
        weights = problem.directions * problem.gates * problem.hidden_size * (problem.proj_size or problem.hidden_size)
        launches = 2 + self.team.is_global
        inputs = 0.0 if self.fuses_input else overheads.input_product_microseconds(problem, device)
        scan = weights / costs.packed_per_microsecond + loading + (problem.steps + problem.backward) * step
        return overheads.with_host(problem, device, launches * gpu.launch + inputs + scan, launches, self.fuses_input)

    def __str__(self) -> str:
        clusters = f" in clusters of {self.team.cluster}" if self.team.is_global and self.team.cluster > 1 else ""
        fused = ", input product fused" if self.fuses_input else ""
        return (
            f"{self.family}: {self.teams} x {self.team.blocks} blocks of {self.team.stages[0].units} units{clusters}, "
            f"{self.tiles} x {self.tile_rows} rows each{fused}"
        )


def mma_plans(problem: Problem, device: Device) -> Iterator[MmaPlan]:
    if not device.has_ptx:
        return
    # Training shares inference's favourites: its own took 0.97 to 1.07 times as long on an H200.
    for team, handicap in _handicaps(problem._replace(batch=0, steps=0, is_ragged=False, saves=False), device):
        plan = _tiled(problem, device, team, handicap)
        if plan and problem.is_ragged and plan.waves == 1 and plan.tiles > 1:
            # One wave lasts as long as its longest sequence. In two, short teams follow long ones.
            in_two = _tiled(problem, device, team, handicap, extra_waves=1)
            if in_two and in_two.microseconds < RAGGED_ALLOWANCE * plan.microseconds:
                plan = in_two.taking(plan.microseconds)
        if plan:
            yield plan


@cache
def _handicaps(layer: Problem, device: Device) -> list[tuple[Team, float]]:
    teams = possible_teams(layer, device)
    samples = [layer._replace(batch=2**power, steps=256) for power in range(13)]
    plans = [[_tiled(sample, device, team, 1.0) for sample in samples] for team in teams]
    logs = [[log(plan.microseconds) if plan else inf for plan in row] for row in plans]
    # Without a favourite, a batch gets the best team at its handicap. Take those that improve most on that.
    best = [min(column) + log(COMPILATION_HANDICAP) for column in zip(*logs, strict=True)]
    favourites = set()
    for _ in range(min(FAVOURITES, len(teams))):
        gains = [sum(old - new for old, new in zip(best, row, strict=True) if new < old) for row in logs]
        if max(gains) < 0.1:
            break
        index = gains.index(max(gains))
        favourites.add(index)
        best = list(map(min, best, logs[index]))
    return [(team, 1.0 if index in favourites else COMPILATION_HANDICAP) for index, team in enumerate(teams)]


def _tiled(problem: Problem, device: Device, team: Team, handicap: float, extra_waves: int = 0) -> MmaPlan | None:
    """Share the batch among as many copies of a team as the device holds."""
    resident = device.resident_clusters[team.cluster - 1] * team.cluster // team.blocks
    if not resident:
        return None
    directions_at_once = problem.directions if resident >= problem.directions or not team.is_global else 1
    capacity = max(1, resident // directions_at_once)
    fewest_waves = ceil_div(problem.batch, capacity * team.max_tiles * TILE_ROWS)
    rows = ceil_div(problem.batch, capacity * (fewest_waves + extra_waves))
    tiles = ceil_div(rows, TILE_ROWS)
    tile_rows = TILE_ROWS if team.is_global else ceil_div(rows, tiles)
    teams = ceil_div(problem.batch, tiles * tile_rows)
    if teams > MAX_TEAMS or (team.is_global and teams > capacity):  # blocks that poll each other must all be resident
        return None
    plan = MmaPlan(team, teams, tiles, tile_rows, directions_at_once, ceil_div(teams * problem.directions, resident))
    return plan.taking(handicap * plan.predict(problem, device))
