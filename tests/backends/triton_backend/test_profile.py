"""The cost profile against the timings that it was fitted to."""

import json
from importlib.resources import files
from pathlib import Path
from statistics import geometric_mean

import pytest

from facts import H200
from planner import fit, timings

TIMINGS = Path(timings.__file__).with_name("h200.csv")
PROFILE = json.loads(files("ostinato.backends.triton").joinpath("profiles/h200.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def samples():
    return fit.samples_in(TIMINGS, H200)


def test_the_chosen_plan_is_close_to_the_best_that_was_timed():
    scans = {job: times for job, times in timings.read(TIMINGS).items() if job.work not in timings.FORMS}
    chosen = {job: next(iter(job.plans(H200))) for job in scans}
    losses = sorted(times[chosen[job]] / min(times.values()) for job, times in scans.items() if chosen[job] in times)
    assert len(losses) > 0.97 * len(scans), "time the plans that are chosen now"
    assert geometric_mean(losses) < 1.05
    assert losses[len(losses) * 9 // 10] < 1.2
    assert losses[-1] < 2


def test_every_familys_predictions_are_near_its_timings(samples):
    for family in {type(plan) for _, plan, _ in samples}:
        assert abs(fit.errors([own for own in samples if type(own[1]) is family], PROFILE)).mean() < 0.3, family


def test_the_fit_mends_a_wrong_cost(samples, monkeypatch):
    monkeypatch.setattr(fit, "RIDGE", 0.01)
    wrong = PROFILE | {"mma": PROFILE["mma"] | {"grid_wait": 10 * PROFILE["mma"]["grid_wait"]}}
    grids = [own for own in samples if getattr(own[1], "family", "") == "mma grid"][::4]
    assert abs(fit.errors(grids, wrong)).mean() > 0.3 > 2 * abs(fit.errors(grids, fit.fit(grids, wrong))).mean()
