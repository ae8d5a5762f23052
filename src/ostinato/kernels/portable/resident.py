"""The persistent scan in plain Triton. A block owns some units of some sequences, and keeps its weights on the chip.

It holds either the weights that make its units' products, and gathers the whole operand from its team; or those that
multiply its own part of the operand, and mails partial sums. Backward's operand is as wide as all the gates, so there
the sums are the smaller message. A team of one block sends nothing.
"""

import triton
import triton.language as tl

from ostinato.kernels.portable.block import (
    Turn,
    Where,
    buffer_rows,
    load_sources,
    locate,
    place_of,
    prefetch_sources,
    resume,
    suspend,
)
from ostinato.kernels.portable.exchange import await_message, buffer_of, finish_message, read_words, write_words
from ostinato.kernels.portable.product import (
    add_product,
    by_gate,
    load_by_operand,
    load_by_result,
    no_sums,
    operand_depths,
    own_operand,
    short_of_overflow,
    to_published,
)
from ostinato.kernels.sweeps.places import of_direction, own_span, rows_in_steps, zeros_over
from ostinato.kernels.sweeps.reduction import real_units
from ostinato.kernels.values import Fields, Value, Values, pairwise_sum
from ostinato.sequences import Span

PREFETCHED_STEPS = tl.constexpr(6)  # several times the latency of memory


@triton.jit
def _gather(rows: Value, has_row: Value, weights: Values, number: Value, PART: tl.constexpr) -> Values:
    sums = no_sums(PART)
    for first in tl.static_range(0, len(weights), PART.reads_at_once):
        addresses, masks = (), ()
        for piece in tl.static_range(first, min(first + PART.reads_at_once, len(weights))):
            depth = operand_depths(piece * PART.piece_depth, PART)
            addresses += (tl.trans(rows) + depth,)
            masks += (tl.trans(has_row) & (depth < PART.stage.shape.depth + PART.readable_padding),)
        pieces = read_words(addresses, masks, number, PART)
        for index in tl.static_range(len(pieces)):
            sums = add_product(sums, weights[first + index], short_of_overflow(pieces[index], PART), PART)
    return by_gate(sums, PART)


@triton.jit
def _add_mail(own_columns: Value, has_row: Value, number: Value, PART: tl.constexpr) -> Values:
    BLOCKS: tl.constexpr = PART.tile.blocks
    terms = ()
    for first in tl.static_range(0, BLOCKS, PART.reads_at_once):
        addresses = ()
        for sender in tl.static_range(first, min(first + PART.reads_at_once, BLOCKS)):
            addresses += (own_columns + sender * (BLOCKS * PART.tile.units),)
        terms += (pairwise_sum(read_words(addresses, (has_row,) * len(addresses), number, PART)),)
    return (pairwise_sum(terms),)


@triton.jit
def _receive(args: Fields, link: Fields, where: Where, weights: Values, number: Value, PART: tl.constexpr) -> Values:
    """The products of this block's units."""
    await_message(link.operand_counters, where, number, PART)
    rows = buffer_rows(link.operands, buffer_of(number), args, where, PART.message_pitch)
    if PART.multiplies_own:
        products = _add_mail(rows + where.units, where.sequence < args.batch, number, PART)
    else:
        products = _gather(rows, where.sequence < args.batch, weights, number, PART)
    return products


@triton.jit
def _send(
    args: Fields, link: Fields, where: Where, weights: Values, operand: Values, number: Value, PART: tl.constexpr
) -> None:
    STAGE: tl.constexpr = PART.stage
    rows = buffer_rows(link.published, number & 1, args, where, PART.published_pitch)
    has_row = where.sequence < args.batch
    if PART.multiplies_own:
        WIDTH: tl.constexpr = PART.tile.blocks * PART.tile.units
        own = own_operand(operand, where.units, PART)
        for piece in tl.static_range(len(weights)):
            result = piece * PART.tile.depth + tl.arange(0, PART.tile.depth)[:, None]
            sums = add_product(None, weights[piece], own, PART)
            address = tl.trans(rows) + where.block * WIDTH + result
            write_words(address, sums, tl.trans(has_row) & (result < WIDTH), number, PART)
    else:
        for gate in tl.static_range(STAGE.published_gates):
            address, mask = rows + gate * STAGE.width + where.units, has_row & (where.units < STAGE.width)
            write_words(address, to_published(operand[gate], PART), mask, number, PART)
    finish_message(link.published_counters, where, PART)


