"""Reading a saved run, and naming what is wrong with a damaged one."""

import json
import reprlib
from dataclasses import is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from ostinato.cli.bench.results import METRICS, PHASES, Results, Row, Setup

LATER_FIELDS = {"peers", "threads", "is_cpu"}  # which files of release 0.1.0 lack
LARGEST_FIGURE = 1e12  # and its inverse the smallest, so that every ratio is finite and positive


def load_results(path: Path) -> Results:
    """Raises `ValueError` for a file that `Results.save` could not have written."""
    results: Results = _typed(json.loads(path.read_bytes()), Results, "results")
    if not results.rows:
        raise ValueError("results.rows is empty")
    for index, row in enumerate(results.rows):
        _check_row(row, results.setup, f"results.rows[{index}]")
    return results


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
        if missing := hints.keys() - value.keys() - LATER_FIELDS:
            raise ValueError(f"{where}.{min(missing)} is missing")
        return kind(
            **{name: _typed(value[name], hint, f"{where}.{name}") for name, hint in hints.items() if name in value}
        )
    return kind(value)


def _check_row(row: Row, setup: Setup, where: str) -> None:
    if (row.errors or row.races) and not all(map(row.errors.get, PHASES)):
        raise ValueError(f"{where}.errors must have tensors for {' and '.join(PHASES)}")
    if row.exception is None and row.races.keys() != set(PHASES):
        raise ValueError(f"{where}.races must have {' and '.join(PHASES)}")
    metrics = list(METRICS) if setup.is_on_gpu else ["eager_ms", *["peak_mb"] * (setup.threads > 0)]
    for phase, race in row.races.items():
        if not race.ours.keys() == race.baseline.keys() == set(metrics) or (race.floor and not setup.ceilings):
            raise ValueError(f"{where}.races.{phase} must have exactly the figures {', '.join(metrics)}")
        for name, figure in (
            *race.ours.items(),
            *race.baseline.items(),
            *race.peers.items(),
            ("floor", race.floor.ms if race.floor else 1),
        ):
            if not 1 / LARGEST_FIGURE < figure < LARGEST_FIGURE:
                raise ValueError(f"{where}.races.{phase} has {name} {figure:g}, which no run measures")
