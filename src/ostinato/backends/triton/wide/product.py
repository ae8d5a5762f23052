"""A tile of sequences times a block's weights. The operand goes straight from L2 to registers, a chunk at a time.

`wgmma` gives a thread pairs of columns, 8 apart. The weights are permuted instead of the data, so that a thread's
pairs are adjacent in memory, both along the contraction and among the results.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ostinato.backends.triton.language import Value, Values, ptx, split_columns
from ostinato.backends.triton.wide import layouts
from ostinato.backends.triton.wide.layouts import CELL, CHUNK, ROWS, SCALES, TWO_CHUNKS, column_numbers, row_numbers

# Chunks in flight, at 8 registers each; nearby counts timed the same on an H200.
# The second product has fewer to spare, since the first one's sums wait.
INPUTS_AHEAD, OUTPUTS_AHEAD = gl.constexpr(12), gl.constexpr(6)


@gluon.jit
def _column_at(position: Value, VECTOR: gl.constexpr) -> Value:
    """The column of a chunk that `wgmma` has at this position, if each lane is to get vectors of adjacent ones."""
    pair, lane = position // 8, position // 2 % 4
    return pair // (VECTOR // 2) * (4 * VECTOR) + lane * VECTOR + pair % (VECTOR // 2) * 2 + position % 2


@gluon.jit
def stage_weights(matrix: Value, DEPTH: gl.constexpr, PITCH: gl.constexpr, WIDE: gl.constexpr) -> Value:
    """A block's rows of a 16-bit matrix in shared memory, [chunk, gates * units, depth]."""
    RESULTS: gl.constexpr = WIDE.padded_gates * CHUNK
    CHUNKS: gl.constexpr = (DEPTH + CHUNK - 1) // CHUNK
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 2], [2, 16], [8, 1], [1, 0])
    SHARED: gl.constexpr = gl.NVMMASharedLayout(2 * CHUNK, 16, rank=2)
    weights = gl.allocate_shared_memory(matrix.dtype.element_ty, (CHUNKS, RESULTS, CHUNK), SHARED)
    result = gl.arange(0, RESULTS, gl.SliceLayout(1, LAYOUT))[:, None]
    gate, unit = result // CHUNK, gl.program_id(0) * CHUNK + _column_at(result % CHUNK, layouts.RESULT_VECTOR)
    rows = matrix + (gate * WIDE.stage.width + unit) * PITCH
    has_row = (gate < WIDE.stage.cell.gates) & (unit < WIDE.stage.width)
    for chunk in range(CHUNKS):
        first = chunk * CHUNK
        depth = first + _column_at(gl.arange(0, CHUNK, gl.SliceLayout(0, LAYOUT))[None, :], layouts.OPERAND_VECTOR)
        weights.index(chunk).store(gl.load(rows + depth, has_row & (depth < DEPTH), 0))
    return weights


@gluon.constexpr_function
def _sums_layout(gates: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [8, 1], [16, gates * CHUNK.value, 16])


@gluon.jit
def _no_sums(WIDE: gl.constexpr) -> Value:
    return gl.zeros((ROWS, WIDE.padded_gates * CHUNK), gl.float32, _sums_layout(WIDE.padded_gates))


@gluon.jit
def _add_chunk(
    sums: Value, chunk: Value, weights: Value, hidden_zero: Value, INDEX: gl.constexpr, WIDE: gl.constexpr
) -> Value:
    """It leaves one product in flight, until the last.

    Were the zero not hidden, every chunk's descriptor would be made before the time loop and take registers.
    """
    IS_LAST: gl.constexpr = weights.shape[0] - 1 == INDEX
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, _sums_layout(WIDE.padded_gates), 2)
    operand = chunk.reshape(ROWS, 4, 4, 2).permute(0, 2, 1, 3).reshape(ROWS, CHUNK)
    operand = gl.convert_layout(operand, LAYOUT, assert_trivial=True)
    factor = weights.index(hidden_zero + INDEX).permute((1, 0))
    sums = warpgroup_mma(operand, factor, sums, use_acc=INDEX > 0, is_async=not IS_LAST)
    if not IS_LAST:
        ptx.await_earlier_products()
    return sums


@gluon.jit
def by_gate(sums: Value, WIDE: gl.constexpr) -> Values:
    """A tensor [sequences, units] for each gate."""
    sums = sums.reshape(ROWS, WIDE.padded_gates, 2, 2, 4, 2).permute(0, 1, 2, 4, 3, 5).reshape(sums.shape)
    gates = split_columns(sums, WIDE.padded_gates)[: WIDE.stage.cell.gates]
    return [gl.convert_layout(gl.convert_layout(gate, layouts.RESULT, assert_trivial=True), CELL) for gate in gates]


