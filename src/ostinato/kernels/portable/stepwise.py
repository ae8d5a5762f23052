"""One step of one stage in plain Triton. Even and odd steps pass their operands through two buffers."""

import triton
import triton.language as tl

from ostinato.kernels.ahead import await_earlier_and_admit_next
from ostinato.kernels.interpreter import store_rounded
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
from ostinato.kernels.portable.product import add_streamed, by_gate, no_sums, to_published
from ostinato.kernels.sweeps.places import Place, of_direction, own_span
from ostinato.kernels.sweeps.reduction import real_units
from ostinato.kernels.values import Fields, Value, Values
from ostinato.sequences import Span


@triton.jit
def _multiply(args: Fields, link: Fields, where: Where, step: Value, PART: tl.constexpr) -> Values:
    """Operand number 0 of a step's first stage is the initial output."""
    STAGE: tl.constexpr = PART.stage
    rows = buffer_rows(link.operands, step % 2, args, where, PART.operand.row_stride)
    if link.first_operand is not None:
        first_row = (args.first_slot + where.direction).to(tl.int64) * args.batch + where.sequence
        rows = tl.where(step == 0, link.first_operand + first_row * STAGE.shape.depth, rows)
    STARTS_AT_ZERO: tl.constexpr = PART.method == "direct" and STAGE.opens and link.first_operand is None
    sums, matrix = no_sums(PART), of_direction(link.matrices, where.direction)
    if not STARTS_AT_ZERO or step > 0:
        sums = add_streamed(
            sums, matrix, where.block, rows, where.sequence < args.batch, PART.weights, PART.operand, PART
        )
    return by_gate(sums, PART)


@triton.jit
def _multiply_inputs(args: Fields, link: Fields, where: Where, place: Place, PART: tl.constexpr) -> Values:
    x = args.x + place.row.to(tl.int64) * PART.stage.input_size
    matrix = of_direction(link.input_matrices, where.direction)
    sums = add_streamed(no_sums(PART), matrix, where.block, x, place.active, PART.inputs, PART.inputs, PART)
    return by_gate(sums, PART)


@triton.jit
def _load_products(args: Fields, link: Fields, where: Where, PART: tl.constexpr) -> Values:
    STAGE: tl.constexpr = PART.stage
    rows = buffer_rows(link.products, 0, args, where, PART.products_pitch) + where.units
    mask = (where.sequence < args.batch) & (where.units < STAGE.width)
    products = ()
    for gate in tl.static_range(STAGE.shape.product_gates):
        products += (tl.load(rows + gate * STAGE.width, mask, 0).to(tl.float32),)
    return products


@triton.jit
def _publish(args: Fields, link: Fields, where: Where, operand: Values, number: Value, PART: tl.constexpr) -> None:
    STAGE: tl.constexpr = PART.stage
    rows = buffer_rows(link.published, number % 2, args, where, PART.published_pitch)
    is_read = where.sequence < tl.where(number < link.publications, args.batch, 0)
    for gate in tl.static_range(STAGE.published_gates):
        values = to_published(operand[gate], PART)
        store_rounded(rows + gate * STAGE.width + where.units, values, is_read & (where.units < STAGE.width))


@triton.jit
def stepwise_scan(args: Fields, link: Fields, turn: Turn, span: Span, PART: tl.constexpr) -> None:
    STAGE: tl.constexpr = PART.stage
    await_earlier_and_admit_next(PART.starts_early)
    where = locate(tl.program_id(0) % PART.tile.blocks, tl.program_id(0) // PART.tile.blocks, PART)
    place = place_of(args, where, own_span(args, where.direction, span, STAGE), turn.first, STAGE)
    prefetch_sources(args, where, place.row, PART)
    unit_values = STAGE.sweep.unit_values(args, where.direction, where.sequence, where.units, STAGE)
    states = resume(args, link.parked, turn, where, STAGE)
    if STAGE.input_size:
        loaded = _multiply_inputs(args, link, where, place, PART)
    if link.products is None:
        products = _multiply(args, link, where, turn.first, PART)
    else:
        products = _load_products(args, link, where, PART)
    if not STAGE.input_size:  # before a long product these would only hold registers
        loaded = load_sources(args, where, place, STAGE)
    across = (real_units(where.sequence, where.units, STAGE),)
    prepared = STAGE.sweep.prepare(loaded, unit_values, across, STAGE)
    states, operand, results = STAGE.sweep.advance(args, prepared, products, states, place, across, STAGE)
    _publish(args, link, where, operand, turn.first + STAGE.closes * 1, PART)
    unit_values = STAGE.sweep.write(args, where.direction, place, where.units, results, unit_values, STAGE)
    suspend(args, link.parked, turn, span, where, states, unit_values, STAGE)
