"""Finding the results that scaled float16 may have spoilt, and computing them again in float32. See `scaling`.

The roles have a second, guarded form of their loops, which runs unless all rows of the weights are dense.
There the sign of an operand's inverse scale says that it underflowed. The cell sees one such word from each block that
it hears from, and looks at its results only if the words and the class of its weights call for that.

The fallback reads the float32 weights, and x or a float32 copy of the operand in global memory. The copies have two
buffers and tags, as in `exchange`. A block stores its part just after it has published it, so they delay no step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ostinato.backends.triton.language import Fields, Value, Values, ptx
from ostinato.backends.triton.language.scaling import DENSE, SPARSE, class_of, magnitude, may_be_wrong, unless_vanishing
from ostinato.backends.triton.mma import smem
from ostinato.backends.triton.mma.block import Block, Item, request_item
from ostinato.backends.triton.mma.exchange import TAG, poll, tag_of
from ostinato.backends.triton.mma.lanes import any_in_row, max_in_row, own_row, row_lane, tile_indices, to_lane_values
from ostinato.backends.triton.mma.operand import SIGN, has_values
from ostinato.backends.triton.mma.pack import SHIFTED_SCALE, classes_of, packed_row, thresholds_of, weight_address
from ostinato.backends.triton.mma.product import inbox_address, read_gate
from ostinato.backends.triton.step.places import of_direction, settle_place

TERMS = gl.constexpr(4)  # of a sum, whose loads are in flight together; more would take the cell's registers


@gluon.jit
def _has_other_than_dense_rows(buffers: Fields, direction: Value, MATRIX: gl.constexpr) -> Value:
    classes, found = classes_of(buffers.weights, direction, MATRIX), gl.to_tensor(0)
    for first in range(0, MATRIX.programs, 32):
        found |= gl.load(classes + gl.minimum(first + ptx.thread_index() % 32, MATRIX.programs - 1))
    return found != DENSE


@gluon.jit
def needs_guard(buffers: Fields, direction: Value, CONFIG: gl.constexpr) -> Value:
    """All the warps of a team agree on this."""
    found = [_has_other_than_dense_rows(buffers, direction, matrix) for matrix in CONFIG.matrices]
    return ptx.any_in_warp(found[0] | found[1] if len(found) > 1 else found[0])


@gluon.jit
def _copy_address(copies: Value, block: Block, item: Item, row: Value, READER: gl.constexpr) -> Value:
    """Of a sequence in [directions, teams, tiles, 2, tile rows, producers, gates, chunk width]."""
    tile = (block.direction * gl.num_programs(1) + block.team) * block.tiles + item.tile
    return copies + ((tile * 2 + (item.step & 1)) * block.tile_rows + row).to(gl.int64) * READER.whole_depth


@gluon.jit
def _store_copy(buffers: Fields, block: Block, item: Item, gates: Values, READER: gl.constexpr) -> None:
    address = _copy_address(buffers.published_copies, block, item, own_row(), READER)
    address += block.index * (len(gates) * READER.chunk_width) + row_lane() * READER.lane_values
    exists = has_values(READER) & (own_row() < block.tile_rows)
    for gate in gl.static_range(len(gates)):
        ptx.store_relaxed(address + gate * READER.chunk_width, gates[gate], exists)


@gluon.jit
def _tagged(values: Value, tag: Value) -> Values:
    return [value.to(gl.int32, bitcast=True) & ~TAG | tag for value in to_lane_values(values)]


@gluon.jit
def copy_operand(buffers: Fields, block: Block, item: Item, gates: Values, READER: gl.constexpr) -> None:
    _store_copy(buffers, block, item, [_tagged(values, tag_of(item.step)) for values in gates], READER)


@gluon.jit
def clear_copies(buffers: Fields, block: Block, first_tile: Value, CONFIG: gl.constexpr) -> None:
    """Before anything is published, so that no reader takes the tags of an earlier launch for this one's."""
    READER: gl.constexpr = CONFIG.reader.product
    zeros = ((gl.to_tensor(0),) * READER.lane_values,) * READER.operand_gates
    for tile in range(first_tile, block.tiles, CONFIG.geometry.cell_groups):
        for parity in gl.static_range(2):
            _store_copy(buffers, block, Item(gl.to_tensor(parity), tile), zeros, READER)
    ptx.fence()


