"""Rows times a matrix: the one product of the scans and of the large multiplications. It knows no cell.

The rows come as a table of addresses, so padding, packing and resets cost it nothing. The matrix is packed in panels
of a few vectors, and a tile of sums stays in registers while a panel passes:

    panel 0      panel 1          tile: 6 rows x the panel's vectors
    ┌─────────┐  ┌───────┐
    │ depth 0 │  │       │        for each depth: load the panel's vectors,
    │ depth 1 │  │       │        broadcast each row's value, and multiply and add
    └─────────┘  └───────┘
"""

from functools import partial
from typing import Any

from ostinato.backends.simd.compiler import ENTRY
from ostinato.backends.simd.cpu import LINE_BYTES
from ostinato.backends.simd.language import (
    Value,
    Variable,
    at_most,
    call,
    cases,
    code,
    either,
    function,
    loop,
    repeat_while,
    shuffle,
    splat,
    when,
    where,
)
from ostinato.backends.simd.memory import Fields, Floats, Integers, prefetch, tensor, vectors_in
from ostinato.spec.sizes import rounded_up

# How a matrix is read.
IN_PLACE = 0  # by dot products, for too few rows to repay packing
STREAMED = 1  # each panel is packed just before its one use
KEPT = 2  # all panels are packed in the first use

CHAINS = 8  # independent sums that keep two multipliers busy
DOT_COLUMNS = 4  # that are read together in place

MATRIX = (
    *("source", "bias", "pitch", "depth", "is_by_column", "reading"),
    *("gates", "gate_stride", "units"),  # its columns are `units` from each of `gates` runs in the source
    *("room", "uses", "panels", "narrow_width", "wide_panels"),
)


def room_for(columns: int, depth: int, reading: int, lanes: int, panel_vectors: int) -> int:
    """In elements: the biases, the panels, and what the packing of the last writes past its end."""
    panel, padded = panel_vectors * lanes, rounded_up(columns, lanes)
    return padded + lanes + {IN_PLACE: 0, STREAMED: panel * depth, KEPT: padded * depth}[reading] + panel * lanes


class Matrix:
    """A matrix as the product wants it described. `is_by_column` says that a column's values are adjacent."""

    def __init__(self, product: Value) -> None:
        self.product, self.address = product, Integers.on_stack(len(MATRIX)).address

    def describe(self, **fields: Any) -> None:
        Fields(MATRIX, self.address).update(**fields, uses=0)

    def multiply(
        self, rows: Integers, count: Any, out: Floats, pitch: Any, step: Any = 1, adds: Any = 0, is_zero: Any = 0
    ) -> None:
        """Each row's values are `step` apart. The sums go beside the biases, or beside `out` if it `adds`."""
        call(self.product, self.address, rows.address, count, step, out.address, pitch, adds, is_zero)


