"""Laying a cycle over a GPU. The costs are estimates from an H200's latencies and rates, and are not fitted."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from math import isqrt
from typing import NamedTuple

import torch

from ostinato.backends.triton.codegen import lower_stage
from ostinato.backends.triton.cycle.config import CycleConfig, LanesConfig, Product, Units
from ostinato.backends.triton.cycle.hazards import waits_of
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.tiles.plan import Tile
from ostinato.cells.affine import linear_part
from ostinato.spec.cycle import Cycle, Multiply, Pointwise
from ostinato.spec.layer import Precision
from ostinato.spec.sizes import ceil_div, next_power_of_two, rounded_up

WARPS = 8
MAX_GATES, MAX_RESULTS, MAX_SUMS = 8, 256, 8192  # of an item
PIECE_VALUES = 12288  # of both factors, in flight at once: 48 registers of each thread
RESIDENT_BYTES = 96 * 1024  # of a block's weights: 96 registers of each thread
MAX_ELEMENTS = 4  # of an item's tensors in a thread, unless it must hold a whole group

# Microseconds.
TEAM_WAIT, ROUND_TRIP, REDUCTION, NODE = 1.2, 0.45, 0.15, 0.002
BYTES_PER_MICROSECOND = 80e3  # from L2 to one processor
MULTIPLIES_PER_MICROSECOND = {"half": 1.6e6, "tf32": 0.6e6, "exact": 0.15e6}  # in one processor
LIBRARY_MULTIPLIES_PER_MICROSECOND = {"half": 2.4e6, "tf32": 1.2e6, "exact": 0.18e6}
LOOP_OPERATION = 4.0  # on the host

AHEAD_REGISTERS, MAX_AHEAD, MAX_UNROLLED_NODES = 64, 16, 640  # for a lane's inputs; steps; and the code of those
# Chunks of time do the work twice, in two launches.
FULL_WARPS, LEAST_CHUNKS, LEAST_CHUNKED_STEPS, MAX_AFFINE_STATES = 20, 6, 512, 6
CHUNK_AHEAD = 4  # their many warps hide the rest of the latency


class Layout(NamedTuple):
    rows: int
    units: int  # of an item, in the stages where a block keeps to its own units
    team: int


@dataclass(frozen=True)
class CyclePlan:
    config: CycleConfig
    teams: int
    warps: int
    microseconds: float = 0.0  # of a step

    def __str__(self) -> str:
        config = self.config
        if isinstance(config, LanesConfig):
            return f"triton lanes: {self.teams} blocks of {self.warps} warps" + ", affine in its states" * bool(
                config.linear
            )
        waits = f", {config.waits.count('team')} waits a step" * (config.producers > 1)
        return f"triton stages: {self.teams} x {config.producers} blocks of {config.rows} rows{waits}"


def _math(device: Device) -> str:
    return "accurate" if device.has_ptx else "portable"


def _units(stage: Pointwise, lines: int, units: int, rows: int) -> Units:
    items = ceil_div(rows * stage.groups, lines) * ceil_div(stage.size, units)
    return Units(*stage[:4], lower_stage(stage), lines, units, items)


def lanes_plan(cycle: Cycle, batch: int, device: Device) -> CyclePlan:
    """Few lanes are bound by latency, so they spread out and load far ahead. Many are bound by memory."""
    (stage,), after = cycle.stages, dict(cycle.carries)
    assert isinstance(stage, Pointwise)
    warps = ceil_div(batch * stage.groups * stage.size, device.warp_lanes * device.processors)  # for each processor
    elements, warps = 4 if warps >= 64 else 2 if warps >= 32 else 1, 4 if warps >= 8 else 1
    count = 4096 if device.platform == "interpreter" else elements * warps * device.warp_lanes
    units = min(count, next_power_of_two(stage.size), max(device.warp_lanes, stage.size & -stage.size))
    held = tuple(at for at, own in enumerate(stage.writes) if own.buffer in after.values())
    written = {stage.writes[at]: place for place, at in enumerate(held)}
    states = tuple(
        written[own._replace(buffer=after[own.buffer])] if own.buffer in after else -1 for own in stage.reads
    )
    own = _units(stage, count // units, units, 1)
    config = LanesConfig(cycle.buffers, (own,), device.platform, _math(device), held=held, state_of_read=states)
    most = (
        AHEAD_REGISTERS // (2 * elements * max(1, len(config.streams))),
        MAX_UNROLLED_NODES // (elements * len(stage.program.body) + 1),
    )
    ahead = 2 if device.platform == "interpreter" else max(1, min(MAX_AHEAD, *most))
    variables = [node for node, state in zip(stage.arguments, states, strict=True) if state >= 0]
    if len(held) <= MAX_AFFINE_STATES and (linear := linear_part(tuple(stage.results[at] for at in held), variables)):
        config = replace(config, linear=replace(own, function=lower_stage(stage._replace(results=linear))))
    return CyclePlan(replace(config, ahead=ahead), ceil_div(batch * stage.groups, own.lines) * own.chunks, warps)


def chunk_length(plan: CyclePlan, steps: int, device: Device) -> int:
    """Of the chunks of time that lanes run at once. Each passes through the maps of all before it, hence the root."""
    config, idle = plan.config, FULL_WARPS * device.processors // (plan.teams * plan.warps)
    assert isinstance(config, LanesConfig)
    chunks = min(idle, isqrt(steps)) if config.linear and steps >= LEAST_CHUNKED_STEPS else 1
    return rounded_up(ceil_div(steps, chunks), min(config.ahead, CHUNK_AHEAD)) if chunks >= LEAST_CHUNKS else steps


def stages_plans(
    cycle: Cycle, batch: int, precision: Precision, matrices: tuple[torch.dtype, ...], device: Device
) -> list[CyclePlan]:
    """The fastest by prediction first. Their waits are filled in by `with_waits`, which takes longer."""
    plans = [plan_of(layout, cycle, batch, precision, matrices, device) for layout in layouts(cycle, batch, device)]
    if device.platform == "interpreter":
        return sorted(plans, key=lambda plan: (plan.config.producers, plan.teams))
    return sorted(plans, key=lambda plan: plan.microseconds)


def layouts(cycle: Cycle, batch: int, device: Device) -> Iterator[Layout]:
    for rows in (8, 16, 32, 64):
        if rows == 8 or rows < 2 * batch:
            room = device.processors // ceil_div(batch, rows)
            yield Layout(rows, 0, 1)
            for units in (16, 32, 64) if cycle.products and room > 1 else ():
                items = max(own.blocks * ceil_div(own.width // _gates(cycle, own), units) for own in cycle.products)
                if items > 1:
                    yield Layout(rows, units, ceil_div(items, ceil_div(items, room)))


def _is_by_units(stage: Pointwise) -> bool:
    return stage.groups == 1 and not stage.program.rounds and all(own.unit_stride for own in stage.writes)


@cache
def _gates(cycle: Cycle, product: Multiply) -> int:
    """With as many as the stage that reads its results has, a block reads only what it has made itself."""
    stages = (own for own in cycle.stages if isinstance(own, Pointwise))
    reader = next((own for own in stages if any(read.buffer == product.result for read in own.reads)), None)
    if reader is None or product.blocks > 1 or not _is_by_units(reader) or product.width % reader.size:
        return 1
    return gates if (gates := product.width // reader.size) <= MAX_GATES else 1


def plan_of(
    layout: Layout, cycle: Cycle, batch: int, precision: Precision, matrices: tuple[torch.dtype, ...], device: Device
) -> CyclePlan:
    stages: list[Units | Product] = []
    room, cost = min(RESIDENT_BYTES, device.shared_bytes // 2), 0.0
    for stage in cycle.stages:
        if isinstance(stage, Multiply):
            itemsize = matrices[stage.matrix].itemsize
            own = _product(stage, layout, cycle, "half" if itemsize == 2 else precision, device)
            results, pieces = own.padded_gates * own.tile.units, ceil_div(stage.depth, own.piece_depth)
            size = results * pieces * own.piece_depth * itemsize
            if own.items <= layout.team and (held := size * (1 + (own.precision == "exact"))) <= room:
                own, room, size = replace(own, is_resident=True), room - held, 0
            moved = (size + 4 * layout.rows * (stage.depth + results * own.tile.splits)) / BYTES_PER_MICROSECOND
            arithmetic = layout.rows * results * pieces * own.piece_depth / MULTIPLIES_PER_MICROSECOND[own.precision]
            cost += ceil_div(own.items, layout.team) * (
                ROUND_TRIP * (1 if own.is_resident else pieces) + moved + arithmetic
            )
            stages.append(own)
        else:
            stages.append(each := _pointwise(stage, layout, WARPS * device.warp_lanes))
            elements, program = ceil_div(each.lines * each.units, WARPS * device.warp_lanes), stage.program
            work = ROUND_TRIP + REDUCTION * len(program.rounds) + NODE * elements * len(program.body)
            cost += ceil_div(each.items, layout.team) * work
    gathers = len(cycle.products) + sum(isinstance(own, Pointwise) and not _is_by_units(own) for own in cycle.stages)
    cost += TEAM_WAIT * gathers * (layout.team > 1)
    config = CycleConfig(cycle.buffers, tuple(stages), device.platform, _math(device), layout.rows, layout.team)
    teams = ceil_div(batch, layout.rows)
    return CyclePlan(config, teams, WARPS, cost * ceil_div(teams * layout.team, device.processors))


def with_waits(plan: CyclePlan, cycle: Cycle) -> CyclePlan:
    config = plan.config
    return replace(plan, config=replace(config, waits=waits_of(cycle, config.stages, config.rows, config.producers)))


def _product(stage: Multiply, layout: Layout, cycle: Cycle, precision: Precision, device: Device) -> Product:
    most, gates = min(MAX_RESULTS, MAX_SUMS // layout.rows), _gates(cycle, stage) if layout.team > 1 else 1
    gates = gates if next_power_of_two(gates) * layout.units <= most else 1
    width = stage.width // gates
    if gates > 1 or (layout.team > 1 and stage.blocks * ceil_div(width, layout.units) <= layout.team):
        units = layout.units
    else:
        units = min(most, max(16, next_power_of_two(ceil_div(stage.blocks * width, max(layout.team, stage.blocks)))))
    results = next_power_of_two(gates) * units
    # Few results cannot occupy the warps, which then split the contraction.
    splits = WARPS if results <= 64 and results * layout.rows <= 1024 and stage.depth >= 12 * WARPS else 1
    longest = 1 << (PIECE_VALUES // (results + layout.rows) // splits).bit_length() - 1
    depth = max(16, min(longest, next_power_of_two(ceil_div(stage.depth, splits))))
    return Product(
        precision, device.platform, stage, Tile(layout.rows, units, ceil_div(width, units), depth, splits), gates, False
    )


def _pointwise(stage: Pointwise, layout: Layout, threads: int) -> Units:
    whole, lines = next_power_of_two(stage.size), next_power_of_two(layout.rows * stage.groups)
    if _is_by_units(stage):
        return _units(stage, lines, min(whole, layout.units or MAX_ELEMENTS * threads // lines), layout.rows)
    shared = max(threads // whole, next_power_of_two(ceil_div(lines, layout.team)))
    return _units(stage, max(1, min(lines, shared, MAX_ELEMENTS * threads // whole)), whole, layout.rows)


def loop_microseconds(cycle: Cycle, batch: int, precision: Precision, device: Device) -> float:
    """Of a step in the user's loop, counting an operation for every few nodes."""
    nodes = sum(len(own.program.body) for own in cycle.stages if isinstance(own, Pointwise))
    multiplies = batch * sum(own.blocks * own.width * own.depth for own in cycle.products)
    library = multiplies / (LIBRARY_MULTIPLIES_PER_MICROSECOND[precision] * device.processors)
    return max(LOOP_OPERATION * (2 * len(cycle.products) + nodes), library + len(cycle.stages) + nodes)
