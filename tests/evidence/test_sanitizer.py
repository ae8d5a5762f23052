"""compute-sanitizer on every kernel family. A child takes several families, because it is slow to start."""

import pytest

from support.sanitizing import FINISHED, read_past_a_bias, run_calls, sanitize, summary
from support.standard import families_here

pytestmark = pytest.mark.gpu


@pytest.mark.wave("long")
@pytest.mark.parametrize("tool", ["racecheck", "memcheck", "synccheck"])
@pytest.mark.parametrize("on_hopper", [True, False], ids=["hopper", "others"])
def test_the_sanitizer_reports_nothing(tool, on_hopper):
    names = [str(variant) for variant in families_here() if variant.needs_hopper == on_hopper]
    if not names:
        pytest.skip("needs a Hopper GPU")
    child = sanitize(tool, run_calls, names)
    if child.returncode or FINISHED not in child.stdout:
        pytest.fail(summary(child), pytrace=False)


@pytest.mark.wave("medium")
def test_the_sanitizer_sees_our_kernels():
    child = sanitize("memcheck", read_past_a_bias, [str(families_here()[0])])
    assert "Invalid __global__ read" in summary(child)
