"""What the scripts in this folder share."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch

import ostinato
from job_models import DEVICE
from ostinato.cli.bench.contenders import Contender, build_module, draw_inputs
from ostinato.cli.bench.timing import time_eager, time_replayed
from ostinato.cli.bench.workloads import Workload

OURS = "auto" if DEVICE == "cuda" else "simd"  # a CPU's automatic choice may be PyTorch's own operator
SECONDS = 0.03  # for each timing


def milliseconds(workload: Workload, **changed_inputs: Any) -> list[float]:
    """Of inference and of training: replayed on a GPU, eager on a CPU."""
    inputs = replace(draw_inputs(workload, DEVICE), **changed_inputs)
    ours = Contender(build_module(ostinato, workload, inputs.x), inputs)
    with ostinato.algorithm(OURS):
        return [(time_replayed if DEVICE == "cuda" else time_eager)(call, SECONDS) for call in (ours.infer, ours.train)]


def wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def ratios(times: Sequence[float], base_times: Sequence[float]) -> str:
    return " / ".join(f"{time / base:.2f}" for time, base in zip(times, base_times, strict=True))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """As Markdown, each row as soon as it is measured."""
    for cells in chain([headings, ["---"] * len(headings)], rows):
        print(f"| {' | '.join(cells)} |", flush=True)
