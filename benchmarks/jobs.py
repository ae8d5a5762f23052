"""Print the milliseconds of a whole step of some jobs, with Adam, and what `enable` and `accelerate` gain on it.

The three ways take turns, and each figure is a median over the turns. Give job names to run only those.
"""

import copy
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from itertools import tee
from typing import Any

import torch

import ostinato
from job_models import JOBS, Job
from measuring import DEVICE, print_table, wait

SETTINGS = ("eager", "autocast", "compiled")
WAYS = ("torch.nn", "enable", "accelerate")
TURNS, TURN_SECONDS, WARM_UP_SECONDS, FEWEST_WARM_UPS = 9, 0.05, 0.5, 6


def stepper(job: Job, setting: str, way: str, batches: Iterator[Any]) -> Callable[[int], float]:
    """A function that runs some steps, and returns the seconds of each."""
    model = copy.deepcopy(job.model).to(DEVICE).train(job.trains)
    if way == "accelerate":
        ostinato.accelerate(model)
    if setting == "compiled":
        model.get_submodule(job.compiled_part or "").compile()
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)

    def step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16) if setting == "autocast" else nullcontext():
            loss = model(*next(batches))
        if job.trains:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    def run(count: int) -> float:
        with ostinato.enable() if way == "enable" else nullcontext(), torch.set_grad_enabled(job.trains):
            wait()
            start = time.perf_counter()
            for _ in range(count):
                step()
            wait()
            return (time.perf_counter() - start) / count

    return run


def row(name: str, job: Job, setting: str, patience: float) -> list[str]:
    torch.compiler.reset()
    runs = [stepper(job, setting, *way) for way in zip(WAYS, tee(job.batches, len(WAYS)), strict=True)]
    seconds = min([run(FEWEST_WARM_UPS) and run(2) for run in runs])
    for run in runs:
        run(1 + int(patience * WARM_UP_SECONDS / seconds))
    turns = [[run(1 + int(patience * TURN_SECONDS / seconds)) for run in runs] for _ in range(TURNS)]
    gains = (statistics.median(turn[0] / turn[way] for turn in turns) for way in (1, 2))
    return [
        name,
        setting,
        f"{statistics.median(turn[0] for turn in turns) * 1e3:.2f}",
        *(f"{gain:.2f}x" for gain in gains),
    ]


def rows(names: Sequence[str], settings: Sequence[str], scale: int) -> Iterator[list[str]]:
    for name in names:
        if name == "tacotron2" and not find_spec("torchaudio"):
            continue
        job = JOBS[name](scale)
        for setting in settings:
            if setting != "compiled" or job.compiled_part is not None:
                yield row(name, job, setting, scale**-2)


def main(names: Sequence[str], settings: Sequence[str] = SETTINGS, scale: int = 1) -> None:
    if unknown := set(names) - set(JOBS):
        sys.exit(f"there is no job {min(unknown)!r}; choose among {', '.join(JOBS)}")
    print_table(["Job", "Setting", "`torch.nn` ms", "`enable`", "`accelerate`"], rows(names, settings, scale))


if __name__ == "__main__":
    main(sys.argv[1:] or list(JOBS))
