"""The persistent scan in plain Triton. A block owns some units of some sequences, and keeps its weights on the chip.

It holds either the weights that make its units' products, and gathers the whole operand from its team; or those that
multiply its own part of the operand, and sends partial sums. Backward's operand is as wide as all the gates, so there
the sums are the smaller message. A team of one block sends nothing.
"""

import triton
import triton.language as tl

from ostinato.backends.triton.language.values import Fields, Value, Values, pairwise_sum
from ostinato.backends.triton.persistent.exchange import (
    await_message,
    buffer_of,
    finish_message,
    read_words,
    write_words,
)
from ostinato.backends.triton.step.places import of_direction, own_span, rows_in_steps, zeros_over
from ostinato.backends.triton.step.reduction import real_units
from ostinato.backends.triton.tiles.block import (
    StepRange,
    TileIndex,
    buffer_rows,
    load_sources,
    locate,
    place_of,
    prefetch_sources,
    resume,
    suspend,
)
from ostinato.backends.triton.tiles.product import (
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
from ostinato.spec.sequences import Span

PREFETCHED_STEPS = tl.constexpr(6)  # several times the latency of memory


@triton.jit
def _gather(rows: Value, has_row: Value, weights: Values, number: Value, CONFIG: tl.constexpr) -> Values:
    sums = no_sums(CONFIG)
    for first in tl.static_range(0, len(weights), CONFIG.reads_at_once):
        addresses, masks = (), ()
        for piece in tl.static_range(first, min(first + CONFIG.reads_at_once, len(weights))):
            depth = operand_depths(piece * CONFIG.piece_depth, CONFIG)
            addresses += (tl.trans(rows) + depth,)
            masks += (tl.trans(has_row) & (depth < CONFIG.stage.shape.depth + CONFIG.readable_padding),)
        pieces = read_words(addresses, masks, number, CONFIG)
        for index in tl.static_range(len(pieces)):
            sums = add_product(sums, weights[first + index], short_of_overflow(pieces[index], CONFIG), CONFIG)
    return by_gate(sums, CONFIG)


@triton.jit
def _add_partial_sums(own_columns: Value, has_row: Value, number: Value, CONFIG: tl.constexpr) -> Values:
    BLOCKS: tl.constexpr = CONFIG.tile.blocks
    terms = ()
    for first in tl.static_range(0, BLOCKS, CONFIG.reads_at_once):
        addresses = ()
        for sender in tl.static_range(first, min(first + CONFIG.reads_at_once, BLOCKS)):
            addresses += (own_columns + sender * (BLOCKS * CONFIG.tile.units),)
        terms += (pairwise_sum(read_words(addresses, (has_row,) * len(addresses), number, CONFIG)),)
    return (pairwise_sum(terms),)


@triton.jit
def _receive(
    args: Fields, buffers: Fields, where: TileIndex, weights: Values, number: Value, CONFIG: tl.constexpr
) -> Values:
    """The products of this block's units."""
    await_message(buffers.operand_counters, where, number, CONFIG)
    rows = buffer_rows(buffers.operands, buffer_of(number), args, where, CONFIG.message_pitch)
    if CONFIG.multiplies_own:
        products = _add_partial_sums(rows + where.units, where.sequence < args.batch, number, CONFIG)
    else:
        products = _gather(rows, where.sequence < args.batch, weights, number, CONFIG)
    return products


@triton.jit
def _send(
    args: Fields,
    buffers: Fields,
    where: TileIndex,
    weights: Values,
    operand: Values,
    number: Value,
    CONFIG: tl.constexpr,
) -> None:
    STAGE: tl.constexpr = CONFIG.stage
    rows = buffer_rows(buffers.published, number & 1, args, where, CONFIG.published_pitch)
    has_row = where.sequence < args.batch
    if CONFIG.multiplies_own:
        WIDTH: tl.constexpr = CONFIG.tile.blocks * CONFIG.tile.units
        own = own_operand(operand, where.units, CONFIG)
        for piece in tl.static_range(len(weights)):
            result = piece * CONFIG.tile.depth + tl.arange(0, CONFIG.tile.depth)[:, None]
            sums = add_product(None, weights[piece], own, CONFIG)
            address = tl.trans(rows) + where.block * WIDTH + result
            write_words(address, sums, tl.trans(has_row) & (result < WIDTH), number, CONFIG)
    else:
        for gate in tl.static_range(STAGE.published_gates):
            address, mask = rows + gate * STAGE.width + where.units, has_row & (where.units < STAGE.width)
            write_words(address, to_published(operand[gate], CONFIG), mask, number, CONFIG)
    finish_message(buffers.published_counters, where, CONFIG)


@triton.jit
def _multiply_alone(weights: Values, operand: Values, where: TileIndex, CONFIG: tl.constexpr) -> Values:
    return by_gate(add_product(None, weights[0], own_operand(operand, where.units, CONFIG), CONFIG), CONFIG)


@triton.jit
def _scan_tile(
    args: Fields, buffers: Fields, run: StepRange, span: Span, where: TileIndex, weights: Values, CONFIG: tl.constexpr
) -> None:
    STAGE: tl.constexpr = CONFIG.stage
    unit_values = STAGE.step.unit_values(args, where.direction, where.sequence, where.units, STAGE)
    across = (real_units(where.sequence, where.units, STAGE),)
    states = resume(args, buffers.parked, run, where, STAGE)
    operand = (zeros_over(where.sequence + where.units),) * STAGE.published_gates if STAGE.backward else states[:1]
    own, step = own_span(args, where.direction, span, STAGE), run.first
    loaded = load_sources(args, where, place_of(args, where, own, step, STAGE), STAGE)
    rows_ahead = rows_in_steps(args, where.direction, PREFETCHED_STEPS, STAGE)
    while step < run.last:
        prepared = STAGE.step.prepare(loaded, unit_values, across, STAGE)
        place = place_of(args, where, own, step, STAGE)  # carried over, it would change its layout at every step
        if CONFIG.exchange == "none":
            products = _multiply_alone(weights, operand, where, CONFIG)
        else:
            products = _receive(args, buffers, where, weights, step - STAGE.opens * 1, CONFIG)
        loaded = load_sources(args, where, place_of(args, where, own, step + 1, STAGE), STAGE)
        if CONFIG.exchange == "none" or not STAGE.backward:  # a team's backward pass lost up to 10% by it
            prefetch_sources(args, where, place.row + rows_ahead, CONFIG)
        states, published, results = STAGE.step.advance(args, prepared, products, states, place, across, STAGE)
        if CONFIG.exchange == "none":
            operand = published
        else:
            _send(args, buffers, where, weights, published, step, CONFIG)
        unit_values = STAGE.step.write(args, where.direction, place, where.units, results, unit_values, STAGE)
        step += 1
    suspend(args, buffers.parked, run, span, where, states, unit_values, STAGE)


@triton.jit
def _scan_stage(
    args: Fields,
    buffers: Fields,
    run: StepRange,
    span: Span,
    block: Value,
    TEAM_BLOCKS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    matrix = of_direction(buffers.matrices, tl.program_id(1))
    if CONFIG.multiplies_own and CONFIG.stage.backward:
        weights = load_by_operand(matrix, block, CONFIG)
    else:
        weights = load_by_result(matrix, block, CONFIG)
    tile = tl.program_id(0) // TEAM_BLOCKS
    while tile * CONFIG.tile.rows < args.batch:
        _scan_tile(args, buffers, run, span, locate(block, tile, CONFIG), weights, CONFIG)
        tile += tl.num_programs(0) // TEAM_BLOCKS


@triton.jit
def persistent_scan(arguments: Fields, all_buffers: Fields, run: StepRange, span: Span, LAUNCH: tl.constexpr) -> None:
    """With two stages, the first blocks of a team run one and the rest the other."""
    FIRST: tl.constexpr = LAUNCH.configs[0]
    block = tl.program_id(0) % LAUNCH.blocks
    if LAUNCH.count == 1 or block < FIRST.tile.blocks:
        _scan_stage(arguments[0], all_buffers[0], run, span, block, LAUNCH.blocks, FIRST)
    else:
        _scan_stage(
            arguments[1], all_buffers[1], run, span, block - FIRST.tile.blocks, LAUNCH.blocks, LAUNCH.configs[-1]
        )
