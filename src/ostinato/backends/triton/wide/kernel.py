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

from ostinato.backends.triton.language import Fields, Value, Values, block_barrier, prefetch, ptx, scaling
from ostinato.backends.triton.step import places
from ostinato.backends.triton.step.places import Place, of_direction
from ostinato.backends.triton.tiles.block import StepRange, TileIndex, place_of, resume, suspend
from ostinato.backends.triton.wide.fallback import copy_output, mended_input_products, mended_products, worst_class
from ostinato.backends.triton.wide.layouts import CELL, CHUNK, ROWS, column_numbers, row_numbers
from ostinato.backends.triton.wide.product import by_gate, load_pairs, multiply_chunks, multiply_rows, stage_weights
from ostinato.spec.sequences import Span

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
def _locate(args: Fields, tiling: Fields, index: Value) -> TileIndex:
    """Idle rows get a sequence past the batch."""
    tile, row = gl.program_id(2) * tiling.tiles + index, row_numbers(CELL)
    sequence = gl.where(row < tiling.tile_rows, tile * tiling.tile_rows + row, args.batch)
    units = gl.program_id(0) * CHUNK + column_numbers(CELL)
    return TileIndex(gl.program_id(1), sequence, units, gl.program_id(0), tile)


@gluon.jit
def _counter(buffers: Fields, where: TileIndex) -> Value:
    warp = (where.tile * gl.num_programs(1) + where.direction) * WARPS + ptx.thread_index() // 32
    return buffers.counters + warp * COUNTER_STRIDE


@gluon.jit
def _first_line(where: TileIndex, number: Value, WIDE: gl.constexpr) -> Value:
    """Of a tile's operand, among lines [tiles, directions, 2, blocks, ROWS]."""
    return ((where.tile * gl.num_programs(1) + where.direction) * 2 + number % 2).to(gl.int64) * (WIDE.blocks * ROWS)


@gluon.jit
def _publish(buffers: Fields, held: Held, where: TileIndex, output: Value, number: Value, WIDE: gl.constexpr) -> None:
    line = _first_line(where, number, WIDE) + where.block * ROWS + row_numbers(CELL)
    output = gl.where(where.units < WIDE.stage.width, output, 0.0)
    if WIDE.is_scaled:
        if held.checks_output:
            copy_output(buffers, line, output)
        factor, inverse = scaling.scales_for(gl.max(scaling.magnitude(output), 1, keep_dims=True))
        gl.store(buffers.scales + line, inverse)
        output *= factor
    gl.store(buffers.operands + line * CHUNK + column_numbers(CELL), output)
    ptx.count_as_warp(_counter(buffers, where))


