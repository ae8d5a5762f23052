"""What a run found, its means, and its JSON form."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ostinato.cli.bench.check import TensorError
from ostinato.cli.bench.floor import Ceilings, Floor
from ostinato.cli.bench.workloads import Workload

PHASES = ("inference", "training")
# Less is better in each. A CPU has no replayed time.
METRICS = {"replayed_ms": "replayed", "eager_ms": "eager", "peak_mb": "memory"}
OVER_PEERS = "fastest_peer"
LEFT_TO_PYTORCH = "PyTorch-operator"
CLIFF = "cliff"  # the regime of shapes that were picked for their low gain


@dataclass(frozen=True)
class Race:
    """One pass of one workload: each side's figures by metric."""

    plan: str
    ours: dict[str, float]
    baseline: dict[str, float]
    floor: Floor | None
    peers: dict[str, float] = field(default_factory=dict)  # other engines' eager milliseconds

    @property
    def gains(self) -> dict[str, float]:
        """By metric, and over the fastest of the baseline and the peers."""
        found = {metric: self.gain(metric) for metric in METRICS if metric in self.ours}
        fastest = min([self.baseline["eager_ms"], *self.peers.values()])
        return found | {OVER_PEERS: fastest / self.ours["eager_ms"]} if self.peers else found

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
    threads: int = 0  # on a CPU

    @property
    def is_on_gpu(self) -> bool:
        return self.ceilings is not None and not self.threads


@dataclass
class Results:
    setup: Setup
    rows: list[Row] = field(default_factory=list)

    def groups(self) -> dict[str, list[Row]]:
        """The rows that count in the means. One-step rows measure the cost of a call, so they stand apart."""
        groups: dict[str, list[Row]] = {"multi-step": [], CLIFF: [], "one-step": [], LEFT_TO_PYTORCH: []}
        for row in self.rows:
            if row.passed:
                is_native = any(race.plan == "native" for race in row.races.values())
                name = (
                    CLIFF if row.workload.regime == CLIFF else "one-step" if row.workload.steps == 1 else "multi-step"
                )
                groups[LEFT_TO_PYTORCH if is_native else name].append(row)
        return {name: rows for name, rows in groups.items() if rows}

    def save(self, path: Path) -> None:
        means = {name: {phase: mean_gains(rows, phase) for phase in PHASES} for name, rows in self.groups().items()}
        path.write_text(json.dumps(asdict(self) | {"mean_gains": means}, indent=1) + "\n")


def mean_gains(rows: list[Row], phase: str) -> dict[str, float]:
    """The geometric mean of the rows' gains, by metric."""
    gains = [row.races[phase].gains for row in rows]
    shared = (metric for metric in gains[0] if all(metric in own for own in gains))
    return {metric: statistics.geometric_mean(own[metric] for own in gains) for metric in shared}
