"""A tile of sequences times a block's weights. The operand goes straight from L2 to registers, a chunk at a time.

`wgmma` gives a thread pairs of columns, 8 apart. The weights are permuted instead of the data, so that a thread's
pairs are adjacent in memory, both along the contraction and among the results.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ostinato.kernels import ptx
from ostinato.kernels.values import Value, Values, split_columns
from ostinato.plan import wide

ROWS, CHUNK = gl.constexpr(wide.TILE_ROWS), gl.constexpr(wide.CHUNK)
OPERAND_VECTOR = gl.constexpr(8)  # 16 bytes
CHUNKS_AHEAD = gl.constexpr(6)


@gluon.constexpr_function
def tile_layout(vector: int) -> gl.DistributedLinearLayout:
    """[ROWS, CHUNK], with the rows where `wgmma` has them and each thread's columns in vectors."""
    columns, bits = [[0, 1 << bit] for bit in range(5)], vector.bit_length() - 1
    registers = [*columns[:bits], *columns[bits + 2 :], [8, 0]]
    lanes = [*columns[bits : bits + 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0], [64, 0]], [], [ROWS.value, CHUNK.value])


@gluon.constexpr_function
def sums_layout(gates: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [8, 1], [16, gates * CHUNK.value, 16])


@gluon.jit
def chunk_columns(VECTOR: gl.constexpr) -> Value:
    return gl.arange(0, CHUNK, gl.SliceLayout(0, tile_layout(VECTOR)))[None, :]


@gluon.jit
def _column_at(position: Value, VECTOR: gl.constexpr) -> Value:
    """The column of a chunk that `wgmma` has at this position."""
    pair, lane = position // 8, position // 2 % 4
    return pair // (VECTOR // 2) * (4 * VECTOR) + lane * VECTOR + pair % (VECTOR // 2) * 2 + position % 2


@gluon.jit
def stage_weights(matrix: Value, block: Value, DEPTH: gl.constexpr, PITCH: gl.constexpr, WIDE: gl.constexpr) -> Value:
    """A block's rows of a 16-bit matrix in shared memory, [chunk, gates * units, depth]."""
    RESULTS: gl.constexpr = WIDE.padded_gates * CHUNK
    CHUNKS: gl.constexpr = (DEPTH + CHUNK - 1) // CHUNK
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 2], [2, 16], [8, 1], [1, 0])
    weights = gl.allocate_shared_memory(
        matrix.dtype.element_ty, (CHUNKS, RESULTS, CHUNK), gl.NVMMASharedLayout(2 * CHUNK, 16, rank=2)
    )
    result = gl.arange(0, RESULTS, gl.SliceLayout(1, LAYOUT))[:, None]
    gate, unit = result // CHUNK, block * CHUNK + _column_at(result % CHUNK, WIDE.vector)
    rows = matrix + (gate * WIDE.stage.width + unit) * PITCH
    has_row = (gate < WIDE.stage.cell.gates) & (unit < WIDE.stage.width)
    for chunk in range(CHUNKS):
        depth = chunk * CHUNK + _column_at(gl.arange(0, CHUNK, gl.SliceLayout(0, LAYOUT))[None, :], OPERAND_VECTOR)
        weights.index(chunk).store(gl.load(rows + depth, has_row & (depth < DEPTH), 0))
    return weights


@gluon.jit
def _column_for(column: Value, VECTOR: gl.constexpr) -> Value:
    return gl.convert_layout(column, tile_layout(VECTOR), assert_trivial=True)


@gluon.jit
def _load_chunk(rows: Value, has_row: Value, INDEX: gl.constexpr, DEPTH: gl.constexpr) -> Value:
    depth = INDEX * CHUNK + chunk_columns(OPERAND_VECTOR)
    return gl.load(rows + depth, has_row & (depth < DEPTH), 0, cache_modifier=".cg")


@gluon.jit
def load_scales(rows: Value, has_row: Value, CHUNKS: gl.constexpr) -> Values:
    """Each chunk's, four to a tensor: the lanes that share a row hold one each."""
    rows, has_row = _column_for(rows, 1), _column_for(has_row, 1)
    fours = ()
    for first in gl.static_range(0, CHUNKS, 4):
        chunk = first + gl.arange(0, 4, gl.SliceLayout(0, tile_layout(1)))[None, :]
        fours += (gl.load(rows + chunk, has_row & (chunk < CHUNKS), 0, cache_modifier=".cg"),)
    return fours


@gluon.jit
def _shares_of_largest(scales: Values) -> Values:
    largest = scales[0]
    for index in gl.static_range(1, len(scales)):
        largest = gl.maximum(largest, scales[index])
    largest = gl.max(largest, 1, keep_dims=True)
    factor = ((254 << 23) - largest.to(gl.int32, bitcast=True)).to(gl.float32, bitcast=True)
    return [(four * factor).to(gl.float16) for four in scales], largest


@gluon.jit
def multiply(
    weights: Value, rows: Value, has_row: Value, scales: Values, DEPTH: gl.constexpr, WIDE: gl.constexpr
) -> Values:
    """A tensor [sequences, units] for each gate. `rows` is a column with the address of each sequence's operand.

    Chunks that have `scales` are brought to that of their row's largest, which is returned too.
    """
    CHUNKS: gl.constexpr = weights.shape[0]
    SUMS: gl.constexpr = sums_layout(WIDE.padded_gates)
    rows, has_row = _column_for(rows, OPERAND_VECTOR), _column_for(has_row, OPERAND_VECTOR)
    first = ptx.unforeseen_zero()  # or else every chunk's descriptor is made before the loop, and takes registers
    chunks = ()
    for index in gl.static_range(min(CHUNKS_AHEAD, CHUNKS)):
        chunks += (_load_chunk(rows, has_row, index, DEPTH),)
    if len(scales) > 0:
        shares, largest = _shares_of_largest(scales)
    sums = gl.zeros((ROWS, WIDE.padded_gates * CHUNK), gl.float32, SUMS)
    for index in gl.static_range(CHUNKS):
        values = chunks[index]
        if len(scales) > 0:
            values *= _column_for(
                gl.gather(shares[index // 4], gl.full((ROWS, 1), index % 4, gl.int32, tile_layout(1)), 1),
                OPERAND_VECTOR,
            )
        operand = values.reshape(ROWS, 4, 4, 2).permute(0, 2, 1, 3).reshape(ROWS, CHUNK)
        operand = gl.convert_layout(operand, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)
        sums = warpgroup_mma(
            operand, weights.index(first + index).permute((1, 0)), sums, use_acc=index > 0, is_async=True
        )
        if index + CHUNKS_AHEAD < CHUNKS:
            chunks += (_load_chunk(rows, has_row, index + CHUNKS_AHEAD, DEPTH),)
        sums = warpgroup_mma_wait(min(1, CHUNKS - 1 - index), (sums,))
    sums = sums.reshape(ROWS, WIDE.padded_gates, 8 // WIDE.vector, WIDE.vector // 2, 4, 2).permute(0, 1, 2, 4, 3, 5)
    gates = split_columns(sums.reshape(ROWS, WIDE.padded_gates * CHUNK), WIDE.padded_gates)[: WIDE.stage.cell.gates]
    gates = [gl.convert_layout(gate, tile_layout(WIDE.vector), assert_trivial=True) for gate in gates]
    return gates, _column_for(largest, WIDE.vector) if len(scales) > 0 else 1.0
