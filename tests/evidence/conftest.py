"""Scheduling for a run in which many workers share one GPU and one cache of compiled kernels."""

import os
from itertools import chain, zip_longest
from pathlib import Path

import pytest
import torch

from support.standard import DEVICE, Failures

WAVES = ("shared kernels", "long", "fuzz", "medium", "short")


def pytest_configure(config):
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # workers inherit it, for the oracle's NumPy
    config.option.maxschedchunk = 1  # or xdist deals the long tests to one worker


def pytest_collection_modifyitems(items):
    """xdist starts each worker on two adjacent tests: one that compiles shared kernels, then a long one using them."""
    places = [place for place, item in enumerate(items) if item.path.is_relative_to(Path(__file__).parent)]
    waves = {name: [] for name in WAVES}
    for place in places:
        marker = items[place].get_closest_marker("wave")
        waves[marker.args[0] if marker else "short"].append(items[place])
    shared, long, *others = waves.values()
    for place, item in zip(places, filter(None, chain(*zip_longest(shared, long), *others)), strict=True):
        items[place] = item


@pytest.fixture(autouse=True)
def usable_gpu(request):
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    yield
    try:
        torch.cuda.empty_cache()
        torch.get_device_module(DEVICE).synchronize()
    except RuntimeError:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)  # the CUDA context is lost, and would fail every later test; xdist starts a new worker
        raise


@pytest.fixture
def failures():
    return Failures()


def pytest_terminal_summary(terminalreporter):
    reports = chain(*(terminalreporter.stats.get(outcome, ()) for outcome in ("passed", "failed")))
    tallies = [value for report in reports for name, value in report.user_properties if name == "fuzzed"]
    if tallies:
        run, pooled, failed = map(sum, zip(*tallies, strict=True))
        terminalreporter.write_line(f"fuzzer: {run} cases, {pooled} judged on pooled draws, {failed} mismatches")