@gluon.jit
def _tabulate(values: Values) -> Value:
    """Values of each unit, in shared memory: registers have no room to keep them."""
    table = gl.allocate_shared_memory(gl.float32, (len(values), 1, CHUNK), gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    for index in gl.static_range(len(values)):
        table.index(index).store(values[index])
    return table


@gluon.jit
def _recall(table: Value) -> Values:
    return [table.index(index).load(CELL) for index in gl.tuple(range(table.shape[0]))]


@gluon.jit
def _tabulate_scales(scales: Values, where: TileIndex, STAGE: gl.constexpr) -> Value:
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
        of_weights = _recall(table)
        products = [products[gate] * of_weights[gate] * of_rows for gate in gl.tuple(range(len(products)))]
    return products


@gluon.jit
def _prefetch_inputs(args: Fields, buffers: Fields, where: TileIndex, place: Place, WIDE: gl.constexpr) -> None:
    """Bring the next step's into L2. The team's blocks share the columns."""
    row = places.nearest_row(args, place.row + places.rows_in_steps(args, where.direction, 1, WIDE.stage))
    start = buffers.inputs.rounded + row.to(gl.int64) * WIDE.input_pitch
    prefetch(start + where.block * WIDE.input_pitch // WIDE.blocks, 1)


@gluon.jit
def _step_tile(
    args: Fields, buffers: Fields, held: Held, span: Span, step: Value, where: TileIndex, WIDE: gl.constexpr
) -> None:
    STAGE: gl.constexpr = WIDE.stage
    place, run, input_scale = place_of(args, where, span, step, STAGE), StepRange(step, step + 1, span.steps), None
    if STAGE.input_size:
        _prefetch_inputs(args, buffers, where, place, WIDE)
        rows = buffers.inputs.rounded + place.row.to(gl.int64) * WIDE.input_pitch
        if WIDE.is_scaled:
            input_scale = gl.load(buffers.inputs.scales + place.row, place.active, 0)
        pairs = load_pairs(rows, place.active, WIDE.input_pitch)
    else:
        loaded = places.load_step(args, where.direction, place, where.units, STAGE)
    ptx.await_count(_counter(buffers, where), (step + 1) * WIDE.blocks)

    ptx.await_turn()
    if STAGE.input_size:
        input_sums = multiply_rows(held.input_weights, pairs, rows, place.active, WIDE.input_pitch, WIDE)
    line = _first_line(where, step, WIDE)
    scales = buffers.scales + line if WIDE.is_scaled else None
    sums, scale = multiply_chunks(held.weights, buffers.operands + line * CHUNK, scales, WIDE)
    ptx.pass_turn()

    states = resume(args, buffers.parked, run, where, STAGE)
    products = _products(sums, held.scales, scale, WIDE)
    if STAGE.input_size:
        loaded = _products(input_sums, held.input_scales, input_scale, WIDE)
    if WIDE.is_scaled and held.checks_output | held.checks_input:
        if held.checks_output:
            products = mended_products(buffers, where, line, products, scale, WIDE)
        if STAGE.input_size and held.checks_input:
            loaded = mended_input_products(args, buffers, where, place, loaded, input_scale, WIDE)
        states = resume(args, buffers.parked, run, where, STAGE)  # which leaves their registers to the fallback
    prepared = STAGE.step.prepare(loaded, _recall(held.biases), (), STAGE)
    states, operand, results = STAGE.step.advance(args, prepared, products, states, place, (), STAGE)
    _publish(buffers, held, where, operand[0], step + 1, WIDE)
    STAGE.step.write(args, where.direction, place, where.units, results, (), STAGE)
    suspend(args, buffers.parked, run, where, states, STAGE)


@gluon.jit
def _hold(args: Fields, buffers: Fields, where: TileIndex, WIDE: gl.constexpr) -> Held:
    STAGE: gl.constexpr = WIDE.stage
    matrix = of_direction(buffers.matrices.rounded, where.direction)
    weights = stage_weights(matrix, STAGE.width, WIDE.matrix_pitch, WIDE)
    biases = _tabulate(STAGE.step.unit_values(args, where.direction, where.sequence, where.units, STAGE))
    scales, input_weights, input_scales = biases, weights, biases  # a tuple cannot return None
    checks_input, checks_output = gl.to_tensor(False), gl.to_tensor(False)
    if WIDE.is_scaled:
        checks_output = worst_class(buffers.matrices, where, STAGE) != scaling.DENSE
        scales = _tabulate_scales(buffers.matrices.scales, where, STAGE)
    if STAGE.input_size:
        matrix = of_direction(buffers.input_matrices.rounded, where.direction)
        input_weights = stage_weights(matrix, STAGE.input_size, WIDE.input_pitch, WIDE)
        if WIDE.is_scaled:
            checks_input = worst_class(buffers.input_matrices, where, STAGE) != scaling.DENSE
            input_scales = _tabulate_scales(buffers.input_matrices.scales, where, STAGE)
    fence_async_shared()
    block_barrier()
    return Held(weights, scales, input_weights, input_scales, biases, checks_input, checks_output)


@gluon.jit
def wide_scan(args: Fields, buffers: Fields, tiling: Fields, launched: Span, WIDE: gl.constexpr) -> None:
    """The grid is (block, direction, team)."""
    STAGE: gl.constexpr = WIDE.stage
    held = _hold(args, buffers, _locate(args, tiling, 0), WIDE)
    for index in range(tiling.tiles):
        where = _locate(args, tiling, index)
        states = places.enter(args, where.direction, where.sequence, where.units, STAGE)
        _publish(buffers, held, where, states[0], 0, WIDE)
    span, is_second = places.own_span(args, gl.program_id(1), launched, STAGE), ptx.warp_index() >= WARPS // 2
    if is_second:
        ptx.pass_turn()
    for step in range(span.steps):
        for index in range(tiling.tiles):
            _step_tile(args, buffers, held, span, step, _locate(args, tiling, index), WIDE)
    if not is_second:
        ptx.await_turn()
