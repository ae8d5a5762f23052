"""The cell's tensors and each thread's own values. In every warpgroup, 16 lanes hold one of a tile's 8 sequences."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ostinato.backends.triton.language import Value, Values, ptx


@gluon.constexpr_function
def _layout(per_lane: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, per_lane], [2, 16], [16, 1], [1, 0])


@gluon.jit
def own_row() -> Value:
    return ptx.thread_index() // 16 % 8


@gluon.jit
def row_lane() -> Value:
    return ptx.thread_index() % 16


@gluon.jit
def tile_indices(PER_LANE: gl.constexpr) -> Values:
    """A column of rows and a row of 16 * PER_LANE columns. A lane has adjacent columns."""
    rows = gl.arange(0, 32, gl.SliceLayout(1, _layout(PER_LANE))) % 8
    columns = gl.arange(0, 16 * PER_LANE, gl.SliceLayout(0, _layout(PER_LANE)))
    return rows[:, None], columns[None, :]


@gluon.jit
def max_in_row(value: Value) -> Value:
    """Of non-negative integers. Two whole-warp reductions overlap, and beat four shuffles."""
    is_first = ptx.thread_index() % 32 < 16
    first, second = ptx.max_in_warp(gl.where(is_first, value, 0)), ptx.max_in_warp(gl.where(is_first, 0, value))
    return gl.where(is_first, first, second)


@gluon.jit
def any_in_row(condition: Value) -> Value:
    return ptx.ballot(condition) & 0xFFFF << (ptx.thread_index() & 16) != 0


@gluon.jit
def to_lane_values(tensor: Value) -> Values:
    """Each thread's elements of a tensor, as tensors with one element a thread."""
    if tensor.shape[1] == 16:
        values = (gl.convert_layout(tensor, _layout(1), assert_trivial=True),)
    else:
        even, odd = gl.split(gl.reshape(tensor, (32, tensor.shape[1] // 2, 2)))
        evens, odds = to_lane_values(even), to_lane_values(odd)
        values = ()
        for index in gl.static_range(len(evens)):
            values += (evens[index], odds[index])
    return values


@gluon.jit
def load_tensor(address: Value, PER_LANE: gl.constexpr) -> Value:
    """The float32 tensor whose elements in each thread lie at that thread's address in shared memory."""
    values = ptx.load_shared(address, PER_LANE, gl.float32)
    _, columns = tile_indices(PER_LANE)
    tensor = gl.full((32, 16 * PER_LANE), values[0], gl.float32, _layout(PER_LANE))
    for index in gl.static_range(1, PER_LANE):
        tensor = gl.where(columns % PER_LANE == index, values[index], tensor)
    return tensor


@gluon.jit
def hold(loaded: Values) -> Values:
    """Carry loads to the next round of a loop. Unpacking 16-bit pairs any earlier would wait for them."""
    return [ptx.as_words(own) if own.dtype.primitive_bitwidth == 16 and own.shape[1] > 16 else own for own in loaded]


@gluon.jit
def release(held: Values, DTYPE: gl.constexpr) -> Values:
    return [ptx.as_halves(each, DTYPE) if each.dtype.is_int() else each for each in held]
