"""Rows times a matrix: the one product of the scans and of the large multiplications. It knows no cell.

The rows come as a table of addresses, so padding, packed sequences and resets cost it nothing. A tile of sums, up to
six rows by one panel, stays in registers. At each depth it loads the panel's vectors and broadcasts each row's value.
"""

from copy import copy
from functools import partial
from typing import Any, NamedTuple

from ostinato.backends.simd import packing
from ostinato.backends.simd.compiler import ENTRY
from ostinato.backends.simd.cpu import LINE_BYTES, computed_in
from ostinato.backends.simd.language import (
    Value,
    Variable,
    as_value,
    at_most,
    call,
    cases,
    code,
    function,
    loop,
    repeat_while,
    splat,
    when,
    where,
)
from ostinato.backends.simd.memory import Fields, Floats, Integers, prefetch, tensor, vectors_in
from ostinato.spec.sizes import ceil_div

CHAINS = 8  # independent sums that keep two multipliers busy
DOT_COLUMNS = 4  # that are read together in place
PACKED_ROWS_DEPTH = 6  # in vectors: the least that repays transposing the results
IDLE_SHARE = 0.4  # of one vector of packed rows, which costs what packing the matrix would


class Matrix:
    """A kernel's handle on one. `product` is the address of the compiled product."""

    def __init__(self, product: Value, count: int = 1) -> None:
        self.product, self.address = product, Integers.on_stack(count * len(packing.MATRIX)).address

    def following(self, index: Value) -> "Matrix":
        """Another of the `count` that it has room for."""
        other = copy(self)
        other.address = (Integers(self.address) + index * len(packing.MATRIX)).address
        return other

    def describe(
        self,
        source: Floats,
        pitch: Value,
        is_by_column: Any,
        units: Value,
        depth: Value,
        reading: Any,
        room: Floats,
        **gated: Any,
    ) -> None:
        """`is_by_column` says that a column's values are adjacent. `gated` may give gates, gate_stride and bias."""
        given = source.address, pitch, is_by_column, units, depth, reading, room.address, 1, 0, 0
        Fields(packing.MATRIX, self.address).update(**dict(zip(packing.SOURCE, given, strict=True)) | gated, uses=0)

    def multiply(
        self, rows: Integers, count: Any, out: Floats, pitch: Any, step: Any = 1, adds: Any = 0, is_zero: Any = 0
    ) -> None:
        """Whole vectors: products plus biases, or plus `out` if it `adds`. A row has its values `step` apart."""
        call(self.product, self.address, *Work(rows.address, count, step, out.address, pitch, adds), is_zero)


class Work(NamedTuple):
    table: Value
    count: Value  # type: ignore[assignment]
    step: Value
    out: Value
    pitch: Value
    adds: Value


class Tile(NamedTuple):
    panel: Value
    depth: Value
    table: Value
    step: Value
    out: Value
    pitch: Value
    addends: Value
    addends_pitch: Value
    ahead: Value  # worth prefetching


def _multiply_tile(height: int, width: int, *fields: Value) -> None:
    tile, lanes, chains = Tile(*fields), code.lanes, min(4, ceil_div(CHAINS, height * width))
    rows = [Floats(Integers(tile.table)[row]) for row in range(height)]
    sums = [[[Variable(splat(0.0)) for _ in range(width)] for _ in rows] for _ in range(chains)]

    def add(k: Value, chain: int) -> None:
        weights = [(Floats(tile.panel) + k * (width * lanes)).load(vector * lanes) for vector in range(width)]
        if height > 3:  # with fewer rows it waits for its own weights
            prefetch(tile.ahead, k * LINE_BYTES)
        for row, totals in zip(rows, sums[chain], strict=True):
            factor = row.broadcast(k * tile.step)
            for weight, total in zip(weights, totals, strict=True):
                total.value += factor * weight

    whole = tile.depth // chains * chains
    for k in loop(0, whole, chains):
        for chain in range(chains):
            add(k + chain, chain)
    for k in loop(whole, tile.depth) if chains > 1 else ():
        add(k, 0)
    for row in range(height):
        addends, results = Floats(tile.addends) + row * tile.addends_pitch, Floats(tile.out) + row * tile.pitch
        for vector in range(width):
            results.store(vector * lanes, sum((own[row][vector].value for own in sums), addends.load(vector * lanes)))


