"""Replays that serve every length, for batches whose lengths never repeat.

Two recordings at different lengths are the same text, except for the numbers of rows and of steps. Those become
variables. That is sound for a back end that either passes these numbers on as they are, or first rounds them as the
replays' key does: the rows with `planned_rows`, and the steps as `Problem` has them.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ostinato.backends import replay
from ostinato.backends.replay import Recording, Replay, record

MAX_RECORDINGS = 6


class Length(NamedTuple):
    rows: int
    steps: int

    @property
    def expressions(self) -> dict[str, int]:
        return {"rows": self.rows, "steps": self.steps, "(steps + 1)": self.steps + 1}  # backward has an idle step


class Sample(NamedTuple):
    length: Length
    pieces: list[str]  # of the source, of which every second is a number
    constants: dict[str, Any]


def _is_same_constant(one: Any, other: Any) -> bool:
    if isinstance(one, float):
        return repr(one) == repr(other)  # NaN equals itself, and 0.0 is not -0.0
    return one is other or (not isinstance(one, Tensor) and one == other)


def _have_equal_constants(first: Sample, second: Sample) -> bool:
    return all(map(_is_same_constant, first.constants.values(), second.constants.values()))


def _for_any_length(first: Sample, second: Sample) -> Replay | None:
    """If the two differ in nothing but their lengths. Its functions take the rows and the steps first."""
    if first.pieces[::2] != second.pieces[::2] or not _have_equal_constants(first, second):
        return None
    others, pieces = second.length.expressions, []
    names = {(str(value), str(others[name])): name for name, value in first.length.expressions.items()}
    if len(names) < len(others) and first.length.rows != first.length.steps:  # one pair would have two meanings
        return None
    for pair in zip(first.pieces, second.pieces, strict=True):
        if pair[0] != pair[1] and pair not in names:
            return None
        pieces.append(pair[0] if pair[0] == pair[1] else names[pair])
    return Replay.of("".join(pieces), first.constants)


class ResizingReplays:
    """As `Replays`, for calls that differ in their length."""

    def __init__(self) -> None:
        self.replays: list[Replay] = []
        self.samples: list[Sample] = []
        self.changes = self.recordings = self.last_rows = 0

    def run(self, function: Callable[..., Any], rows: int, steps: int, *arguments: Any) -> Any:
        """NotImplemented, unless it replays or records."""
        for own in self.replays:
            if (result := own.run(rows, steps, *arguments)) is not NotImplemented:
                return result
        is_new, self.last_rows = rows != self.last_rows, rows
        self.changes += is_new
        if not is_new or self.changes <= max(1, replay.RUNS_BEFORE_RECORDING) or self.recordings >= MAX_RECORDINGS:
            return NotImplemented
        result, recording = record(function, arguments)
        self.recordings += 1
        if recording and not recording.is_tied_to_length:
            self._learn(Length(rows, steps), recording)
        else:
            self.recordings = MAX_RECORDINGS
        return result

    def _learn(self, length: Length, recording: Recording) -> None:
        sample = Sample(length, re.split(r"\b(\d+)\b", recording.source("rows, steps, ")), recording.constants)
        found = (_for_any_length(other, sample) for other in self.samples if other.length.rows != length.rows)
        self.replays += [*filter(None, found)]
        self.samples.append(sample)
