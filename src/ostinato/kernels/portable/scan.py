"""The plain-Triton scan. One launch covers a range of steps: all of them (persistent) or one (stepwise).

A block owns some units of some sequences. At each step it multiplies the operand that its team published, runs
the cell, and publishes its part of the next operand in global memory. There are two operand buffers: a block
writes number n + 2 only after every block has published n + 1, and so has finished reading n.

Within a launch a counter orders this. The block's barrier puts all its stores before one thread's releasing add,
and a reader's acquiring load of the counter comes before the barrier that shares the value with its block.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ostinato.kernels.portable.product import add_resident, add_streamed, by_gate, load_resident, no_sums, round_to_tf32
from ostinato.kernels.sweeps.backward import add_bias_sums
from ostinato.kernels.sweeps.places import (
    Place,
    enter,
    leave,
    load_all,
    of_direction,
    own_span,
    request_place,
    settle_place,
)
from ostinato.kernels.sweeps.reduction import real_units
from ostinato.kernels.values import Fields, Value, Values
from ostinato.sequences import Span

MAX_POLLS = tl.constexpr(1 << 26)  # tens of seconds; only a broken launch waits that long
COUNTER_STRIDE = tl.constexpr(32)  # a cache line each


class Where(NamedTuple):
    """A block's part of the work."""

    direction: Value
    sequence: Value  # a column
    units: Value  # a row
    first_unit: Value
    counter: Value  # its team's offset among the counters


@triton.jit
def _await_count(counter: Value, count: Value, PART: tl.constexpr) -> None:
    polls = 0
    while tl.atomic_add(counter, 0, sem="acquire") < count:
        polls += 1
        if polls == MAX_POLLS:
            tl.inline_asm_elementwise(PART.trap, PART.trap_constraint, [], tl.int32, False, 1)


@triton.jit
def _operand_rows(buffers: Value, number: Value, args: Fields, where: Where, PITCH: tl.constexpr) -> Value:
    return (
        buffers
        + ((number % 2 * tl.num_programs(1) + where.direction).to(tl.int64) * args.batch + where.sequence) * PITCH
    )


@triton.jit
def _multiply(args: Fields, link: Fields, where: Where, weights: Values, step: Value, PART: tl.constexpr) -> Values:
    """Wait for operand number `step`, and multiply it. Number 0 of a step's first stage is the initial output."""
    STAGE: tl.constexpr = PART.stage
    if PART.waits:
        _await_count(link.operand_counters + where.counter, (step + 1 - STAGE.opens * 1) * PART.producers, PART)
    rows = _operand_rows(link.operands, step, args, where, PART.operand.row_stride)
    has_row = where.sequence < args.batch
    if link.first_operand is not None:
        first_row = (args.first_slot + where.direction).to(tl.int64) * args.batch + where.sequence
        rows = tl.where(step == 0, link.first_operand + first_row * STAGE.shape.depth, rows)
    sums = no_sums(PART)
    if PART.method == "resident":
        sums = add_resident(sums, weights, rows, has_row, PART)
    elif (
        not (PART.method == "direct" and STAGE.opens and link.first_operand is None) or step > 0
    ):  # else the operand is zero
        sums = add_streamed(sums, weights, where.first_unit, rows, has_row, PART.weights, PART.operand, PART)
    return by_gate(sums, PART)


@triton.jit
def _load_products(args: Fields, link: Fields, where: Where, PART: tl.constexpr) -> Values:
    STAGE: tl.constexpr = PART.stage
    rows = _operand_rows(link.products, 0, args, where, PART.products_pitch) + where.units
    mask = (where.sequence < args.batch) & (where.units < STAGE.width)
    products = ()
    for gate in tl.static_range(STAGE.shape.product_gates):
        products += (tl.load(rows + gate * STAGE.width, mask, 0).to(tl.float32),)
    return products


@triton.jit
def _load_sources(args: Fields, link: Fields, where: Where, place: Place, PART: tl.constexpr) -> Values:
    STAGE: tl.constexpr = PART.stage
    if STAGE.input_size:
        x = args.x + place.row.to(tl.int64) * STAGE.input_size
        matrix = of_direction(link.input_matrices, where.direction)
        sums = add_streamed(no_sums(PART), matrix, where.first_unit, x, place.active, PART.inputs, PART.inputs, PART)
        loaded = by_gate(sums, PART)
    else:
        sources = STAGE.sweep.sources(args, where.direction, place.row, where.units, STAGE)
        loaded = load_all(sources, place.active & (where.units < STAGE.width))
    return loaded