@gluon.jit
def _load_thresholds(buffers: Fields, direction: Value, gate: Value, units: Value, MATRIX: gl.constexpr) -> Value:
    address = thresholds_of(buffers.weights, MATRIX) + packed_row(direction, gate, units, MATRIX)
    return gl.load(address, units < MATRIX.width, 0.0)


@gluon.jit
def _own_unit(block: Block, index: Value, GEOMETRY: gl.constexpr) -> Value:
    """One of this lane's units. An idle lane's lie past any width."""
    column = row_lane() * GEOMETRY.lane_units + index
    return gl.where(column < GEOMETRY.units, block.index, GEOMETRY.blocks) * GEOMETRY.units + column


@gluon.jit
def alarm_level(buffers: Fields, block: Block, MATRIX: gl.constexpr, GEOMETRY: gl.constexpr) -> Value:
    """The least inverse scale, as an unsigned word, at which this warp must look at its results."""
    worst, first = gl.to_tensor(0), _own_unit(block, 0, GEOMETRY)
    for gate in gl.static_range(MATRIX.gates):
        for index in gl.static_range(GEOMETRY.lane_units):
            worst = gl.maximum(worst, class_of(_load_thresholds(buffers, block.direction, gate, first + index, MATRIX)))
    worst = ptx.max_in_warp(worst)
    return gl.where(worst == DENSE, -1, gl.where(worst == SPARSE, SIGN, 0)).to(gl.uint32, bitcast=True)


@gluon.jit
def is_alarming(scale: Value, level: Value) -> Value:
    return ptx.any_in_warp(scale.to(gl.uint32, bitcast=True) >= level)


@gluon.jit
def _is_in_doubt(size: Value, threshold: Value, scale: Value) -> Value:
    inverse = unless_vanishing(gl.abs(scale) * SHIFTED_SCALE) * (1 / SHIFTED_SCALE)
    return may_be_wrong(size, threshold, inverse, scale < 0)


@gluon.jit
def _largest_scale(word: Value) -> Value:
    """Of a sequence's lanes, with a sign if any has one."""
    return (max_in_row(magnitude(word)) | gl.where(any_in_row(word < 0), SIGN, 0)).to(gl.float32, bitcast=True)


@gluon.jit
def _any_in_doubt(buffers: Fields, block: Block, inbox: Value, scale: Value, CONFIG: gl.constexpr) -> Value:
    """Among this warp's results. It is quick, since a trained and pruned layer may ask at every step."""
    PER_LANE: gl.constexpr = CONFIG.geometry.lane_units
    zero = ptx.unforeseen_zero() * PER_LANE
    units = _own_unit(block, tile_indices(PER_LANE)[1] % PER_LANE + zero, CONFIG.geometry)
    doubts = units + tile_indices(PER_LANE)[0] < 0
    for gate in range(CONFIG.matrix.gates + zero * (CONFIG.matrix.gates > 1)):
        ptx.keep_rolled()
        threshold = _load_thresholds(buffers, block.direction + zero, gate, units, CONFIG.matrix)
        doubts |= _is_in_doubt(gl.abs(read_gate(inbox, gate, PER_LANE, CONFIG.product)), threshold, scale)
    return ptx.any_in_warps_part(doubts)


@gluon.jit
def _add_terms(
    total: Value, values: Values, matrix: Value, first: Values, is_wanted: Value, MATRIX: gl.constexpr
) -> Value:
    """`values` are the operand's, from one column of one of its gates on."""
    result, gate, column = first
    for index in gl.static_range(TERMS):
        address = weight_address(matrix, result, gate * MATRIX.operand_width + column + index, MATRIX)
        total += values[index] * gl.load(address, is_wanted & (column + index < MATRIX.operand_width), 0.0)
    return total


