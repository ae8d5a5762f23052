"""The persistent scan in plain Triton. A block owns some units of some sequences, and keeps its weights on the chip.

It holds either the weights that make its units' products, and gathers the whole operand from its team; or those that
multiply its own part of the operand, and sends partial sums. Backward's operand is as wide as all the gates, so there
the sums are the smaller message. A team of one block sends nothing.
"""

import triton
import triton.language as tl

from ostinato.backends.triton.language import Fields, Value, Values, pairwise_sum
from ostinato.backends.triton.persistent import exchange
from ostinato.backends.triton.step.places import load_step, of_direction, own_span, rows_in_steps, zeros_over
from ostinato.backends.triton.step.reduction import real_units
from ostinato.backends.triton.tiles import block, product
from ostinato.backends.triton.tiles.block import StepRange, TileIndex, buffer_rows
from ostinato.spec.sequences import Span

PREFETCHED_STEPS = tl.constexpr(6)  # several times the latency of memory


@triton.jit
def _gather(rows: Value, has_row: Value, weights: Values, number: Value, CONFIG: tl.constexpr) -> Values:
    # Past an operand's end lie zeros, but no tags.
    READABLE: tl.constexpr = CONFIG.stage.shape.depth if CONFIG.exchange == "polled" else CONFIG.message_pitch
    sums = product.no_sums(CONFIG)
    for first in tl.static_range(0, len(weights), CONFIG.reads_at_once):
        addresses, masks = (), ()
        for piece in tl.static_range(first, min(first + CONFIG.reads_at_once, len(weights))):
            depth = product.operand_depths(piece * CONFIG.piece_depth, CONFIG)
            addresses += (tl.trans(rows) + depth,)
            masks += (tl.trans(has_row) & (depth < READABLE),)
        pieces = exchange.read_words(addresses, masks, number, CONFIG)
        for index in tl.static_range(len(pieces)):
            operand = product.short_of_overflow(pieces[index], CONFIG)
            sums = product.add_product(sums, weights[first + index], operand, CONFIG)
    return product.by_gate(sums, CONFIG)


@triton.jit
def _add_partial_sums(own_columns: Value, has_row: Value, number: Value, CONFIG: tl.constexpr) -> Values:
    BLOCKS: tl.constexpr = CONFIG.tile.blocks
    terms = ()
    for first in tl.static_range(0, BLOCKS, CONFIG.reads_at_once):
        addresses = ()
        for sender in tl.static_range(first, min(first + CONFIG.reads_at_once, BLOCKS)):
            addresses += (own_columns + sender * (BLOCKS * CONFIG.tile.units),)
        terms += (pairwise_sum(exchange.read_words(addresses, (has_row,) * len(addresses), number, CONFIG)),)
    return (pairwise_sum(terms),)


@triton.jit
def _receive(
    args: Fields, buffers: Fields, where: TileIndex, weights: Values, number: Value, CONFIG: tl.constexpr
) -> Values:
    """The products of this block's units."""
    exchange.await_message(buffers.operand_counters, where, number, CONFIG)
    rows = buffer_rows(buffers.operands, exchange.buffer_of(number), args, where, CONFIG.message_pitch)
    if CONFIG.multiplies_own:
        products = _add_partial_sums(rows + where.units, where.sequence < args.batch, number, CONFIG)
    else:
        products = _gather(rows, where.sequence < args.batch, weights, number, CONFIG)
    return products


@triton.jit
def _send(
    args: Fields, buffers: Fields, where: TileIndex, weights: Values, gates: Values, number: Value, CONFIG: tl.constexpr
) -> None:
    STAGE: tl.constexpr = CONFIG.stage
    rows = buffer_rows(buffers.published, number & 1, args, where, CONFIG.published_pitch)
    has_row = where.sequence < args.batch
    if CONFIG.multiplies_own:
        WIDTH: tl.constexpr = CONFIG.tile.blocks * CONFIG.tile.units
        own = product.own_operand(gates, where.units, CONFIG)
        for piece in tl.static_range(len(weights)):
            result = piece * CONFIG.tile.depth + tl.arange(0, CONFIG.tile.depth)[:, None]
            sums = product.add_product(None, weights[piece], own, CONFIG)
            address = tl.trans(rows) + where.block * WIDTH + result
            exchange.write_words(address, sums, tl.trans(has_row) & (result < WIDTH), number, CONFIG)
    else:
        for gate in tl.static_range(STAGE.published_gates):
            address, mask = rows + gate * STAGE.width + where.units, has_row & (where.units < STAGE.width)
            exchange.write_words(address, product.to_published(gates[gate], CONFIG), mask, number, CONFIG)
    exchange.finish_message(buffers.published_counters, where, CONFIG)


