"""The wide scan. A team of blocks holds one direction's weights, 32 units each, and takes its tiles in turn.

No barrier joins a block's warps. Each has 16 rows of every tile, and hears only from the warps that have those rows
in the team's other blocks. So one warpgroup runs its cell while the other multiplies.

A warp stores its part of an operand and then adds to a counter, with release. Its readers load that counter with
acquire. Even and odd operands have a buffer each: a warp writes number n + 2 only after it has counted every block's
n + 1, and each of those was written after that block had read n. No block can add for n + 1 before all have for n.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ostinato.kernels import ptx
from ostinato.kernels.ahead import prefetch
from ostinato.kernels.launch import block_barrier
from ostinato.kernels.portable.block import Where, buffer_rows, load_sources, parked_states, place_of
from ostinato.kernels.scaling import row_scales
from ostinato.kernels.sweeps.places import (
    Place,
    enter,
    leave,
    load_all,
    nearest_row,
    of_direction,
    own_span,
    rows_in_steps,
)
from ostinato.kernels.values import Fields, Value, Values
from ostinato.kernels.wide.product import (
    CHUNK,
    ROWS,
    chunk_columns,
    load_scales,
    multiply,
    stage_weights,
    tile_layout,
)
from ostinato.sequences import Span

WARPS, COUNTER_STRIDE = gl.constexpr(8), gl.constexpr(8)  # a sector each


@gluon.jit
def _locate(args: Fields, spread: Fields, turn: Value, WIDE: gl.constexpr) -> Where:
    """Idle rows get a sequence past the batch."""
    tile, row = gl.program_id(2) * spread.tiles + turn, gl.arange(0, ROWS, gl.SliceLayout(1, tile_layout(WIDE.vector)))
    sequence = gl.where(row < spread.tile_rows, tile * spread.tile_rows + row, args.batch)[:, None]
    units = gl.program_id(0) * CHUNK + chunk_columns(WIDE.vector)
    return Where(gl.program_id(1), sequence, units, gl.program_id(0), tile)


@gluon.jit
def _counter(link: Fields, where: Where) -> Value:
    warp = (where.tile * gl.num_programs(1) + where.direction) * WARPS + ptx.thread_index() // 32
    return link.counters + warp * COUNTER_STRIDE


@gluon.jit
def _publish(args: Fields, link: Fields, where: Where, output: Value, number: Value, WIDE: gl.constexpr) -> None:
    exists, is_real = where.sequence < args.batch, where.units < WIDE.stage.width
    if WIDE.is_scaled:
        factor, inverse = row_scales((output,), is_real)
        gl.store(buffer_rows(link.scales, number % 2, args, where, WIDE.blocks) + where.block, inverse, exists)
        output *= factor
    rows = buffer_rows(link.operands, number % 2, args, where, WIDE.blocks * CHUNK)
    gl.store(rows + where.units, gl.where(is_real, output, 0.0), exists)
    ptx.count_as_warp(_counter(link, where))


@gluon.jit
def _unscaled(products: Values, of_weights: Values, of_rows: Value) -> Values:
    unscaled = ()
    for gate in gl.static_range(len(products)):
        unscaled += (products[gate] * of_weights[gate] * of_rows,)
    return unscaled


@gluon.jit
def _multiply_inputs(link: Fields, weights: Value, table: Value, place: Place, WIDE: gl.constexpr) -> Values:
    rows = link.inputs + place.row.to(gl.int64) * WIDE.input_pitch
    if WIDE.is_scaled:
        of_rows = gl.load(link.input_scales + place.row, place.active, 0)
    products, _ = multiply(weights, rows, place.active, (), WIDE.input_pitch, WIDE)
    if WIDE.is_scaled:
        products = _unscaled(products, _recall(table, WIDE), of_rows)
    return products


@gluon.jit
def _multiply_outputs(
    args: Fields, link: Fields, weights: Value, table: Value, where: Where, step: Value, WIDE: gl.constexpr
) -> Values:
    """Each block has scaled its own chunk. All are brought to the scale of the row's largest."""
    DEPTH: gl.constexpr = WIDE.blocks * CHUNK
    ptx.await_count(_counter(link, where), (step + 1) * WIDE.blocks)
    rows, exists, scales = buffer_rows(link.operands, step % 2, args, where, DEPTH), where.sequence < args.batch, ()
    if WIDE.is_scaled:
        scales = load_scales(buffer_rows(link.scales, step % 2, args, where, WIDE.blocks), exists, WIDE.blocks)
    products, largest = multiply(weights, rows, exists, scales, DEPTH, WIDE)
    if WIDE.is_scaled:
        products = _unscaled(products, _recall(table, WIDE), largest)
    return products


