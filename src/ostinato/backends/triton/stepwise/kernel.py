"""One step of one stage in plain Triton. Even and odd steps pass their operands through two buffers."""

import triton
import triton.language as tl

from ostinato.backends.triton.language import Fields, Value, Values, pdl
from ostinato.backends.triton.runtime.interpreter import store_rounded
from ostinato.backends.triton.step.places import Place, load_step, of_direction, own_span
from ostinato.backends.triton.step.reduction import real_units
from ostinato.backends.triton.tiles import block
from ostinato.backends.triton.tiles.block import StepRange, TileIndex, buffer_rows
from ostinato.backends.triton.tiles.product import by_gate, no_sums, streamed_sums, to_published
from ostinato.spec.sequences import Span


@triton.jit
def _multiply(args: Fields, buffers: Fields, where: TileIndex, step: Value, CONFIG: tl.constexpr) -> Values:
    """Operand number 0 of a step's first stage is the initial output."""
    STAGE: tl.constexpr = CONFIG.stage
    rows = buffer_rows(buffers.operands, step % 2, args, where, CONFIG.operand.row_stride)
    if buffers.first_operand is not None:
        first_row = (args.first_slot + where.direction).to(tl.int64) * args.batch + where.sequence
        rows = tl.where(step == 0, buffers.first_operand + first_row * STAGE.shape.depth, rows)
    STARTS_AT_ZERO: tl.constexpr = CONFIG.method == "direct" and STAGE.opens and buffers.first_operand is None
    sums, matrix = no_sums(CONFIG), of_direction(buffers.matrices, where.direction)
    if not STARTS_AT_ZERO or step > 0:
        sums = streamed_sums(matrix, where.block, rows, where.sequence < args.batch, False, CONFIG)
    return by_gate(sums, CONFIG)


@triton.jit
def _multiply_inputs(args: Fields, buffers: Fields, where: TileIndex, place: Place, CONFIG: tl.constexpr) -> Values:
    x = args.x + place.row.to(tl.int64) * CONFIG.stage.input_size
    matrix = of_direction(buffers.input_matrices, where.direction)
    return by_gate(streamed_sums(matrix, where.block, x, place.active, True, CONFIG), CONFIG)


@triton.jit
def _load_products(args: Fields, buffers: Fields, where: TileIndex, CONFIG: tl.constexpr) -> Values:
    STAGE: tl.constexpr = CONFIG.stage
    rows = buffer_rows(buffers.products, 0, args, where, CONFIG.products_pitch) + where.units
    mask = (where.sequence < args.batch) & (where.units < STAGE.width)
    GATES: tl.constexpr = range(STAGE.shape.product_gates)
    return [tl.load(rows + gate * STAGE.width, mask, 0).to(tl.float32) for gate in tl.tuple(GATES)]


@triton.jit
def _publish(
    args: Fields, buffers: Fields, where: TileIndex, operand: Values, number: Value, CONFIG: tl.constexpr
) -> None:
    STAGE: tl.constexpr = CONFIG.stage
    rows = buffer_rows(buffers.published, number % 2, args, where, CONFIG.published_pitch)
    is_read = where.sequence < tl.where(number < buffers.publications, args.batch, 0)
    for gate in tl.static_range(STAGE.published_gates):
        values = to_published(operand[gate], CONFIG)
        store_rounded(rows + gate * STAGE.width + where.units, values, is_read & (where.units < STAGE.width))


@triton.jit
def stepwise_scan(args: Fields, buffers: Fields, run: StepRange, span: Span, CONFIG: tl.constexpr) -> None:
    STAGE: tl.constexpr = CONFIG.stage
    pdl.await_earlier_and_admit_next(CONFIG.starts_early)
    where = block.locate(tl.program_id(0) % CONFIG.tile.blocks, tl.program_id(0) // CONFIG.tile.blocks, CONFIG)
    place = block.place_of(args, where, own_span(args, where.direction, span, STAGE), run.first, STAGE)
    block.prefetch_sources(args, where, place.row, CONFIG)
    unit_values = STAGE.step.unit_values(args, where.direction, where.sequence, where.units, STAGE)
    states = block.resume(args, buffers.parked, run, where, STAGE)
    if STAGE.input_size:
        loaded = _multiply_inputs(args, buffers, where, place, CONFIG)
    if buffers.products is None:
        products = _multiply(args, buffers, where, run.first, CONFIG)
    else:
        products = _load_products(args, buffers, where, CONFIG)
    if not STAGE.input_size:  # before a long product these would only hold registers
        loaded = load_step(args, where.direction, place, where.units, STAGE)
    across = (real_units(where.sequence, where.units, STAGE),)
    prepared = STAGE.step.prepare(loaded, unit_values, across, STAGE)
    states, operand, results = STAGE.step.advance(args, prepared, products, states, place, across, STAGE)
    _publish(args, buffers, where, operand, run.first + STAGE.closes * 1, CONFIG)
    unit_values = STAGE.step.write(args, where.direction, place, where.units, results, unit_values, STAGE)
    block.sum_biases(args, run, span, where, unit_values, STAGE)
    block.suspend(args, buffers.parked, run, where, states, STAGE)