@gluon.jit
def load_pairs(
    rows: Value, has_row: Value, DEPTH: gl.constexpr, FIRST: gl.constexpr = 0, COUNT: gl.constexpr = INPUTS_AHEAD
) -> Values:
    """Some chunks of an operand, in twos. `rows` is a column with each sequence's address."""
    rows, has_row, pairs = gl.convert_layout(rows, TWO_CHUNKS), gl.convert_layout(has_row, TWO_CHUNKS), ()
    for start in gl.static_range(FIRST * CHUNK, min((FIRST + COUNT) * CHUNK, DEPTH), 2 * CHUNK):
        depth = start + column_numbers(TWO_CHUNKS)
        pairs += (gl.load(rows + depth, has_row & (depth < DEPTH), 0, cache_modifier=".cg"),)
    return pairs


@gluon.jit
def multiply_rows(
    weights: Value, pairs: Values, rows: Value, has_row: Value, DEPTH: gl.constexpr, WIDE: gl.constexpr
) -> Value:
    """`pairs` has the first chunks."""
    CHUNKS: gl.constexpr = weights.shape[0]
    hidden_zero, sums = ptx.pinned(0), _no_sums(WIDE)
    for index in gl.static_range(CHUNKS):
        if index % 2 == 0:
            pair = split_columns(gl.convert_layout(pairs[index // 2], layouts.TWO_OPERANDS), 2)
            pairs += load_pairs(rows, has_row, DEPTH, index + INPUTS_AHEAD, 2)
        sums = _add_chunk(sums, pair[index % 2], weights, hidden_zero, index, WIDE)
    return sums


@gluon.jit
def _load_chunks(operand: Value, FIRST: gl.constexpr, COUNT: gl.constexpr, WIDE: gl.constexpr) -> Values:
    """Some of an operand [blocks, ROWS, CHUNK]."""
    addresses, chunks = operand + row_numbers(layouts.OPERAND) * CHUNK + column_numbers(layouts.OPERAND), ()
    for index in gl.static_range(FIRST, min(FIRST + COUNT, WIDE.blocks)):
        chunks += (gl.load(addresses + index * (ROWS * CHUNK), cache_modifier=".cg"),)
    return chunks


@gluon.jit
def _load_scales(scales: Value, CHUNKS: gl.constexpr) -> Values:
    """Four chunks' to a tensor, so that the lanes of a row hold one each."""
    fours = ()
    for first in gl.static_range(0, CHUNKS, 4):
        chunk = first + column_numbers(SCALES)
        fours += (gl.load(scales + chunk * ROWS + row_numbers(SCALES), chunk < CHUNKS, 0, cache_modifier=".cg"),)
    return fours


@gluon.jit
def _shares_of_largest(scales: Values) -> Values:
    largest = scales[0]
    for index in gl.static_range(1, len(scales)):
        largest = gl.maximum(largest, scales[index])
    largest = gl.max(largest, 1, keep_dims=True)
    reciprocal = ((254 << 23) - largest.to(gl.int32, bitcast=True)).to(gl.float32, bitcast=True)
    return [(four * reciprocal).to(gl.float16) for four in scales], largest


@gluon.jit
def multiply_chunks(weights: Value, operand: Value, scales: Value, WIDE: gl.constexpr) -> Values:
    """The sums, and the scale of each row's. Given `scales`, each chunk is brought to that of its row's largest."""
    hidden_zero, sums, largest = ptx.pinned(0), _no_sums(WIDE), 1.0
    if WIDE.is_scaled:
        fours = _load_scales(scales, WIDE.blocks)
    chunks = _load_chunks(operand, 0, OUTPUTS_AHEAD, WIDE)
    if WIDE.is_scaled:
        shares, largest = _shares_of_largest(fours)
        largest = gl.convert_layout(largest, CELL)
    for index in gl.static_range(WIDE.blocks):
        chunk = chunks[index]
        if WIDE.is_scaled:
            share = gl.gather(shares[index // 4], gl.full((ROWS, 1), index % 4, gl.int32, SCALES), 1)
            chunk *= gl.convert_layout(share, layouts.OPERAND, assert_trivial=True)
        sums = _add_chunk(sums, chunk, weights, hidden_zero, index, WIDE)
        if index % 2 == 1:
            chunks += _load_chunks(operand, index - 1 + OUTPUTS_AHEAD, 2, WIDE)
    return sums, largest
