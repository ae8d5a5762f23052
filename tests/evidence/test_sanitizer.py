"""compute-sanitizer on every kernel family. A child takes several families, because it is slow to start."""

from itertools import product

import pytest

from support.sanitizing import (
    FINISHED,
    hazards,
    read_past_a_bias,
    run_calls,
    run_calls_with_every_lane_arriving,
    sanitize,
    summary,
)
from support.standard import families_here
from support.variants import FAMILIES

pytestmark = pytest.mark.gpu


@pytest.mark.wave("long")
@pytest.mark.parametrize(
    ("tool", "families"), [("racecheck", "others"), *product(["memcheck", "synccheck"], ["roles", "others"])]
)
def test_the_sanitizer_reports_nothing(tool, families):
    names = [str(variant) for variant in families_here() if variant.has_roles == (families == "roles")]
    if not names:
        pytest.skip("needs an NVIDIA GPU")
    child = sanitize(tool, run_calls, names)
    if child.returncode or FINISHED not in child.stdout or "overflow of tracked" in child.stdout:
        pytest.fail(summary(child), pytrace=False)


@pytest.mark.wave("long")
@pytest.mark.parametrize("variant", [variant for variant in FAMILIES if variant.has_roles], ids=str)
def test_racecheck_reports_only_the_reuse_that_mail_orders(variant):
    """A buffer is written again after messages that depends on its last reads. racecheck cannot see that."""
    child = sanitize("racecheck", run_calls_with_every_lane_arriving, [str(variant)], "--racecheck-report", "hazard")
    reuse = {("WAR", "other", "product"), ("WAR", "product", "other")}
    explained = reuse if variant.family == "mma cluster" else set()
    assert FINISHED in child.stdout, summary(child)
    assert set(hazards(child)) <= explained, summary(child)
    assert hazards(child) or child.returncode == 0, summary(child)


@pytest.mark.wave("medium")
def test_the_sanitizer_sees_our_kernels():
    child = sanitize("memcheck", read_past_a_bias, [str(families_here()[0])])
    assert "Invalid __global__ read" in summary(child)
