"""A matrix as the product reads it: its biases, and then panels of a few vectors across.

panel 0            panel 1
┌───┬───┬───┬───┐  ┌───┬───┬───┐
│   depth 0     │  │           │     Each is contiguous. Their widths differ by at most one vector.
│   depth 1     │  │           │     The columns are `units` from each of `gates` runs in the source.
└───┴───┴───┴───┘  └───┴───┴───┘
"""

from collections.abc import Iterator
from typing import Any

import torch

from ostinato.backends.simd.cpu import Cpu
from ostinato.backends.simd.language import Value, Variable, at_most, call, code, either, function, loop, shuffle, where
from ostinato.backends.simd.memory import Fields, Floats, Integers, tensor, vectors_in
from ostinato.spec.sizes import rounded_up

# How a matrix is read.
IN_PLACE = 0  # by dot products, for too few rows to repay packing
STREAMED = 1  # each panel is packed just before its one use, or else the rows are
KEPT = 2  # all panels are packed in the first use

ROWS_AHEAD = 16  # of a strided copy, which the hardware does not foresee

SOURCE = ("source", "pitch", "is_by_column", "units", "depth", "reading", "room", "gates", "gate_stride", "bias")
MATRIX = (*SOURCE, "uses", "panels", "narrow_width", "wide_panels")


def room_for(columns: int, depth: int, reading: int, cpu: Cpu, dtype: torch.dtype) -> int:
    """In elements: the biases, the panels, and what the packing of the last writes past its end."""
    lanes = cpu.lanes(dtype)
    padded = rounded_up(columns, lanes)
    panel = min(padded, cpu.tile[1] * lanes)
    sums = 2 * panel * lanes  # of a product with packed rows, both ways round
    packed = {IN_PLACE: 0, STREAMED: panel * (depth + lanes) + sums, KEPT: padded * depth + panel * lanes}
    return padded + lanes + packed[reading]


def prepare(matrix: Fields) -> None:
    """Gather the biases, and cut the columns into panels."""
    biases, units, most = Floats(matrix.room), matrix.units, code.cpu.tile[1]
    for gate in loop(0, matrix.gates):
        for unit, count in vectors_in(0, units):
            bias = (tensor(matrix.bias) + gate * matrix.gate_stride).load(unit, where(matrix.bias == 0, 0, count))
            biases.store(gate * units + unit, bias)
    vectors = (matrix.gates * units + code.lanes - 1) // code.lanes
    panels = (vectors + most - 1) // most
    matrix.update(panels=panels, narrow_width=vectors // panels, wide_panels=vectors % panels)


def first_column(matrix: Fields, panel: Value) -> Value:
    return (panel * matrix.narrow_width + at_most(panel, matrix.wide_panels)) * code.lanes


def pack(address: Value, panel: Value, first: Value, columns: Value) -> None:
    """Columns past the last get values that nobody reads."""
    matrix = Fields(MATRIX, address)
    for is_by_column in either(matrix.is_by_column != 0):
        (_gather if is_by_column else _copy)(matrix, Floats(panel), first, columns)


def _copy(matrix: Fields, panel: Floats, first: Value, columns: Value) -> None:
    """Such a matrix has one run of columns."""
    source, pitch, remaining = tensor(matrix.source) + first, matrix.pitch, matrix.units - first
    for k in loop(0, matrix.depth):
        for column in loop(0, columns, code.lanes):
            panel.store(k * columns + column, source.load(k * pitch + column, remaining - column))
            source.prefetch((k + ROWS_AHEAD) * pitch + column)


def _gather(matrix: Fields, panel: Floats, first: Value, columns: Value) -> None:
    for column, sources in column_addresses(matrix, first, columns):
        transpose(sources, matrix.depth, panel + column, columns, code.lanes * matrix.pitch)


def column_addresses(matrix: Fields, first: Any, columns: Value) -> Iterator[tuple[Value, Integers]]:
    """Each vector of columns, with a table of where they start in the source."""
    units = matrix.units
    gate, unit, sources = Variable(first // units), Variable(first % units), Integers.on_stack(code.lanes)
    for column in loop(0, columns, code.lanes):
        for place in loop(0, code.lanes):
            row = at_most(gate.value, matrix.gates - 1) * matrix.gate_stride + unit.value
            sources[place], ends = (tensor(matrix.source) + row * matrix.pitch).address, unit.value + 1 == units
            gate.value, unit.value = gate.value + where(ends, 1, 0), where(ends, 0, unit.value + 1)
        yield column, sources


def transpose(sources: Integers, length: Value, out: Floats, pitch: Any, ahead: Any = 0) -> None:
    """A vector's worth of runs become the columns of `out`, whose rows are rounded up to whole vectors."""
    call(function("transpose", 5, _transpose), sources.address, length, out.address, pitch, ahead)


def _transpose(table: Value, length: Value, out: Value, pitch: Value, ahead: Value) -> None:
    lanes, sources = code.lanes, Integers(table)
    for k, count in vectors_in(0, length):
        vectors = [tensor(sources[lane]).load(k, count) for lane in range(lanes)]
        for _ in range(lanes.bit_length() - 1):
            vectors = [mixed for pair in interleaved_halves(vectors) for mixed in pair]
        for lane, vector in enumerate(vectors):
            Floats(out).store((k + lane) * pitch, vector)
            tensor(sources[lane]).prefetch(ahead + k)


def interleaved_halves(vectors: list[Value]) -> list[list[Value]]:
    """Each of the first half with its partner in the second, lane by lane. Enough rounds of this transpose."""
    lanes, half = code.lanes, len(vectors) // 2
    orders = [[start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, lanes // 2)]
    return [[shuffle(vectors[n], vectors[n + half], order) for order in orders] for n in range(half)]
