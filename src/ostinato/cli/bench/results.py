"""What a run found, its means, and its JSON form."""

import json
import reprlib
import statistics
from dataclasses import asdict, dataclass, field, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from ostinato.cli.bench.check import TensorError
from ostinato.cli.bench.floor import Ceilings, Floor
from ostinato.cli.bench.workloads import Workload

PHASES = ("inference", "training")
# Less is better in each. A CPU has only the eager time.
METRICS = {"replayed_ms": "replayed", "eager_ms": "eager", "peak_mb": "memory"}
LARGEST_FIGURE = 1e12  # and its inverse the smallest, so that every ratio is finite and positive


@dataclass(frozen=True)
class Race:
    """One pass of one workload: each side's figures by metric."""

    plan: str
    ours: dict[str, float]
    baseline: dict[str, float]
    floor: Floor | None

    def gain(self, metric: str) -> float:
        """How many times faster, or smaller, ours is."""
        return self.baseline[metric] / self.ours[metric]


@dataclass
class Row:
    """`errors` and `races` go by phase. If the row raised, they hold what was found until then."""

    workload: Workload
    errors: dict[str, dict[str, TensorError]] = field(default_factory=dict)
    races: dict[str, Race] = field(default_factory=dict)
    exception: str | None = None
    traceback: str | None = None

    @property
    def inaccurate(self) -> dict[str, TensorError]:
        by_phase = self.errors.items()
        return {f"{phase} {name}": e for phase, errors in by_phase for name, e in errors.items() if not e.accurate}

    @property
    def passed(self) -> bool:
        return self.exception is None and not self.inaccurate


@dataclass(frozen=True)
class Setup:
    device: str
    software: str
    baseline: str
    algorithm: str
    portable: bool
    seed: int
    seconds: float
    ceilings: Ceilings | None


@dataclass
class Results:
    setup: Setup
    rows: list[Row] = field(default_factory=list)

    def groups(self) -> dict[str, list[Row]]:
        """The rows that count in the means. One-step rows measure the cost of a call, so they stand apart."""
        groups: dict[str, list[Row]] = {"multi-step": [], "one-step": []}
        for row in self.rows:
            if row.passed:
                groups["one-step" if row.workload.steps == 1 else "multi-step"].append(row)
        return {name: rows for name, rows in groups.items() if rows}

    def save(self, path: Path) -> None:
        means = {name: {phase: mean_gains(rows, phase) for phase in PHASES} for name, rows in self.groups().items()}
        path.write_text(json.dumps(asdict(self) | {"mean_gains": means}, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        """Raises `ValueError` for a file that `save` could not have written."""
        results: Results = _typed(json.loads(path.read_bytes()), cls, "results")
        if not results.rows:
            raise ValueError("results.rows is empty")
        for index, row in enumerate(results.rows):
            _check_row(row, results.setup, f"results.rows[{index}]")
        return results


def mean_gains(rows: list[Row], phase: str) -> dict[str, float]:
    """The geometric mean of the rows' gains, by metric."""
    races = [row.races[phase] for row in rows]
    return {metric: statistics.geometric_mean(race.gain(metric) for race in races) for metric in races[0].ours}


def _typed(value: Any, kind: Any, where: str) -> Any:
    """A JSON value as the annotation `kind` describes it."""
    if isinstance(kind, UnionType):
        return None if value is None else _typed(value, get_args(kind)[0], where)
    stored = dict if is_dataclass(kind) else get_origin(kind) or kind
    is_same_number = {stored, type(value)} == {float, int} and stored(value) == value
    if type(value) is not stored and not is_same_number:
        raise ValueError(f"{where} must be of type {stored.__name__}, got {reprlib.repr(value)}")
    if stored is list:
        return [_typed(item, get_args(kind)[0], f"{where}[{index}]") for index, item in enumerate(value)]
    if get_origin(kind) is dict:
        return {key: _typed(item, get_args(kind)[1], f"{where}.{key}") for key, item in value.items()}
    if stored is dict:
        hints = get_type_hints(kind)
        if missing := hints.keys() - value.keys():
            raise ValueError(f"{where}.{min(missing)} is missing")
        return kind(**{name: _typed(value[name], hint, f"{where}.{name}") for name, hint in hints.items()})
    return kind(value)


def _check_row(row: Row, setup: Setup, where: str) -> None:
    if (row.errors or row.races) and not all(map(row.errors.get, PHASES)):
        raise ValueError(f"{where}.errors must have tensors for {' and '.join(PHASES)}")
    if row.exception is None and row.races.keys() != set(PHASES):
        raise ValueError(f"{where}.races must have {' and '.join(PHASES)}")
    metrics = list(METRICS) if setup.ceilings else ["eager_ms"]
    for phase, race in row.races.items():
        if not race.ours.keys() == race.baseline.keys() == set(metrics) or (race.floor and not setup.ceilings):
            raise ValueError(f"{where}.races.{phase} must have exactly the figures {', '.join(metrics)}")
        for name, figure in (*race.ours.items(), *race.baseline.items(), ("floor", race.floor.ms if race.floor else 1)):
            if not 1 / LARGEST_FIGURE < figure < LARGEST_FIGURE:
                raise ValueError(f"{where}.races.{phase} has {name} {figure:g}, which no run measures")
