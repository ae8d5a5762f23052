"""The shapes to race on: the shipped table, and fresh ones drawn from a seed."""

import csv
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, fields
from importlib import resources
from typing import Any

import torch

from ostinato.testing.reference import GATES

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16, "float64": torch.float64}
EXTRAS = {
    "exact": "TF32 off",
    "packed": "a PackedSequence with lengths spread evenly from all steps to a fifth",
    "lengths": "the same lengths, padded for us and packed for torch.nn",
    "resets": "3% resets for us against torch.nn with none",
}


@dataclass(frozen=True)
class Workload:
    """One row of workloads.csv. The defaults are small enough for a CPU."""

    name: str = "custom"
    regime: str = "custom"
    cell: str = "lstm"
    input: int = 64
    hidden: int = 64
    layers: int = 1
    bidirectional: bool = False
    proj: int = 0
    batch: int = 16
    steps: int = 50
    dtype: str = "float32"
    extra: str = ""

    def __post_init__(self) -> None:
        if self.proj and self.cell != "lstm":
            raise ValueError(f"proj needs an lstm, not {self.cell}")
        if self.proj >= self.hidden:
            raise ValueError(f"proj ({self.proj}) must be smaller than hidden ({self.hidden})")

    def __str__(self) -> str:
        parts = [
            f"{self.cell} {self.input}>{self.hidden}" + (f">{self.proj}" if self.proj else ""),
            f"{self.layers} layers" if self.layers > 1 else "",
            "bidirectional" if self.bidirectional else "",
            f"batch {self.batch}",
            f"{self.steps} steps" if self.steps > 1 else "1 step",
            self.dtype,
            self.extra,
        ]
        return ", ".join(filter(None, parts))

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def scans(self) -> int:
        return self.layers * self.directions

    @property
    def state_width(self) -> int:
        return self.proj or self.hidden

    @property
    def output_width(self) -> int:
        return self.directions * self.state_width

    @property
    def tf32(self) -> bool:
        return self.extra != "exact"

    @property
    def lengths(self) -> list[int] | None:
        """Longest first, or None when every sequence has all steps."""
        if self.extra not in ("packed", "lengths"):
            return None
        return torch.linspace(self.steps, self.steps / 5, self.batch).round().clamp(min=1).long().tolist()

    @property
    def positions(self) -> int:
        """How many (step, sequence) pairs are not padding."""
        return sum(self.lengths or [self.steps * self.batch])

    @property
    def matrix_elements(self) -> int:
        """The size of all weight matrices, which is also the multiply-adds at one position."""
        input_widths = self.input + (self.layers - 1) * self.output_width
        gate_columns = self.directions * input_widths + self.scans * self.state_width
        return self.hidden * (GATES[self.cell] * gate_columns + self.scans * self.proj)


def load_workloads(for_cpu: bool = False) -> dict[str, Workload]:
    """The shipped shapes, modelled on public projects, by name."""
    lines = (
        resources.files(__package__)
        .joinpath("cpu-workloads.csv" if for_cpu else "workloads.csv")
        .read_text()
        .splitlines()
    )
    parse: dict[type, Callable[[str], Any]] = {str: str, int: int, bool: lambda text: text == "1"}
    return {
        row["name"]: Workload(**{field.name: parse[type(field.default)](row[field.name]) for field in fields(Workload)})
        for row in csv.DictReader(lines)
    }


def draw_sweep(seed: int, count: int, budget: float = 1.0) -> dict[str, Workload]:
    """Shapes with log-uniform sizes that fit `budget`: at 1, about 20 GB and seconds a shape on a large GPU.

    float64 is left out, because there the modules run PyTorch's own operator.
    """
    generator = random.Random(seed)

    def size(low: int, high: int) -> int:
        return round(math.exp(generator.uniform(math.log(low), math.log(high))))

    drawn: dict[str, Workload] = {}
    while len(drawn) < count:
        workload = Workload(
            name=f"sweep-{len(drawn)}",
            regime="sweep",
            cell=generator.choice(list(GATES)),
            input=size(1, 2048),
            hidden=size(4, 3000),
            layers=generator.randint(1, 4),
            bidirectional=generator.random() < 0.5,
            batch=size(1, 5000),
            steps=size(1, 20000),
            dtype=generator.choice(["float32", "float16", "bfloat16"]),
        )
        if _cost(workload) <= budget:
            drawn[workload.name] = workload
    return drawn


def _cost(workload: Workload) -> float:
    """The largest share that the shape takes of any cap on memory or time."""
    activations = workload.positions * (workload.input + workload.scans * workload.hidden)
    return max(
        activations / 1.5e8,
        workload.matrix_elements / 2e8,
        workload.positions * workload.matrix_elements / 2e12,  # arithmetic
        workload.steps * workload.matrix_elements / 4e10,  # weights read again at every step
        workload.steps * workload.scans / 2e4,  # a launch or more at every step
    )