@triton.jit
def _multiply_alone(weights: Values, operand: Values, where: Where, PART: tl.constexpr) -> Values:
    return by_gate(add_product(None, weights[0], own_operand(operand, where.units, PART), PART), PART)


@triton.jit
def _scan_tile(
    args: Fields, link: Fields, turn: Turn, span: Span, where: Where, weights: Values, PART: tl.constexpr
) -> None:
    STAGE: tl.constexpr = PART.stage
    unit_values = STAGE.sweep.unit_values(args, where.direction, where.sequence, where.units, STAGE)
    across = (real_units(where.sequence, where.units, STAGE),)
    states = resume(args, link.parked, turn, where, STAGE)
    operand = (zeros_over(where.sequence + where.units),) * STAGE.published_gates if STAGE.backward else states[:1]
    own, step = own_span(args, where.direction, span, STAGE), turn.first
    loaded = load_sources(args, where, place_of(args, where, own, step, STAGE), STAGE)
    rows_ahead = rows_in_steps(args, where.direction, PREFETCHED_STEPS, STAGE)
    while step < turn.last:
        prepared = STAGE.sweep.prepare(loaded, unit_values, across, STAGE)
        place = place_of(args, where, own, step, STAGE)  # carried over, it would change its layout at every step
        if PART.exchange == "none":
            products = _multiply_alone(weights, operand, where, PART)
        else:
            products = _receive(args, link, where, weights, step - STAGE.opens * 1, PART)
        loaded = load_sources(args, where, place_of(args, where, own, step + 1, STAGE), STAGE)
        if PART.exchange == "none" or not STAGE.backward:  # a team's backward pass lost up to 10% by it
            prefetch_sources(args, where, place.row + rows_ahead, PART)
        states, published, results = STAGE.sweep.advance(args, prepared, products, states, place, across, STAGE)
        if PART.exchange == "none":
            operand = published
        else:
            _send(args, link, where, weights, published, step, PART)
        unit_values = STAGE.sweep.write(args, where.direction, place, where.units, results, unit_values, STAGE)
        step += 1
    suspend(args, link.parked, turn, span, where, states, unit_values, STAGE)


@triton.jit
def _scan_stage(
    args: Fields, link: Fields, turn: Turn, span: Span, block: Value, TEAM_BLOCKS: tl.constexpr, PART: tl.constexpr
) -> None:
    matrix = of_direction(link.matrices, tl.program_id(1))
    if PART.multiplies_own and PART.stage.backward:
        weights = load_by_operand(matrix, block, PART)
    else:
        weights = load_by_result(matrix, block, PART)
    tile = tl.program_id(0) // TEAM_BLOCKS
    while tile * PART.tile.rows < args.batch:
        _scan_tile(args, link, turn, span, locate(block, tile, PART), weights, PART)
        tile += tl.num_programs(0) // TEAM_BLOCKS


@triton.jit
def resident_scan(arguments: Fields, links: Fields, turn: Turn, span: Span, PARTS: tl.constexpr) -> None:
    """With two stages, the first blocks of a team run one and the rest the other."""
    FIRST: tl.constexpr = PARTS.parts[0]
    block = tl.program_id(0) % PARTS.blocks
    if PARTS.count == 1 or block < FIRST.tile.blocks:
        _scan_stage(arguments[0], links[0], turn, span, block, PARTS.blocks, FIRST)
    else:
        _scan_stage(arguments[1], links[1], turn, span, block - FIRST.tile.blocks, PARTS.blocks, PARTS.parts[-1])