@gluon.jit
def _tabulate(values: Values) -> Value:
    """Values of each unit, in shared memory: registers have no room to keep them."""
    table = gl.allocate_shared_memory(gl.float32, (len(values), 1, CHUNK), gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    for index in gl.static_range(len(values)):
        table.index(index).store(values[index])
    return table


@gluon.jit
def _recall(table: Value, WIDE: gl.constexpr) -> Values:
    COUNT: gl.constexpr = table.shape[0]
    values = ()
    for index in gl.static_range(COUNT):
        values += (table.index(index).load(tile_layout(WIDE.vector)),)
    return values


@gluon.jit
def _tabulate_scales(scales: Values, where: Where, STAGE: gl.constexpr) -> Value:
    gates = ()
    for gate in gl.static_range(STAGE.cell.gates):
        address = of_direction(scales, where.direction) + gate * STAGE.width + where.units
        gates += (gl.load(address, where.units < STAGE.width, 0),)
    return _tabulate(gates)


@gluon.jit
def _park(args: Fields, link: Fields, where: Where, states: Values, keeps_output: Value, STAGE: gl.constexpr) -> None:
    addresses, mask = parked_states(args, link.parked, where, STAGE)
    for index in gl.static_range(STAGE.cell.states):
        gl.store(addresses[index], states[index], mask & keeps_output if index == 0 else mask)


@gluon.jit
def _prefetch_inputs(args: Fields, link: Fields, where: Where, place: Place, WIDE: gl.constexpr) -> None:
    """Bring the next step's into L2. The team's blocks share the columns of x."""
    STAGE: gl.constexpr = WIDE.stage
    row = nearest_row(args, place.row + rows_in_steps(args, where.direction, 1, STAGE))
    if STAGE.input_size:
        column = where.block * WIDE.input_pitch // WIDE.blocks
        prefetch(link.inputs + row.to(gl.int64) * WIDE.input_pitch + column, 1)


@gluon.jit
def wide_scan(args: Fields, link: Fields, spread: Fields, launched: Span, WIDE: gl.constexpr) -> None:
    """The grid is (block, direction, team)."""
    STAGE: gl.constexpr = WIDE.stage
    first = _locate(args, spread, 0, WIDE)
    direction, scales, input_scales = first.direction, None, None
    matrix = of_direction(link.matrices, direction)
    weights = stage_weights(matrix, first.block, STAGE.width, WIDE.matrix_pitch, WIDE)
    biases = _tabulate(STAGE.sweep.unit_values(args, direction, first.sequence, first.units, STAGE))
    if WIDE.is_scaled:
        scales = _tabulate_scales(link.matrix_scales, first, STAGE)
    if STAGE.input_size:
        matrix = of_direction(link.input_matrices, direction)
        input_weights = stage_weights(matrix, first.block, STAGE.input_size, WIDE.input_pitch, WIDE)
        if WIDE.is_scaled:
            input_scales = _tabulate_scales(link.input_matrix_scales, first, STAGE)
    fence_async_shared()
    block_barrier()

    for turn in range(spread.tiles):
        where = _locate(args, spread, turn, WIDE)
        states = enter(args, direction, where.sequence, where.units, STAGE)
        _park(args, link, where, states, True, STAGE)
        _publish(args, link, where, states[0], 0, WIDE)

    span = own_span(args, direction, launched, STAGE)
    HOLDS: gl.constexpr = args.lengths is not None or args.offsets is not None or STAGE.overruns
    for step in range(span.steps):
        for turn in range(spread.tiles):
            where = _locate(args, spread, turn, WIDE)
            place = place_of(args, where, span, step, STAGE)
            _prefetch_inputs(args, link, where, place, WIDE)
            if STAGE.input_size:
                loaded = _multiply_inputs(link, input_weights, input_scales, place, WIDE)
            else:
                loaded = load_sources(args, where, place, STAGE)
            products = _multiply_outputs(args, link, weights, scales, where, step, WIDE)
            states = load_all(*parked_states(args, link.parked, where, STAGE))
            prepared = STAGE.sweep.prepare(loaded, _recall(biases, WIDE), (), STAGE)
            states, operand, results = STAGE.sweep.advance(args, prepared, products, states, place, (), STAGE)
            _publish(args, link, where, operand[0], step + 1, WIDE)
            keeps_output = HOLDS or STAGE.saves or STAGE.cell.reads_output or step == span.steps - 1
            _park(args, link, where, states, keeps_output, STAGE)
            STAGE.sweep.write(args, direction, place, where.units, results, (), STAGE)

    for turn in range(spread.tiles):
        where = _locate(args, spread, turn, WIDE)
        states = load_all(*parked_states(args, link.parked, where, STAGE))
        leave(args, direction, where.sequence, where.units, states, STAGE)