@triton.jit
def _scan_tile(
    args: Fields, buffers: Fields, run: StepRange, span: Span, where: TileIndex, weights: Values, CONFIG: tl.constexpr
) -> None:
    STAGE: tl.constexpr = CONFIG.stage
    unit_values = STAGE.step.unit_values(args, where.direction, where.sequence, where.units, STAGE)
    across = (real_units(where.sequence, where.units, STAGE),)
    states = block.resume(args, buffers.parked, run, where, STAGE)
    operand = (zeros_over(where.sequence + where.units),) * STAGE.published_gates if STAGE.backward else states[:1]
    own, step = own_span(args, where.direction, span, STAGE), run.first
    loaded = load_step(args, where.direction, block.place_of(args, where, own, step, STAGE), where.units, STAGE)
    rows_ahead = rows_in_steps(args, where.direction, PREFETCHED_STEPS, STAGE)
    while step < run.last:
        prepared = STAGE.step.prepare(loaded, unit_values, across, STAGE)
        place = block.place_of(args, where, own, step, STAGE)  # carried over, it would change its layout at every step
        if CONFIG.exchange == "none":
            own_sums = product.add_product(None, weights[0], product.own_operand(operand, where.units, CONFIG), CONFIG)
            products = product.by_gate(own_sums, CONFIG)
        else:
            products = _receive(args, buffers, where, weights, step - STAGE.opens * 1, CONFIG)
        loaded = load_step(args, where.direction, block.place_of(args, where, own, step + 1, STAGE), where.units, STAGE)
        if CONFIG.exchange == "none" or not STAGE.backward:  # a team's backward pass lost up to 10% by it
            block.prefetch_sources(args, where, place.row + rows_ahead, CONFIG)
        states, published, results = STAGE.step.advance(args, prepared, products, states, place, across, STAGE)
        if CONFIG.exchange == "none":
            operand = published
        else:
            _send(args, buffers, where, weights, published, step, CONFIG)
        unit_values = STAGE.step.write(args, where.direction, place, where.units, results, unit_values, STAGE)
        step += 1
    block.sum_biases(args, run, span, where, unit_values, STAGE)
    block.suspend(args, buffers.parked, run, where, states, STAGE)


@triton.jit
def _scan_stage(
    args: Fields, buffers: Fields, run: StepRange, span: Span, INDEX: tl.constexpr, LAUNCH: tl.constexpr
) -> None:
    CONFIG: tl.constexpr = LAUNCH.configs[INDEX]
    rank = tl.program_id(0) % LAUNCH.blocks - INDEX * LAUNCH.configs[0].tile.blocks
    matrix = of_direction(buffers.matrices, tl.program_id(1))
    if CONFIG.multiplies_own and CONFIG.stage.backward:
        weights = product.load_by_operand(matrix, rank, CONFIG)
    else:
        weights = product.load_by_result(matrix, rank, CONFIG)
    tile = tl.program_id(0) // LAUNCH.blocks
    while tile * CONFIG.tile.rows < args.batch:
        _scan_tile(args, buffers, run, span, block.locate(rank, tile, CONFIG), weights, CONFIG)
        tile += tl.num_programs(0) // LAUNCH.blocks


@triton.jit
def persistent_scan(arguments: Fields, all_buffers: Fields, run: StepRange, span: Span, LAUNCH: tl.constexpr) -> None:
    """With two stages, the first blocks of a team run one and the rest the other."""
    FIRST_BLOCKS: tl.constexpr = LAUNCH.configs[0].tile.blocks
    if LAUNCH.blocks == FIRST_BLOCKS or tl.program_id(0) % LAUNCH.blocks < FIRST_BLOCKS:
        _scan_stage(arguments[0], all_buffers[0], run, span, 0, LAUNCH)
    else:
        _scan_stage(arguments[1], all_buffers[1], run, span, 1, LAUNCH)
