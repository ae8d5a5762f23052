"""The wide scan. A team of blocks holds one direction's weights, 32 units each, and takes its tiles in turn.

A warp has 16 rows of every tile, and hears only from the warps that have those rows in the team's other blocks.
The two warpgroups take turns to multiply, so that each runs its cell during the other's products.

A warp stores its part of an operand and then adds to a counter, with release. Its readers load that counter with
acquire. Even and odd operands have a buffer each: a warp writes number n + 2 only after it has counted every block's
n + 1, and each of those was written after that block had read n. No block can add for n + 1 before all have for n.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ostinato.kernels import ptx
from ostinato.kernels.ahead import prefetch
from ostinato.kernels.launch import block_barrier
from ostinato.kernels.portable.block import Turn, Where, load_sources, place_of, resume, suspend
from ostinato.kernels.scaling import DENSE, magnitude, scales_for
from ostinato.kernels.sweeps.places import Place, enter, nearest_row, of_direction, own_span, rows_in_steps
from ostinato.kernels.values import Fields, Value, Values
from ostinato.kernels.wide.fallback import copy_output, mended_input_products, mended_products, worst_class
from ostinato.kernels.wide.layouts import CELL, CHUNK, ROWS, column_numbers, row_numbers
from ostinato.kernels.wide.product import by_gate, load_pairs, multiply_chunks, multiply_rows, stage_weights
from ostinato.sequences import Span

WARPS, COUNTER_STRIDE = gl.constexpr(8), gl.constexpr(8)  # a sector each


class Held(NamedTuple):
    """What a block keeps in shared memory."""

    weights: Value
    scales: Value
    input_weights: Value
    input_scales: Value
    biases: Value
    checks_input: Value  # whether any row of that matrix is not dense
    checks_output: Value


@gluon.jit
def _locate(args: Fields, spread: Fields, index: Value) -> Where:
    """Idle rows get a sequence past the batch."""
    tile, row = gl.program_id(2) * spread.tiles + index, row_numbers(CELL)
    sequence = gl.where(row < spread.tile_rows, tile * spread.tile_rows + row, args.batch)
    units = gl.program_id(0) * CHUNK + column_numbers(CELL)
    return Where(gl.program_id(1), sequence, units, gl.program_id(0), tile)


@gluon.jit
def _counter(link: Fields, where: Where) -> Value:
    warp = (where.tile * gl.num_programs(1) + where.direction) * WARPS + ptx.thread_index() // 32
    return link.counters + warp * COUNTER_STRIDE


@gluon.jit
def _first_line(where: Where, number: Value, WIDE: gl.constexpr) -> Value:
    """Of a tile's operand, among lines [tiles, directions, 2, blocks, ROWS]."""
    return ((where.tile * gl.num_programs(1) + where.direction) * 2 + number % 2).to(gl.int64) * (WIDE.blocks * ROWS)


@gluon.jit
def _publish(link: Fields, held: Held, where: Where, output: Value, number: Value, WIDE: gl.constexpr) -> None:
    line = _first_line(where, number, WIDE) + where.block * ROWS + row_numbers(CELL)
    output = gl.where(where.units < WIDE.stage.width, output, 0.0)
    if WIDE.is_scaled:
        if held.checks_output:
            copy_output(link, line, output)
        factor, inverse = scales_for(gl.max(magnitude(output), 1, keep_dims=True))
        gl.store(link.scales + line, inverse)
        output *= factor
    gl.store(link.operands + line * CHUNK + column_numbers(CELL), output)
    ptx.count_as_warp(_counter(link, where))


