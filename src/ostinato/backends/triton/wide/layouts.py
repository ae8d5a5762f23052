"""How a tile's tensors lie over eight warps, each of which has 16 rows.

`wgmma` gives a row to four lanes, which reach only half a line of memory with one instruction. So wherever rows meet
memory, eight lanes share each.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ostinato.backends.triton.language import Value
from ostinato.backends.triton.wide import plan as wide

ROWS, CHUNK = gl.constexpr(wide.TILE_ROWS), gl.constexpr(wide.CHUNK)
RESULT_VECTOR, OPERAND_VECTOR = gl.constexpr(4), gl.constexpr(8)  # 16 bytes of float32, and of 16-bit values


@gluon.constexpr_function
def tile_layout(lanes: int, vector: int, width: int) -> gl.DistributedLinearLayout:
    """Four or eight `lanes` share a row, each with some adjacent columns. The two differ by one round of shuffles."""
    columns = [[0, 1 << bit] for bit in range(width.bit_length() - 1)]
    first = vector.bit_length() - 1
    last = first + lanes.bit_length() - 1
    odd_row = [[1, 0]]
    registers = columns[:first] + columns[last:] + odd_row * (lanes == 8) + [[8, 0]]
    lane_bases = columns[first:last] + odd_row * (lanes == 4) + [[2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lane_bases, [[16, 0], [32, 0], [64, 0]], [], [ROWS.value, width])


CELL = gl.constexpr(tile_layout(8, RESULT_VECTOR, wide.CHUNK))
RESULT = gl.constexpr(tile_layout(4, RESULT_VECTOR, wide.CHUNK))
OPERAND = gl.constexpr(tile_layout(4, OPERAND_VECTOR, wide.CHUNK))
TWO_CHUNKS = gl.constexpr(tile_layout(8, OPERAND_VECTOR, 2 * wide.CHUNK))
TWO_OPERANDS = gl.constexpr(tile_layout(4, OPERAND_VECTOR, 2 * wide.CHUNK))
SCALES = gl.constexpr(tile_layout(4, 1, 4))


@gluon.jit
def row_numbers(LAYOUT: gl.constexpr) -> Value:
    return gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]


@gluon.jit
def column_numbers(LAYOUT: gl.constexpr) -> Value:
    return gl.arange(0, LAYOUT.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
