"""Finding the rows that scaled float16 may have spoilt, and computing them again in float32. See `scaling`.

None of this runs for a matrix whose rows are all dense. Otherwise each block publishes its units in float32 too.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ostinato.backends.triton.language import Fields, Value, Values, ptx, scaling
from ostinato.backends.triton.step.places import Place, of_direction
from ostinato.backends.triton.tiles.block import TileIndex
from ostinato.backends.triton.wide.layouts import CELL, CHUNK, ROWS, column_numbers, row_numbers


@gluon.jit
def worst_class(matrices: Fields, where: TileIndex, STAGE: gl.constexpr) -> Value:
    """Among all the rows of a direction's matrix, so that the blocks of a team agree."""
    RESULTS: gl.constexpr = STAGE.cell.gates * STAGE.width
    result = row_numbers(CELL) * CHUNK + column_numbers(CELL)
    gl.static_assert(RESULTS <= ROWS * CHUNK)
    thresholds = gl.load(of_direction(matrices.thresholds, where.direction) + result, result < RESULTS, 0)
    return gl.max(gl.max(scaling.class_of(thresholds), 1), 0)


@gluon.jit
def copy_output(buffers: Fields, line: Value, output: Value) -> None:
    gl.store(buffers.copies + line * CHUNK + column_numbers(CELL), output)
    least = buffers.least + line
    gl.store(least, gl.min(scaling.normal_magnitude(output), 1, keep_dims=True).to(gl.int32, bitcast=True))


@gluon.jit
def _mended(
    products: Values, matrices: Fields, where: TileIndex, operand: Values, IS_INPUT: gl.constexpr, STAGE: gl.constexpr
) -> Values:
    """`operand` is three columns: the address of each sequence's first chunk, its scale, and whether it underflowed."""
    DEPTH: gl.constexpr = STAGE.input_size if IS_INPUT else STAGE.width
    CHUNK_STRIDE: gl.constexpr = CHUNK if IS_INPUT else ROWS * CHUNK
    rows, scale, underflowed = operand
    units = where.units + ptx.unforeseen_zero()  # which keeps these addresses out of the time loop's registers
    thresholds, is_real = of_direction(matrices.thresholds, where.direction) + units, units < STAGE.width
    doubts = gl.zeros((ROWS, CHUNK), gl.int32, CELL)
    for gate in gl.static_range(len(products)):
        threshold = gl.load(thresholds + gate * STAGE.width, is_real, 0)
        size, inverse = gl.abs(products[gate]), scaling.unless_vanishing(scale)
        doubts |= scaling.may_be_wrong(size, threshold, inverse, underflowed).to(gl.int32)
    has_doubt = gl.max(doubts, 1, keep_dims=True) != 0
    if ptx.any_in_warps_part(has_doubt):
        mended = ()
        for gate in gl.static_range(len(products)):  # one at a time, for the same reason
            zero = ptx.unforeseen_zero()
            weights = of_direction(matrices.original, where.direction) + (gate * STAGE.width + units + zero) * DEPTH
            total = gl.where(has_doubt, 0.0, products[gate])
            for depth in range(DEPTH + zero):
                address = rows + (depth // CHUNK * CHUNK_STRIDE + depth % CHUNK)
                values = gl.load(address, has_doubt, 0, cache_modifier=".cg")
                total = gl.where(has_doubt, total + values * gl.load(weights + depth, is_real, 0), total)
            mended += (total,)
        products = mended
    return products


@gluon.jit
def mended_products(
    buffers: Fields, where: TileIndex, first_line: Value, products: Values, scale: Value, WIDE: gl.constexpr
) -> Values:
    line, block = first_line + row_numbers(CELL), column_numbers(CELL) + ptx.unforeseen_zero()
    least = gl.load(buffers.least + line + block * ROWS, block < WIDE.blocks, -1, cache_modifier=".cg")
    least = gl.min(least.to(gl.uint32, bitcast=True), 1, keep_dims=True)
    operand = buffers.copies + line * CHUNK, scale, scaling.underflows(least, scale, 1)
    return _mended(products, buffers.matrices, where, operand, False, WIDE.stage)


@gluon.jit
def mended_input_products(
    args: Fields, buffers: Fields, where: TileIndex, place: Place, products: Values, scale: Value, WIDE: gl.constexpr
) -> Values:
    x = args.x + place.row.to(gl.int64) * WIDE.stage.input_size
    underflowed = gl.load(buffers.inputs.thresholds + place.row, place.active, 0) < 0
    return _mended(products, buffers.input_matrices, where, (x, scale, underflowed), True, WIDE.stage)
