"""Following elements through views. A stage asks for some columns of a value, and a view asks its operand in turn."""

from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy

from ostinato.scan.graph import Obstacle, Value


class Break(Exception):
    """The columns before and after this position cannot share one expression."""

    def __init__(self, position: int) -> None:
        self.position = int(position)


class Columns(NamedTuple):
    """For sequence b, unit u stands for the element `b * pitch + offsets[u]` of a flattened value."""

    batch: int
    pitch: int
    offsets: numpy.ndarray

    @classmethod
    def rows_of(cls, value: Value, batch: int) -> "Columns":
        if value.shape[:1] != (batch,) or not value.size:
            raise Obstacle(
                f"a tensor of shape {list(value.shape)} does not have the batch as its first axis", value.line
            )
        return cls(batch, value.size // batch * (batch > 1), numpy.arange(value.size // batch))

    @classmethod
    def of(cls, elements: numpy.ndarray, value: Value) -> "Columns":
        """From a table [batch, units]."""
        batch = len(elements)
        pitches = elements[min(1, batch - 1)] - elements[0]
        if (pitches != pitches[0]).any():
            raise Break((pitches != pitches[0]).argmax())
        found = cls(batch, int(pitches[0]), elements[0].copy())
        if not numpy.array_equal(found.elements, elements):
            raise mixing(value)
        return found

    @property
    def elements(self) -> numpy.ndarray:
        return numpy.arange(self.batch)[:, None] * self.pitch + self.offsets

    @property
    def key(self) -> tuple[int, bytes]:
        return self.pitch, self.offsets.tobytes()

    def part(self, start: int, stop: int | None) -> "Columns":
        return self._replace(offsets=self.offsets[start:stop])

    def groups(self, size: int, value: Value) -> "Columns":
        """The runs of `size` elements that these lie in."""
        if self.pitch % size:
            raise mixing(value)
        return Columns(self.batch, self.pitch // size, self.offsets // size)

    def members(self, size: int) -> "Columns":
        """The elements of these runs."""
        return Columns(self.batch, self.pitch * size, (self.offsets[:, None] * size + numpy.arange(size)).ravel())


def mixing(value: Value) -> Obstacle:
    return Obstacle(f"{value.name} mixes the sequences of the batch", value.line)


@lru_cache(maxsize=8)
def _numbers(count: int) -> numpy.ndarray:
    return numpy.arange(count)


def _numbered(value: Value) -> numpy.ndarray:
    return _numbers(value.size).reshape(value.shape)


def _looked_up(table: numpy.ndarray, columns: Columns) -> numpy.ndarray:
    return table.ravel()[columns.elements]


def broadcast(operand: Value, result: Value, columns: Columns) -> Columns:
    if operand.size == result.size:
        return columns
    return Columns.of(_looked_up(numpy.broadcast_to(_numbered(operand), result.shape), columns), result)


def through(view: Value, columns: Columns) -> tuple[Value, Columns]:
    """The operand that has these columns of a view, and where."""
    source = view.args[0]
    match view.op:
        case "reshape":
            return source, columns
        case "expand":
            return source, broadcast(source, view, columns)
        case "permute":
            return source, Columns.of(_looked_up(_numbered(source).transpose(view.args[1]), columns), view)
        case "slice":
            kept = (slice(None),) * view.args[1] + (view.args[2],)
            return source, Columns.of(_looked_up(_numbered(source)[kept], columns), view)
    starts = list(accumulate((part.size for part in source), initial=0))
    table = numpy.concatenate([_numbered(own) + at for own, at in zip(source, starts, strict=False)], view.args[1])
    elements = _looked_up(table, columns)
    parts = numpy.searchsorted(starts, elements, "right") - 1
    if (parts != parts[0]).any():
        raise mixing(view)
    if (parts[0] != (first := parts[0, 0])).any():
        raise Break((parts[0] != first).argmax())
    return source[first], Columns.of(elements - starts[first], view)


class Pattern(NamedTuple):
    """Unit u has the column `first + u // size * group_stride + u % size * unit_stride`. A size of 0 suits any."""

    first: int
    unit_stride: int
    size: int = 0
    group_stride: int = 0


def pattern_of(offsets: numpy.ndarray, may_repeat: bool) -> Pattern:
    """Groups never overlap, unless they `may_repeat` the same columns."""
    first, count = int(offsets[0]), len(offsets)
    unit_stride = int(offsets[1] - first) if count > 1 else 1
    if unit_stride not in (0, 1):
        group_size, unit_stride = 1, 1
    elif (wrong := offsets != first + unit_stride * numpy.arange(count)).any():
        group_size = int(wrong.argmax())
    else:
        return Pattern(first, unit_stride)
    group_stride = int(offsets[group_size] - first)
    groups, units = numpy.divmod(numpy.arange(count), group_size)
    is_apart = group_stride >= (group_size if unit_stride else 1) or (may_repeat and group_stride == 0)
    wrong = offsets != first + groups * group_stride + units * unit_stride
    if (end := (wrong.argmax() if wrong.any() else count) // group_size * group_size) < count or not is_apart:
        raise Break(end if is_apart else group_size)
    return Pattern(first, unit_stride, group_size, group_stride)