def _multiply_tiles(count: Any, columns: Value, whole: Tile) -> None:
    """`count` rows times one panel. The first tiles prefetch between them as much as the panel holds."""
    call(function("tiles", 2 + len(whole), _cut_into_tiles), count, columns, *whole)


def _cut_into_tiles(count: Value, columns: Value, *fields: Value) -> None:
    whole, (tallest, widest) = Tile(*fields), code.cpu.tile
    tiles = {
        height * widest + width: function(f"tile_{height}x{width}", len(whole), partial(_multiply_tile, height, width))
        for height in range(1, tallest + 1)
        for width in range(1, widest + 1)
    }
    done, ahead, fetched = Variable(0), Variable(whole.ahead), whole.depth * LINE_BYTES
    last_ahead = (Floats(whole.ahead) + columns * whole.depth).address - fetched
    for _ in repeat_while(lambda: done.value < count):
        left = count - done.value
        height = where(left <= tallest, left, at_most((left + 1) // 2, tallest))  # no last tile is much shorter
        tile = whole._replace(
            table=(Integers(whole.table) + done.value).address,
            out=(Floats(whole.out) + done.value * whole.pitch).address,
            addends=(Floats(whole.addends) + done.value * whole.addends_pitch).address,
            ahead=ahead.value,
        )
        for shape in cases(height * widest + columns // code.lanes, list(tiles)):
            call(tiles[shape], *tile)
        done.value, ahead.value = done.value + height, at_most(ahead.value + fetched, last_ahead)


def _multiply_panels(address: Value, depth: Value, *fields: Value) -> None:
    matrix, work, pack = Fields(packing.MATRIX, address), Work(*fields), function("pack", 4, packing.pack)
    biases, is_kept = Floats(matrix.room), matrix.reading == packing.KEPT
    panels = biases + (packing.first_column(matrix, matrix.panels) + code.lanes)
    is_reversed = matrix.uses % 2 == 1  # the panels that were used last are still in the cache
    for turn in loop(0, matrix.panels):
        index = where(is_reversed, matrix.panels - 1 - turn, turn)
        first = packing.first_column(matrix, index)
        columns, panel = packing.first_column(matrix, index + 1) - first, panels + where(is_kept, first * depth, 0)
        with when((depth > 0) & (~is_kept | (matrix.uses == 0))):
            call(pack, address, panel.address, first, columns)
        following = panel + where(is_kept, where(is_reversed, 0 - columns, columns) * depth, 0)
        out = (Floats(work.out) + first).address
        addends = where(work.adds != 0, out, (biases + first).address), where(work.adds != 0, work.pitch, 0)
        whole = Tile(panel.address, depth, work.table, work.step, out, work.pitch, *addends, following.address)
        _multiply_tiles(work.count, columns, whole)


def _packs_rows(matrix: Fields, depth: Value, work: Work) -> Value:
    """Whether that is possible, and quicker than packing a matrix for its one use."""
    lanes, widest = code.lanes, code.cpu.tile[1] * code.lanes
    can = (matrix.reading == packing.STREAMED) & (matrix.is_by_column != 0) & (work.step == 1) & (work.adds == 0)
    is_large = (matrix.gates * matrix.units >= 2 * widest) & (depth >= PACKED_ROWS_DEPTH * lanes)
    idle_lanes = (work.count + lanes - 1) // lanes * lanes - work.count
    return can & is_large & (work.count <= 2 * widest) & (idle_lanes <= int(IDLE_SHARE * lanes))


def _multiply_packed_rows(address: Value, depth: Value, *fields: Value) -> None:
    """The tiles with their operands exchanged: the rows are the panel, and the matrix's columns are broadcast."""
    matrix, work, lanes = Fields(packing.MATRIX, address), Work(*fields), code.lanes
    columns, widest = packing.first_column(matrix, matrix.panels), code.cpu.tile[1] * lanes
    biases, table = Floats(matrix.room), Integers.on_stack(lanes)
    sums, results, panel = (biases + (columns + lanes + index * lanes * widest) for index in range(3))
    for first in loop(0, work.count, widest):
        count = at_most(work.count - first, widest)
        width = (count + lanes - 1) // lanes * lanes
        for row in loop(0, width, lanes):
            for lane in loop(0, lanes):
                table[lane] = Integers(work.table)[first + at_most(row + lane, count - 1)]
            packing.transpose(table, depth, panel + row, width)
        for column, sources in packing.column_addresses(matrix, as_value(0), columns):
            for lane in loop(0, lanes):
                table[lane] = (sums + lane * width).address
                for row in loop(0, width, lanes):
                    sums.store(lane * width + row, biases.broadcast(column + lane))
            ahead, both = (Floats(sources[0]) + lanes * matrix.pitch).address, (sums.address, width)
            _multiply_tiles(lanes, width, Tile(panel.address, depth, sources.address, as_value(1), *both, *both, ahead))
            packing.transpose(table, width, results, lanes)
            for row in loop(0, count):
                Floats(work.out).store((first + row) * work.pitch + column, results.load(row * lanes))


def _multiply_in_place(address: Value, depth: Value, *fields: Value) -> None:
    matrix, work = Fields(packing.MATRIX, address), Work(*fields)
    for gate in loop(0, matrix.gates):
        for unit, remaining in vectors_in(0, matrix.units):
            first, column = (
                tensor(matrix.source) + (gate * matrix.gate_stride + unit) * matrix.pitch,
                gate * matrix.units + unit,
            )
            for row in loop(0, work.count):
                dots = _dot_products(Floats(Integers(work.table)[row]), first, matrix.pitch, remaining, depth)
                Floats(work.out).store(row * work.pitch + column, dots + Floats(matrix.room).load(column))


def _dot_products(row: Floats, first: Floats, pitch: Value, columns: Value, depth: Value) -> Value:
    """Lane n has that of the row with column n."""
    lanes, whole = code.lanes, depth // code.lanes * code.lanes
    sums = [Variable(splat(0.0)) for _ in range(lanes)]
    for lane in range(0, lanes, DOT_COLUMNS):
        own = [
            (total, first + at_most(columns - 1, n) * pitch)
            for n, total in enumerate(sums[lane : lane + DOT_COLUMNS], lane)
        ]
        for start, stop, count in ((0, whole, None), (whole, depth, depth - whole)):
            for k in loop(start, stop, lanes):
                factors = row.load(k, count)
                for total, weights in own:
                    total.value += factors * weights.load(k, count)
    vectors = [total.value for total in sums]
    while len(vectors) > 1:
        vectors = [low + high for low, high in packing.interleaved_halves(vectors)]
    return vectors[0]


def write_product() -> None:
    def product(address: Value, *fields: Value) -> None:
        matrix, work, is_zero = Fields(packing.MATRIX, address), Work(*fields[:-1]), fields[-1]
        with when((matrix.units > 0) & (work.count > 0)):
            with when(matrix.uses == 0):
                packing.prepare(matrix)
            depth = where(is_zero != 0, 0, matrix.depth)
            ways = [_multiply_in_place, _multiply_panels]
            way = where(matrix.reading == packing.IN_PLACE, 0, 1)
            if code.dtype == computed_in(code.dtype):  # a tile cannot broadcast 16-bit weights
                ways, way = [*ways, _multiply_packed_rows], where(_packs_rows(matrix, depth, work), 2, way)
            for index in cases(way, range(len(ways))):
                call(function(ways[index].__name__, 2 + len(work), ways[index]), address, depth, *work)
            matrix.update(uses=matrix.uses + where(depth > 0, 1, 0))

    function(ENTRY, 2 + len(Work._fields), product)