@triton.jit
def _publish(args: Fields, link: Fields, where: Where, operand: Values, number: Value, PART: tl.constexpr) -> None:
    STAGE: tl.constexpr = PART.stage
    rows = _operand_rows(link.published, number, args, where, PART.published_pitch)
    mask = (where.sequence < tl.where(number < link.publications, args.batch, 0)) & (where.units < STAGE.width)
    for gate in tl.static_range(STAGE.published_gates):
        values = operand[gate]
        if PART.rounds_published:
            values = round_to_tf32(values)
        tl.store(rows + gate * STAGE.width + where.units, values, mask)
    if PART.method == "resident":
        tl.debug_barrier()
    if PART.waits:
        tl.atomic_add(link.published_counters + where.counter, 1, sem="release")


@triton.jit
def _parked_states(args: Fields, link: Fields, where: Where, STAGE: tl.constexpr) -> Values:
    """Where the float32 states rest between launches, and their mask."""
    direction, sequence, units = where.direction, where.sequence, where.units
    first = link.parked + (direction.to(tl.int64) * args.batch + sequence) * (STAGE.cell.states * STAGE.width) + units
    addresses = ()
    for index in tl.static_range(STAGE.cell.states):
        addresses += (first + index * STAGE.width,)
    return addresses, (sequence < args.batch) & (units < STAGE.width)


@triton.jit
def _scan_tile(
    args: Fields, link: Fields, turn: Fields, span: Span, tile: Value, where: Where, weights: Values, PART: tl.constexpr
) -> None:
    STAGE: tl.constexpr = PART.stage
    direction, sequence, units = where.direction, where.sequence, where.units
    unit_values = STAGE.sweep.unit_values(args, direction, sequence, units, STAGE)
    parked, parked_mask = _parked_states(args, link, where, STAGE)
    if turn.first == 0:
        states = enter(args, direction, sequence, units, STAGE)
    else:
        states = load_all(parked, parked_mask)

    across = (real_units(sequence, units, STAGE),)
    own, step = own_span(args, direction, span, STAGE), turn.first
    while step < turn.last:
        place = settle_place(args, direction, request_place(args, direction, own, step, sequence, STAGE), STAGE)
        # Loads hide behind a wait for other blocks; before a long product they would only hold registers.
        if PART.method == "resident" or STAGE.input_size:
            loaded = _load_sources(args, link, where, place, PART)
        if link.products is None:
            products = _multiply(args, link, where, weights, step, PART)
        else:
            products = _load_products(args, link, where, PART)
        if not (PART.method == "resident" or STAGE.input_size):
            loaded = _load_sources(args, link, where, place, PART)
        prepared = STAGE.sweep.prepare(loaded, unit_values, across, STAGE)
        states, operand, results = STAGE.sweep.advance(args, prepared, products, states, place, across, STAGE)
        _publish(args, link, where, operand, step + STAGE.closes * 1, PART)
        unit_values = STAGE.sweep.write(args, direction, place, units, results, unit_values, STAGE)
        step += 1

    if args.bias_sums is not None:
        sums = [tl.sum(values, 0, keep_dims=True) for values in unit_values]
        add_bias_sums(args, direction, tile, units, sums, units * 0 + span.first + turn.first > 0, STAGE)
    if turn.last == span.steps:
        leave(args, direction, sequence, units, states, STAGE)
    else:
        for index in tl.static_range(STAGE.cell.states):
            tl.store(parked[index], states[index], parked_mask)


@triton.jit
def _scan_stage(
    args: Fields, link: Fields, turn: Fields, span: Span, block: Value, team: Value, PART: tl.constexpr
) -> None:
    direction = tl.program_id(1)
    units = block * PART.tile.units + tl.arange(0, PART.tile.units)[None, :]
    weights = of_direction(link.matrices, direction)
    if PART.method == "resident":
        weights = load_resident(weights, block * PART.tile.units, PART)
    tile = team
    while tile * PART.tile.rows < args.batch:
        sequence = tile * PART.tile.rows + tl.arange(0, PART.tile.rows)[:, None]
        counter = (tile * PART.stage.directions + direction) * COUNTER_STRIDE
        _scan_tile(
            args,
            link,
            turn,
            span,
            tile,
            Where(direction, sequence, units, block * PART.tile.units, counter),
            weights,
            PART,
        )
        tile += turn.teams


@triton.jit
def portable_scan(arguments: Fields, links: Fields, turn: Fields, span: Span, PARTS: tl.constexpr) -> None:
    """With two stages, the first blocks of a team run one and the rest the other."""
    FIRST: tl.constexpr = PARTS.parts[0]
    LAST: tl.constexpr = PARTS.parts[-1]
    block, team = tl.program_id(0) % PARTS.blocks, tl.program_id(0) // PARTS.blocks
    if PARTS.count == 1:
        _scan_stage(arguments[0], links[0], turn, span, block, team, FIRST)
    elif block < FIRST.tile.blocks:
        _scan_stage(arguments[0], links[0], turn, span, block, team, FIRST)
    else:
        _scan_stage(arguments[1], links[1], turn, span, block - FIRST.tile.blocks, team, LAST)
