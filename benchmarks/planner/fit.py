"""Fit a cost profile to timings, in place: least squares on the logarithms, held near the profile's present numbers.

The numbers that no timing depends on stay: the host's, the overlap's and those of transposed copies.
"""

import json
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy

from facts import H200
from ostinato.backends.triton.device import Costs, Device
from planner.timings import Job, read

RIDGE, ROUNDS, STEP = 3.0, 8, 0.01
OUTLIER = 0.2  # a timing further than this from its prediction, such as a kernel that spills, counts for less
FORGIVEN_SHARE = 0.7  # of an error that all of a job's plans have, since that changes no ranking
FIXED = {"cycles_per_microsecond"}

Sample = tuple[Job, Any, float]


def samples_in(path: Path, device: Device) -> list[Sample]:
    """Without plans that are no longer offered."""
    timed = ((job, job.plans(device), times) for job, times in read(path).items())
    return [(job, plans[name], time) for job, plans, times in timed for name, time in times.items() if name in plans]


def errors(samples: list[Sample], profile: dict[str, Any]) -> numpy.ndarray:
    """Logarithms of predicted over measured. A replay has no host."""
    device = replace(H200, costs=Costs.parse(json.dumps(profile | {"host": dict.fromkeys(profile["host"], 0)})))
    return numpy.log([job.predict(plan, device) / time for job, plan, time in samples])


def fit(samples: list[Sample], profile: dict[str, Any]) -> dict[str, Any]:
    names = [(section, name) for section, numbers in profile.items() for name in numbers if name not in FIXED]

    def moved(logs: numpy.ndarray) -> dict[str, Any]:
        result = {section: dict(numbers) for section, numbers in profile.items()}
        for (section, name), factor in zip(names, numpy.exp(logs), strict=True):
            result[section][name] = float(f"{profile[section][name] * factor:.4g}")
        return result

    def residuals(logs: numpy.ndarray) -> numpy.ndarray:
        found = errors(samples, moved(logs))
        return found - FORGIVEN_SHARE * (numpy.bincount(jobs, found) / numpy.bincount(jobs))[jobs]

    jobs = numpy.unique([repr(job) for job, _, _ in samples], return_inverse=True)[1]
    logs, identity = numpy.zeros(len(names)), numpy.eye(len(names))
    for _ in range(ROUNDS):
        now = residuals(logs)
        slopes = numpy.stack([residuals(logs + STEP * unit) - now for unit in identity], 1) / STEP
        weighted = slopes.T / numpy.maximum(1, abs(now) / OUTLIER)
        logs -= numpy.linalg.solve(weighted @ slopes + RIDGE * identity, weighted @ now + RIDGE * logs)
    return moved(logs)


def main(timings: Path, path: Path) -> None:
    samples, before = samples_in(timings, H200), json.loads(path.read_text(encoding="utf-8"))
    after, by_family = fit(samples, before), defaultdict(list)
    path.write_text(json.dumps(after, indent=2) + "\n", encoding="utf-8")
    for sample in samples:
        by_family[getattr(sample[1], "family", "gemm")].append(sample)
    for family, own in by_family.items():
        old, new = (numpy.expm1(abs(errors(own, profile)).mean()) for profile in (before, after))
        print(f"{family}: {len(own)} timings, mean error {old:.0%} before and {new:.0%} after")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
