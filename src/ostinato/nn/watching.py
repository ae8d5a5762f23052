"""Telling a report about each eager call."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ostinato.engine.call import Call
from ostinato.spec.network import Network


class Sighting(NamedTuple):
    network: Network
    is_cell: bool
    dtype: torch.dtype
    trains: bool
    batch: int
    steps: int
    ran: str
    reason: str


WATCHERS: list[Callable[[Sighting], None]] = []


def show(call: Call) -> None:
    schedule, route = call.schedule, call.schedule.route
    passes = (
        [schedule.forward, *[schedule.backward] * schedule.trains] if schedule.batch and not route.is_native else []
    )
    families = dict.fromkeys(own.best().family for each in passes for own in each.candidates)
    facts = schedule.network, not call.returns_output, schedule.dtype, schedule.trains, schedule.batch
    tell(Sighting(*facts, call.sequences.steps, ", ".join(families) or "native", route.reason))


def tell(sighting: Sighting) -> None:
    for watcher in WATCHERS:
        watcher(sighting)
