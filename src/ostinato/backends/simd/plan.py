"""Sharing a layer among threads. Directions and sequences come first, since they need no barrier."""

from collections.abc import Iterator
from dataclasses import dataclass

from ostinato.backends.interface import Plan
from ostinato.backends.problem import Problem
from ostinato.backends.simd.cpu import Cpu
from ostinato.backends.simd.worker import UNIT_GRAIN
from ostinato.spec.sizes import ceil_div

# Cycles of a core with two multipliers.
CYCLES_PER_MICROSECOND = 3500
REGION_CYCLES, BARRIER_CYCLES, STEP_CYCLES, CELL_CYCLES_PER_GATE = 8000, 700, 150, 12
L2_BYTES_PER_CYCLE, L3_BYTES_PER_CYCLE, EXCHANGED_BYTES_PER_CYCLE, PACKED_BYTES_PER_CYCLE = 48, 20, 8, 12

CACHED_GROUP, UNCACHED_GROUP = 24, 192  # the most sequences in a group, where the weights stay in L2 and where not
MAX_IN_PLACE_ITEMS = 4
COPY_PENALTY = 0.01


@dataclass(frozen=True)
class SimdPlan(Plan):
    algorithm = family = "simd"

    teams: int
    team: int  # threads, each with some of the units
    groups: int  # of sequences, in each direction
    is_in_place: bool  # whether the weights are multiplied where they lie
    vector_bits: int
    fuses_input = True

    def __str__(self) -> str:
        weights = "in place" if self.is_in_place else "packed"
        sharing = f"{self.teams} x {self.team} threads, {self.groups} groups of sequences"
        return f"simd: {sharing}, {self.vector_bits}-bit vectors, weights {weights}"


def simd_plans(problem: Problem, cpu: Cpu, threads: int) -> Iterator[SimdPlan]:
    """A cell that reduces has all its units in one thread."""
    largest_team = 1 if problem.reduced_words else min(threads, ceil_div(problem.hidden_size, UNIT_GRAIN))
    counts = sorted({threads, *(4**power for power in range((threads.bit_length() + 1) // 2)), max(1, threads // 2)})
    for team in sorted({min(threads // share, largest_team) for share in range(1, threads + 1)}):
        for teams in sorted({min(count // team, problem.directions * problem.batch) for count in counts} - {0}):
            size = CACHED_GROUP if _weight_bytes(problem) / team < cpu.l2_bytes / 2 else UNCACHED_GROUP
            side_by_side = teams // problem.directions if teams % problem.directions == 0 else teams
            groups = min(problem.batch, side_by_side * ceil_div(problem.batch, side_by_side * size))
            is_few = problem.steps * ceil_div(problem.batch, side_by_side) <= MAX_IN_PLACE_ITEMS
            plan = SimdPlan(teams, team, groups, is_few and not problem.backward, 8 * cpu.vector_bytes)
            yield plan.taking(_cycles(problem, cpu, plan) / CYCLES_PER_MICROSECOND)


def _weight_bytes(problem: Problem, with_input: bool = True) -> int:
    width, inputs = problem.proj_size or problem.hidden_size, problem.input_size * (with_input and not problem.backward)
    return problem.hidden_size * (problem.gates * (width + inputs) + problem.proj_size) * _computed_bytes(problem)


def _computed_bytes(problem: Problem) -> int:
    return 8 if problem.precision == "double" else 4


def _cycles(problem: Problem, cpu: Cpu, plan: SimdPlan) -> float:
    rows, tasks = ceil_div(problem.batch, plan.groups), ceil_div(problem.directions * plan.groups, plan.teams)
    share = ceil_div(ceil_div(problem.hidden_size, UNIT_GRAIN), plan.team) / ceil_div(problem.hidden_size, UNIT_GRAIN)
    weights, recurrent = share * _weight_bytes(problem), share * _weight_bytes(problem, with_input=False)
    uncached = max(0.0, recurrent - 0.8 * cpu.l2_bytes)
    reading = (recurrent - uncached) / L2_BYTES_PER_CYCLE + uncached / L3_BYTES_PER_CYCLE
    per_byte, state_bytes = rows / (2 * cpu.vector_bytes), problem.hidden_size * _computed_bytes(problem)
    cell = (
        rows
        * ceil_div(int(share * state_bytes), cpu.vector_bytes)
        * CELL_CYCLES_PER_GATE
        * (problem.gates + problem.extra_values)
    )
    step = STEP_CYCLES + max(recurrent * per_byte, reading) + 0.2 * reading + (weights - recurrent) * per_byte + cell
    if plan.team > 1:
        exchanged = rows * (1 - share) * state_bytes * (problem.gates if problem.backward else 1)
        step += len(problem.stages) * BARRIER_CYCLES * plan.team**0.5 + exchanged / EXCHANGED_BYTES_PER_CYCLE
    if uncached:  # each team has a copy of the weights, and the copies compete for L3 and for memory
        step *= 1 + COPY_PENALTY * plan.teams
    loading = weights / (L2_BYTES_PER_CYCLE if plan.is_in_place else PACKED_BYTES_PER_CYCLE)
    loading *= ceil_div(problem.directions, plan.teams)
    return REGION_CYCLES * (plan.teams * plan.team > 1) + loading + tasks * problem.steps * step
