"""Laying a cycle over a GPU. The costs are estimates from an H200's latencies and rates, and are not fitted."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from math import inf, isqrt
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
FETCHING_ROOM = 4 / 3  # times that, for its resident weights and the largest that it fetches together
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
    fetches: bool = False  # whether weights that are not resident are loaded whole, while the block waits
    spares: int = 0  # more blocks, which reduce while the others fetch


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
        fetching = ", fetching weights" * config.fetches
        return f"triton stages: {self.teams} x {config.producers} blocks of {config.rows} rows{waits}{fetching}"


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
    pointwise = [own for own in cycle.stages if isinstance(own, Pointwise)]
    for layout in _plain_layouts(cycle, batch, device):
        yield layout
        if cycle.products:
            spares = layout.rows * (layout.team > 1 and not all(map(_is_by_units, pointwise)))
            has_room = (layout.team + spares) * ceil_div(batch, layout.rows) <= device.processors
            yield layout._replace(fetches=True, spares=spares * has_room)


def _plain_layouts(cycle: Cycle, batch: int, device: Device) -> Iterator[Layout]:
    widest = max(own.size for own in cycle.stages if isinstance(own, Pointwise))
    filling = MAX_ELEMENTS * WARPS * device.warp_lanes // widest  # the rows of one item
    if 8 < filling < min(64, batch) and filling != next_power_of_two(filling):
        yield Layout(filling, 0, 1)
    # As in `TritonBackend.trusts`: a wait between blocks could hang on an AMD GPU.
    has_teams = bool(cycle.products) and device.platform != "hip"
    for rows in (8, 16, 32, 64):
        if rows == 8 or rows < 2 * batch:
            room = device.processors // ceil_div(batch, rows)
            yield Layout(rows, 0, 1)
            for units in (16, 32, 64) if has_teams and room > 1 else ():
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
    threads, itemsizes = WARPS * device.warp_lanes, [own.itemsize for own in matrices]
    precisions: list[Precision] = ["half" if size == 2 else precision for size in itemsizes]
    products = [_product(own, layout, cycle, precisions[own.matrix], device) for own in cycle.products]
    products = _with_weights_placed(products, itemsizes, layout, device)
    stages: list[Units | Product] = []
    cost = 0.0
    for stage in cycle.stages:
        if isinstance(stage, Multiply):
            stages.append(own := products[stage.matrix])
            cost += _product_microseconds(own, itemsizes[stage.matrix], layout)
        else:
            stages.append(each := _pointwise(stage, layout, threads))
            elements, program = ceil_div(each.lines * each.units, threads), stage.program
            work = ROUND_TRIP + REDUCTION * len(program.rounds) + NODE * elements * len(program.body)
            cost += ceil_div(each.items, layout.team) * work
    gathers = len(cycle.products) + sum(isinstance(own, Pointwise) and not _is_by_units(own) for own in cycle.stages)
    cost += TEAM_WAIT * gathers * (layout.team > 1)
    blocks, teams = layout.team + layout.spares, ceil_div(batch, layout.rows)
    config = CycleConfig(cycle.buffers, tuple(stages), device.platform, _math(device), layout.rows, blocks)
    return CyclePlan(config, teams, WARPS, cost * ceil_div(teams * blocks, device.processors))


def _weight_values(own: Product) -> int:
    """Of an item, with their padding."""
    return own.padded_gates * own.tile.units * rounded_up(own.multiply.depth, own.piece_depth)


def _with_weights_placed(
    products: list[Product], itemsizes: list[int], layout: Layout, device: Device
) -> list[Product]:
    sizes = [
        _weight_values(own) * itemsize * (1 + (own.precision == "exact")) if own.items <= layout.team else inf
        for own, itemsize in zip(products, itemsizes, strict=True)
    ]
    room: float = min(RESIDENT_BYTES, device.shared_bytes // 2) * (FETCHING_ROOM if layout.fetches else 1)
    largest_fetched = max((size for size in sizes if layout.fetches and size <= room), default=0)
    room, placed = room - largest_fetched, []
    for own, size in zip(products, sizes, strict=True):
        if size <= room:
            own, room = replace(own, weights_are="resident"), room - size
        elif size <= largest_fetched:
            own = replace(own, weights_are="fetched")
        placed.append(own)
    return placed


def _product_microseconds(own: Product, itemsize: int, layout: Layout) -> float:
    values, tile = _weight_values(own), own.tile
    weights = values * itemsize / BYTES_PER_MICROSECOND
    if own.weights_are == "streamed":
        weights += ROUND_TRIP * (ceil_div(own.multiply.depth, own.piece_depth) - 1)
    elif own.weights_are == "fetched":  # behind one wait, or with spares behind two; a little always shows
        weights = max(weights / 8, weights - TEAM_WAIT * ((layout.team > 1) + (layout.spares > 0)))
    else:
        weights = 0.0
    moved = 4 * layout.rows * (own.multiply.depth + own.padded_gates * tile.units * tile.splits) / BYTES_PER_MICROSECOND
    arithmetic = tile.rows * values / MULTIPLIES_PER_MICROSECOND[own.precision]
    return ceil_div(own.items, layout.team) * (ROUND_TRIP + weights + moved + arithmetic)


def with_waits(plan: CyclePlan, cycle: Cycle) -> CyclePlan:
    config = plan.config
    return replace(plan, config=replace(config, waits=waits_of(cycle, config.stages, config.rows, config.producers)))


def _product(stage: Multiply, layout: Layout, cycle: Cycle, precision: Precision, device: Device) -> Product:
    rows = next_power_of_two(layout.rows)
    most, gates = min(MAX_RESULTS, MAX_SUMS // rows), _gates(cycle, stage) if layout.team > 1 else 1
    gates = gates if next_power_of_two(gates) * layout.units <= most else 1
    width = stage.width // gates
    if gates > 1 or (layout.team > 1 and stage.blocks * ceil_div(width, layout.units) <= layout.team):
        units = layout.units
    else:
        units = min(most, max(16, next_power_of_two(ceil_div(stage.blocks * width, max(layout.team, stage.blocks)))))
    results = next_power_of_two(gates) * units
    # Few results cannot occupy the warps, which then split the contraction.
    splits = WARPS if results <= 64 and results * rows <= 1024 and stage.depth >= 12 * WARPS else 1
    longest = 1 << (PIECE_VALUES // (results + rows) // splits).bit_length() - 1
    depth = max(16, min(longest, next_power_of_two(ceil_div(stage.depth, splits))))
    if layout.fetches:  # all pieces are in flight together, so short ones cost little and pad less
        shorter = (depth >> shift for shift in range(depth.bit_length() - 4))
        depth = min(shorter, key=lambda own: rounded_up(stage.depth, own * splits))
    tile = Tile(rows, units, ceil_div(width, units), depth, splits)
    at_once = layout.fetches and rows * rounded_up(stage.depth, depth * splits) <= PIECE_VALUES
    return Product(precision, device.platform, stage, tile, gates, operands_at_once=at_once)


def _pointwise(stage: Pointwise, layout: Layout, threads: int) -> Units:
    if _is_by_units(stage) and (layout.team > 1 or layout.rows == next_power_of_two(layout.rows)):
        units = min(next_power_of_two(stage.size), layout.units or MAX_ELEMENTS * threads // layout.rows)
        return _units(stage, layout.rows, units, layout.rows)
    if _is_by_units(stage):
        stage = _in_unpadded_groups(stage)
    whole, lines = next_power_of_two(stage.size), next_power_of_two(layout.rows * stage.groups)
    shared = max(threads // whole, next_power_of_two(ceil_div(lines, layout.team)))
    own = _units(stage, max(1, min(lines, shared, MAX_ELEMENTS * threads // whole)), whole, layout.rows)
    return replace(own, first_rank=layout.team) if own.items <= layout.spares else own


def _in_unpadded_groups(stage: Pointwise) -> Pointwise:
    """The same stage, with its one group cut into several whose size is a power of two."""
    size = stage.size & -stage.size
    reads, writes = (
        tuple(own._replace(group_stride=size * own.unit_stride) for own in accesses)
        for accesses in (stage.reads, stage.writes)
    )
    return Pointwise(stage.size // size, size, reads, writes, stage.results)


def loop_microseconds(cycle: Cycle, batch: int, precision: Precision, device: Device) -> float:
    """Of a step in the user's loop, counting an operation for every few nodes."""
    nodes = sum(len(own.program.body) for own in cycle.stages if isinstance(own, Pointwise))
    multiplies = batch * sum(own.blocks * own.width * own.depth for own in cycle.products)
    library = multiplies / (LIBRARY_MULTIPLIES_PER_MICROSECOND[precision] * device.processors)
    return max(LOOP_OPERATION * (2 * len(cycle.products) + nodes), library + len(cycle.stages) + nodes)