@gluon.jit
def _tabulate(values: Values) -> Value:
    """Values of each unit, in shared memory: registers have no room to keep them."""
    table = gl.allocate_shared_memory(gl.float32, (len(values), 1, CHUNK), gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    for index in gl.static_range(len(values)):
        table.index(index).store(values[index])
    return table


@gluon.jit
def _recall(table: Value) -> Values:
    COUNT: gl.constexpr = table.shape[0]
    values = ()
    for index in gl.static_range(COUNT):
        values += (table.index(index).load(CELL),)
    return values


@gluon.jit
def _tabulate_scales(scales: Values, where: Where, STAGE: gl.constexpr) -> Value:
    gates = ()
    for gate in gl.static_range(STAGE.cell.gates):
        address = of_direction(scales, where.direction) + gate * STAGE.width + where.units
        gates += (gl.load(address, where.units < STAGE.width, 0),)
    return _tabulate(gates)


@gluon.jit
def _products(sums: Value, table: Value, of_rows: Value, WIDE: gl.constexpr) -> Values:
    """Each gate's, given the scales of the weights and of the operand."""
    products = by_gate(sums, WIDE)
    if WIDE.is_scaled:
        of_weights, unscaled = _recall(table), ()
        for gate in gl.static_range(len(products)):
            unscaled += (products[gate] * of_weights[gate] * of_rows,)
        products = unscaled
    return products


@gluon.jit
def _prefetch_inputs(args: Fields, link: Fields, where: Where, place: Place, WIDE: gl.constexpr) -> None:
    """Bring the next step's into L2. The team's blocks share the columns."""
    row = nearest_row(args, place.row + rows_in_steps(args, where.direction, 1, WIDE.stage))
    prefetch(
        link.inputs.rounded + row.to(gl.int64) * WIDE.input_pitch + where.block * WIDE.input_pitch // WIDE.blocks, 1
    )


@gluon.jit
def _step_tile(
    args: Fields, link: Fields, held: Held, span: Span, step: Value, where: Where, WIDE: gl.constexpr
) -> None:
    STAGE: gl.constexpr = WIDE.stage
    place, turn, input_scale = place_of(args, where, span, step, STAGE), Turn(step, step + 1, span.steps), None
    if STAGE.input_size:
        _prefetch_inputs(args, link, where, place, WIDE)
        rows = link.inputs.rounded + place.row.to(gl.int64) * WIDE.input_pitch
        if WIDE.is_scaled:
            input_scale = gl.load(link.inputs.scales + place.row, place.active, 0)
        pairs = load_pairs(rows, place.active, WIDE.input_pitch)
    else:
        loaded = load_sources(args, where, place, STAGE)
    ptx.await_count(_counter(link, where), (step + 1) * WIDE.blocks)

    ptx.await_turn()
    if STAGE.input_size:
        input_sums = multiply_rows(held.input_weights, pairs, rows, place.active, WIDE.input_pitch, WIDE)
    line = _first_line(where, step, WIDE)
    scales = link.scales + line if WIDE.is_scaled else None
    sums, scale = multiply_chunks(held.weights, link.operands + line * CHUNK, scales, WIDE)
    ptx.pass_turn()

    states = resume(args, link.parked, turn, where, STAGE)
    products = _products(sums, held.scales, scale, WIDE)
    if STAGE.input_size:
        loaded = _products(input_sums, held.input_scales, input_scale, WIDE)
    if WIDE.is_scaled and held.checks_output | held.checks_input:
        if held.checks_output:
            products = mended_products(link, where, line, products, scale, WIDE)
        if STAGE.input_size and held.checks_input:
            loaded = mended_input_products(args, link, where, place, loaded, input_scale, WIDE)
        states = resume(args, link.parked, turn, where, STAGE)  # which leaves their registers to the fallback
    prepared = STAGE.sweep.prepare(loaded, _recall(held.biases), (), STAGE)
    states, operand, results = STAGE.sweep.advance(args, prepared, products, states, place, (), STAGE)
    _publish(link, held, where, operand[0], step + 1, WIDE)
    STAGE.sweep.write(args, where.direction, place, where.units, results, (), STAGE)
    suspend(args, link.parked, turn, span, where, states, (), STAGE)


@gluon.jit
def _hold(args: Fields, link: Fields, where: Where, WIDE: gl.constexpr) -> Held:
    STAGE: gl.constexpr = WIDE.stage
    weights = stage_weights(of_direction(link.matrices.rounded, where.direction), STAGE.width, WIDE.matrix_pitch, WIDE)
    biases = _tabulate(STAGE.sweep.unit_values(args, where.direction, where.sequence, where.units, STAGE))
    scales, input_weights, input_scales = biases, weights, biases  # a tuple cannot return None
    checks_input, checks_output = gl.to_tensor(False), gl.to_tensor(False)
    if WIDE.is_scaled:
        checks_output = worst_class(link.matrices, where, STAGE) != DENSE
        scales = _tabulate_scales(link.matrices.scales, where, STAGE)
    if STAGE.input_size:
        matrix = of_direction(link.input_matrices.rounded, where.direction)
        input_weights = stage_weights(matrix, STAGE.input_size, WIDE.input_pitch, WIDE)
        if WIDE.is_scaled:
            checks_input = worst_class(link.input_matrices, where, STAGE) != DENSE
            input_scales = _tabulate_scales(link.input_matrices.scales, where, STAGE)
    fence_async_shared()
    block_barrier()
    return Held(weights, scales, input_weights, input_scales, biases, checks_input, checks_output)


@gluon.jit
def wide_scan(args: Fields, link: Fields, spread: Fields, launched: Span, WIDE: gl.constexpr) -> None:
    """The grid is (block, direction, team)."""
    STAGE: gl.constexpr = WIDE.stage
    held = _hold(args, link, _locate(args, spread, 0), WIDE)
    for index in range(spread.tiles):
        where = _locate(args, spread, index)
        _publish(link, held, where, enter(args, where.direction, where.sequence, where.units, STAGE)[0], 0, WIDE)
    span, is_second = own_span(args, gl.program_id(1), launched, STAGE), ptx.warp_index() >= WARPS // 2
    if is_second:
        ptx.pass_turn()
    for step in range(span.steps):
        for index in range(spread.tiles):
            _step_tile(args, link, held, span, step, _locate(args, spread, index), WIDE)
    if not is_second:
        ptx.await_turn()
