"""The table of a program's RNN calls."""

import atexit
import os
import threading
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table

from ostinato.nn.watching import WATCHERS, Sighting

MOST_ROWS = 30
LOOP_CALLS = 32  # of one step, from which a loop in Python is likely
RESETS_HINT = (
    "Row {}: many calls of one step. If a loop in Python feeds it inputs that are known in advance, pass them in one "
    "call. To zero the state where episodes start, use ostinato.accelerate(model) and pass resets=."
)
SCAN_HINT = "Row {}: a cell that Python calls at every step. ostinato.Scan runs such a loop in one call."


@dataclass
class Tally:
    batches: set[int]
    steps: set[int]
    calls: int = 0


class Report:
    def __init__(self, even_if_empty: bool) -> None:
        self.even_if_empty = even_if_empty
        self.tallies: dict[Sighting, Tally] = {}
        self.lock, self.process = threading.Lock(), os.getpid()

    def print_at_exit(self) -> None:
        """Then the program's threads have ended, and any traceback has been printed."""
        WATCHERS.append(self.count)
        atexit.register(self.print)

    def count(self, call: Sighting) -> None:
        if os.getpid() != self.process:  # a forked child prints nothing, and may have inherited a held lock
            return
        with self.lock:
            tally = self.tallies.setdefault(call._replace(batch=0, steps=min(call.steps, 2)), Tally(set(), set()))
            tally.batches.add(call.batch)
            tally.steps.add(call.steps)
            tally.calls += 1

    def print(self) -> None:
        if os.getpid() != self.process or not (self.tallies or self.even_if_empty):
            return
        console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        console.width = console.width if console.is_terminal else 160
        title = "RNN calls of " + (f"rank {os.environ['RANK']}" if "RANK" in os.environ else f"process {self.process}")
        if not self.tallies:
            console.print(f"{title}: none. Layers that are written from plain operations, or compiled, are not seen.")
            return
        table, hints = Table("Row", "Layer", "Pass", "Batch", "Steps", "Calls", "Ran", "Why", title=title), []
        ranked = sorted(self.tallies.items(), key=lambda item: -item[1].calls)
        for number, (call, tally) in enumerate(ranked[:MOST_ROWS], 1):
            sizes = _range(tally.batches), _range(tally.steps), str(tally.calls)
            table.add_row(str(number), _layer(call), "training" if call.trains else "inference", *sizes, *call[-2:])
            if call.steps == 1 and tally.calls >= LOOP_CALLS:
                hints.append((SCAN_HINT if call.is_cell else RESETS_HINT).format(number))
        more = [f"{len(ranked) - MOST_ROWS} rarer rows are left out."] * (len(ranked) > MOST_ROWS)
        console.print(table, *more, *hints, sep="\n")


def _range(sizes: set[int]) -> str:
    return f"{min(sizes)}-{max(sizes)}" if len(sizes) > 1 else str(min(sizes))


def _layer(call: Sighting) -> str:
    network = call.network
    sizes = ">".join(str(size) for size in (network.input_size, network.hidden_size, network.proj_size) if size)
    parts = [f"{network.cell.name}{' cell' * call.is_cell} {sizes}"]
    parts += [f"{network.num_layers} layers"] * (network.num_layers > 1) + ["bidirectional"] * network.bidirectional
    return ", ".join([*parts, str(call.dtype).removeprefix("torch.")])