def _tile(
    height: int,
    width: int,
    panel: Value,
    depth: Value,
    table: Value,
    step: Value,
    out: Value,
    pitch: Value,
    addend: Value,
    addend_pitch: Value,
    ahead: Value,
) -> None:
    rows, lanes = [Floats(Integers(table)[row]) for row in range(height)], code.lanes
    chains = max(1, min(4, CHAINS // (height * width)))
    sums = [[[Variable(splat(0.0)) for _ in range(width)] for _ in rows] for _ in range(chains)]

    def add(k: Value, own: list[list[Variable]]) -> None:
        weights = [(Floats(panel) + k * (width * lanes)).load(vector * lanes) for vector in range(width)]
        if height > 3:
            prefetch(ahead, k * LINE_BYTES)
        for row, of_row in zip(rows, own, strict=True):
            factor = row.broadcast(k * step)
            for weight, total in zip(weights, of_row, strict=True):
                total.value += factor * weight

    whole = depth // chains * chains
    for k in loop(0, whole, chains):
        for chain in range(chains):
            add(k + chain, sums[chain])
    for k in loop(whole, depth) if chains > 1 else ():
        add(k, sums[0])
    for row in range(height):
        addends, results = Floats(addend) + row * addend_pitch, Floats(out) + row * pitch
        for vector in range(width):
            results.store(vector * lanes, sum((own[row][vector].value for own in sums), addends.load(vector * lanes)))


def _interleaved(first: Value, second: Value) -> list[Value]:
    lanes = code.lanes
    return [shuffle(first, second, [half + n // 2 + n % 2 * lanes for n in range(lanes)]) for half in (0, lanes // 2)]


def _transposed(vectors: list[Value]) -> list[Value]:
    half = code.lanes // 2
    for _ in range(half.bit_length()):
        vectors = [mixed for n in range(half) for mixed in _interleaved(vectors[n], vectors[n + half])]
    return vectors


def _totals(vectors: list[Value]) -> Value:
    """Lane n is the sum of the lanes of vector n."""
    while half := len(vectors) // 2:
        vectors = [low + high for low, high in (_interleaved(vectors[n], vectors[n + half]) for n in range(half))]
    return vectors[0]


def _pack(address: Value, panel: Value, first: Value, width: Value) -> None:
    """Columns past the last get values that nobody reads."""
    matrix, lanes = Fields(MATRIX, address), code.lanes
    source, pitch, depth, units, stride = tensor(matrix.source), matrix.pitch, matrix.depth, matrix.units, width * lanes
    for is_by_column in either(matrix.is_by_column != 0):
        if not is_by_column:  # it has one run of columns
            for k in loop(0, depth):
                row = source + (k * pitch + first)
                for column in loop(0, stride, lanes):
                    Floats(panel).store(k * stride + column, row.load(column, units - first - column))
            continue
        gate, unit, columns = Variable(first // units), Variable(first % units), Integers.on_stack(lanes)
        for vector in loop(0, width):
            for lane in loop(0, lanes):
                columns[lane] = (
                    source + (at_most(gate.value, matrix.gates - 1) * matrix.gate_stride + unit.value) * pitch
                ).address
                ends = unit.value + 1 == units
                gate.value, unit.value = gate.value + where(ends, 1, 0), where(ends, 0, unit.value + 1)
            for k, count in vectors_in(0, depth):
                target = Floats(panel) + (k * stride + vector * lanes)
                for lane, row in enumerate(_transposed([tensor(columns[n]).load(k, count) for n in range(lanes)])):
                    target.store(lane * stride, row)


def _multiply_in_place(address: Value, table: Value, count: Value, out: Value, out_pitch: Value, depth: Value) -> None:
    matrix, lanes = Fields(MATRIX, address), code.lanes
    pitch, units, whole, together = matrix.pitch, matrix.units, depth // lanes * lanes, min(lanes, DOT_COLUMNS)
    for gate in loop(0, matrix.gates):
        for unit, remaining in vectors_in(0, units):
            first, column = tensor(matrix.source) + (gate * matrix.gate_stride + unit) * pitch, gate * units + unit
            for index in loop(0, count):
                row, sums = Floats(Integers(table)[index]), [Variable(splat(0.0)) for _ in range(lanes)]
                for lane in range(0, lanes, together):
                    columns = [first + at_most(remaining - 1, lane + n) * pitch for n in range(together)]
                    for start, stop, tail in ((0, whole, None), (whole, depth, depth - whole)):
                        for k in loop(start, stop, lanes):
                            factors = row.load(k, tail)
                            for total, weights in zip(sums[lane:], columns, strict=False):
                                total.value += factors * weights.load(k, tail)
                result = _totals([total.value for total in sums]) + Floats(matrix.room).load(column)
                Floats(out).store(index * out_pitch + column, result)


def _prepare(matrix: Fields) -> None:
    """Gather the biases, and cut the columns into panels whose widths differ by at most one vector."""
    biases, units, most = Floats(matrix.room), matrix.units, code.cpu.tile[1]
    for gate in loop(0, matrix.gates):
        for unit, count in vectors_in(0, units):
            bias = (tensor(matrix.bias) + gate * matrix.gate_stride).load(unit, where(matrix.bias == 0, 0, count))
            biases.store(gate * units + unit, bias)
    vectors = (matrix.gates * units + code.lanes - 1) // code.lanes
    panels = (vectors + most - 1) // most
    matrix.update(panels=panels, narrow_width=vectors // panels, wide_panels=vectors % panels)


def write_product() -> None:
    (tallest, widest), lanes = code.cpu.tile, code.lanes
    shapes = {
        height * widest + width: (height, width) for height in range(1, tallest + 1) for width in range(1, widest + 1)
    }
    tiles = {key: function(f"tile{key}", 9, partial(_tile, *shape)) for key, shape in shapes.items()}
    pack, in_place = function("pack", 4, _pack), function("in_place", 6, _multiply_in_place)

    def multiply_panels(
        address: Value, table: Value, count: Value, step: Value, out: Value, pitch: Value, adds: Value, depth: Value
    ) -> None:
        matrix = Fields(MATRIX, address)
        biases, is_kept, is_reversed = Floats(matrix.room), matrix.reading == KEPT, matrix.uses % 2 == 1
        panels = biases + (matrix.panels * matrix.narrow_width + matrix.wide_panels + 1) * lanes
        for turn in loop(0, matrix.panels):
            index = where(
                is_reversed, matrix.panels - 1 - turn, turn
            )  # the panels that were used last are in the cache
            width = matrix.narrow_width + where(index < matrix.wide_panels, 1, 0)
            first = (index * matrix.narrow_width + at_most(index, matrix.wide_panels)) * lanes
            panel = panels + where(is_kept, first * depth, 0)
            with when((depth > 0) & (~is_kept | (matrix.uses == 0))):
                call(pack, address, panel.address, first, width)
            done, following = Variable(0), panel + where(is_kept, where(is_reversed, -lanes, lanes) * width * depth, 0)
            ahead = Variable(following.address)  # the first tiles fetch the next panel between them
            for _ in repeat_while(lambda: done.value < count):  # noqa: B023
                left = count - done.value
                height = where(left <= tallest, left, at_most((left + 1) // 2, tallest))
                results = (Floats(out) + (done.value * pitch + first)).address
                addend = where(adds != 0, results, (biases + first).address), where(adds != 0, pitch, 0)
                for key in cases(height * widest + width, list(tiles)):
                    call(
                        tiles[key],
                        panel.address,
                        depth,
                        (Integers(table) + done.value).address,
                        step,
                        results,
                        pitch,
                        *addend,
                        ahead.value,
                    )
                done.value += height
                ahead.value = at_most(
                    ahead.value + depth * LINE_BYTES, (following + width * lanes * depth).address - depth * LINE_BYTES
                )

    def product(
        address: Value, table: Value, count: Value, step: Value, out: Value, pitch: Value, adds: Value, is_zero: Value
    ) -> None:
        matrix = Fields(MATRIX, address)
        with when((matrix.units > 0) & (count > 0)):
            with when(matrix.uses == 0):
                _prepare(matrix)
            depth = where(is_zero != 0, 0, matrix.depth)
            for is_in_place in either(matrix.reading == IN_PLACE):
                if is_in_place:
                    call(in_place, address, table, count, out, pitch, depth)
                else:
                    multiply_panels(address, table, count, step, out, pitch, adds, depth)
            matrix.update(uses=matrix.uses + where(depth > 0, 1, 0))

    function(ENTRY, 8, product)
