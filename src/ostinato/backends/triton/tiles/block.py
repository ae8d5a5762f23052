"""What the two plain-Triton scans share: a block's part of the work, and its states between launches."""

from typing import NamedTuple

import triton
import triton.language as tl

from ostinato.backends.triton.language import Fields, Value, Values, prefetch
from ostinato.backends.triton.step import backward, places
from ostinato.backends.triton.step.places import Place
from ostinato.spec.sequences import Span

PREFETCHED_UNITS = tl.constexpr(16)  # for each instruction: half a line of float32


class StepRange(NamedTuple):
    """The steps of a span that one launch runs."""

    first: int
    last: int
    end: int  # of the last launch


class TileIndex(NamedTuple):
    """Some units of a tile of sequences."""

    direction: Value
    sequence: Value  # a column
    units: Value  # a row
    block: Value
    tile: Value


@triton.jit
def locate(block: Value, tile: Value, CONFIG: tl.constexpr) -> TileIndex:
    sequence = tile * CONFIG.tile.rows + tl.arange(0, CONFIG.tile.rows)[:, None]
    units = block * CONFIG.tile.units + tl.arange(0, CONFIG.tile.units)[None, :]
    return TileIndex(tl.program_id(1), sequence, units, block, tile)


@triton.jit
def place_of(args: Fields, where: TileIndex, span: Span, step: Value, STAGE: tl.constexpr) -> Place:
    request = places.request_place(args, where.direction, span, step, where.sequence, STAGE)
    return places.settle_place(args, where.direction, request, STAGE)


@triton.jit
def prefetch_sources(args: Fields, where: TileIndex, row: Value, CONFIG: tl.constexpr) -> None:
    """Bring a step's sources into L2, which holds no register. Only NVIDIA GPUs can."""
    STAGE: tl.constexpr = CONFIG.stage
    if CONFIG.platform == "cuda":
        COUNT: tl.constexpr = (CONFIG.tile.units + PREFETCHED_UNITS - 1) // PREFETCHED_UNITS
        firsts = where.block * CONFIG.tile.units + PREFETCHED_UNITS * tl.arange(0, COUNT)[None, :]
        units = tl.minimum(firsts, STAGE.width - 1)
        sources = STAGE.step.sources(args, where.direction, places.nearest_row(args, row), units, STAGE)
        for index in tl.static_range(len(sources)):
            prefetch(sources[index], 1)


@triton.jit
def buffer_rows(storage: Value, index: Value, args: Fields, where: TileIndex, PITCH: tl.constexpr) -> Value:
    """Each sequence's address in one of some buffers [directions, batch, PITCH]."""
    return storage + ((index * tl.num_programs(1) + where.direction).to(tl.int64) * args.batch + where.sequence) * PITCH


@triton.jit
def _parked_states(args: Fields, parked: Value, where: TileIndex, STAGE: tl.constexpr) -> Values:
    """Where the float32 states rest between launches, and their mask."""
    first = buffer_rows(parked, 0, args, where, STAGE.cell.states * STAGE.width) + where.units
    addresses = [first + index * STAGE.width for index in tl.tuple(range(STAGE.cell.states))]
    return addresses, (where.sequence < args.batch) & (where.units < STAGE.width)


@triton.jit
def resume(args: Fields, parked: Value, run: StepRange, where: TileIndex, STAGE: tl.constexpr) -> Values:
    if run.first == 0:
        states = places.enter(args, where.direction, where.sequence, where.units, STAGE)
    else:
        addresses, mask = _parked_states(args, parked, where, STAGE)
        states = places.load_all(addresses[STAGE.first_parked_state :], mask)
        states = [places.zeros_over(where.sequence + where.units)] * STAGE.first_parked_state + states
    return states


@triton.jit
def suspend(args: Fields, parked: Value, run: StepRange, where: TileIndex, states: Values, STAGE: tl.constexpr) -> None:
    if run.last == run.end:
        places.leave(args, where.direction, where.sequence, where.units, states, STAGE)
    else:
        addresses, mask = _parked_states(args, parked, where, STAGE)
        for index in tl.static_range(STAGE.first_parked_state, STAGE.cell.states):
            tl.store(addresses[index], states[index], mask)


@triton.jit
def sum_biases(args: Fields, run: StepRange, span: Span, where: TileIndex, sums: Values, STAGE: tl.constexpr) -> None:
    if args.bias_sums is not None:
        totals = [tl.sum(values, 0, keep_dims=True) for values in sums]
        continues = where.units * 0 + span.first + run.first > 0
        backward.add_bias_sums(args, where.direction, where.tile, where.units, totals, continues, STAGE)