@gluon.jit
def _recurrent_product(
    buffers: Fields, block: Block, item: Item, result: Value, is_wanted: Value, CONFIG: gl.constexpr
) -> Value:
    PRODUCT: gl.constexpr = CONFIG.geometry.product
    copy = _copy_address(buffers.copies, block, item, gl.minimum(own_row(), block.tile_rows - 1), PRODUCT)
    matrix, total = of_direction(buffers.matrices, block.direction), gl.to_tensor(0.0)
    ptx.fence()
    for first in range(0, PRODUCT.whole_depth + ptx.unforeseen_zero(), TERMS):
        values = [(word & ~TAG).to(gl.float32, bitcast=True) for word in poll((copy + first,), item.step)[0]]
        chunk = first // PRODUCT.chunk_width
        column = chunk // PRODUCT.operand_gates * PRODUCT.chunk_width + first % PRODUCT.chunk_width
        gate = chunk % PRODUCT.operand_gates
        total = _add_terms(total, values, matrix, (result, gate, column), is_wanted, CONFIG.matrix)
    return total


@gluon.jit
def _input_product(
    args: Fields, buffers: Fields, block: Block, item: Item, result: Value, is_wanted: Value, CONFIG: gl.constexpr
) -> Value:
    STAGE: gl.constexpr = CONFIG.stage
    request = request_item(args, block, item, own_row() + ptx.unforeseen_zero(), CONFIG)
    place = settle_place(args, block.direction, request, STAGE)
    x = args.x + place.row.to(gl.int64) * STAGE.input_size
    matrix, total = of_direction(buffers.input_matrices, block.direction), gl.to_tensor(0.0)
    for first in range(0, STAGE.input_size + ptx.unforeseen_zero(), TERMS):
        values = ()
        for index in gl.static_range(TERMS):
            values += (gl.load(x + first + index, place.active & (first + index < STAGE.input_size), 0.0),)
        total = _add_terms(total, values, matrix, (result, 0, first), is_wanted, CONFIG.matrix)
    return total


@gluon.jit
def _mend_inbox(
    args: Fields, buffers: Fields, block: Block, item: Item, inbox: Value, word: Value, CONFIG: gl.constexpr
) -> None:
    """Replace the partial sums of each result that may be wrong. By chance a sum can be tiny, but hardly all its parts.

    Its loops stay loops, and its values are pinned, so that it takes no registers from the steps that do not need it.
    """
    GEOMETRY: gl.constexpr = CONFIG.geometry
    PER_LANE: gl.constexpr = GEOMETRY.lane_units
    PRODUCT: gl.constexpr = CONFIG.product
    MATRIX: gl.constexpr = CONFIG.matrix
    scale = _largest_scale(word)
    has_doubt = _any_in_doubt(buffers, block, inbox, scale, CONFIG)
    for index in range(gl.where(has_doubt, PRODUCT.gates * PER_LANE, 0)):
        zero = ptx.unforeseen_zero()
        here = Block(*[field + zero for field in block])
        gate, unit = index // PER_LANE, _own_unit(here, index % PER_LANE, GEOMETRY)
        sums, size = inbox_address(inbox, gate, PER_LANE, PRODUCT) + index % PER_LANE * 4, gl.to_tensor(0.0)
        for source in range(PRODUCT.sources + zero):
            ptx.keep_rolled()
            size += gl.abs(ptx.load_shared(sums + source * PRODUCT.source_bytes, 1, gl.float32)[0])
        is_wanted = _is_in_doubt(size, _load_thresholds(buffers, here.direction, gate, unit, MATRIX), scale)
        is_wanted &= (unit < MATRIX.width) & (own_row() < here.tile_rows)
        if ptx.any_in_warp(is_wanted):
            if CONFIG.is_input:
                total = _input_product(args, buffers, here, item, gate * MATRIX.width + unit, is_wanted, CONFIG)
            else:
                total = _recurrent_product(buffers, here, item, gate * MATRIX.width + unit, is_wanted, CONFIG)
            for source in range(PRODUCT.sources + zero):
                ptx.keep_rolled()
                ptx.store_shared(sums + source * PRODUCT.source_bytes, (gl.where(source == 0, total, 0.0),), is_wanted)


@gluon.jit
def mend_inboxes(args: Fields, buffers: Fields, block: Block, item: Item, scales: Values, CONFIG: gl.constexpr) -> None:
    """Every lane of a warp calls this."""
    _mend_inbox(args, buffers, block, item, smem.inbox_of(item, CONFIG.geometry).address, scales[0], CONFIG)
    if CONFIG.stage.input_size:
        _mend_inbox(args, buffers, block, item, smem.input_inbox_of(item, CONFIG.geometry), scales[1], CONFIG.of_input)
