"""NaN, infinity, negative zero and the kernels' own marker bits."""

import numpy as np
import pytest
import torch

from support.cases import Trial
from support.standard import bits_of, on_cpu, standard_case
from support.variants import FAMILIES

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("variant", FAMILIES, ids=str)]

# NaN as a CPU, a GPU and fresh memory have it, and both infinities.
NON_FINITE = {
    torch.float32: (0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800000, 0xFF800000),
    torch.float16: (0x7E00, 0x7FFF, 0xFFFF, 0x7C00, 0xFC00),
}
# Negative zero, the extremes, the tag of an exchanged word, the edge of what a scale brings into range, and a NaN
# that rounding makes infinite.
MARKERS = {
    torch.float32: (0x80000000, 1, 0x7F7FFFFF, 0x4000, 0x40004000, 0x7FC04000, 0x7E800000, 0x7E7FFFFF, 0x7F800001),
    torch.float16: (0x8000, 1, 0x7BFF, 0x4000, 0xC000, 0x3FFF, 0x7C01),
}
BY_ROW = ("y", "hy", "cy", "dx", "dhx", "dcx")


def as_signed(pattern, dtype):
    return int.from_bytes(pattern.to_bytes(dtype.itemsize), signed=True)


def spoilt(variant, style, site, pattern, columns):
    """A trial with a bit pattern in its middle row, which has every step."""
    trial = Trial(standard_case(variant, style))
    sites = {"input": [trial.x], "states": trial.initial, "dy": [trial.dy], "final gradients": trial.final_gradients}
    for tensor in sites[site]:
        bits_of(tensor)[len(tensor) // 2 :, trial.case.batch // 2, columns] = as_signed(pattern, tensor.dtype)
    trial.bind()
    return trial


@pytest.mark.parametrize("style", [pytest.param("ragged", marks=pytest.mark.wave("shared kernels")), "tf32", "exact"])
def test_a_bit_pattern_in_one_row_touches_no_other(variant, style, failures):
    clean = Trial(standard_case(variant, style))
    dtype, others = clean.case.dtype, torch.arange(clean.case.batch) != clean.case.batch // 2
    wanted = on_cpu(clean.check(variant.choice))
    for pattern in NON_FINITE[dtype] + MARKERS[dtype]:
        for site in ("input", "states", "dy", "final gradients"):
            results = spoilt(variant, style, site, pattern, slice(None)).run(variant.choice)
            with failures.of(f"{pattern:#x} in {site}"):
                pairs = {name: (results[name].cpu()[:, others], wanted[name][:, others]) for name in BY_ROW}
                assert [name for name, pair in pairs.items() if not torch.equal(*map(bits_of, pair))] == []
    failures.report()


def test_negative_zero_is_zero(variant):
    for site in ("input", "states", "dy", "final gradients"):
        negative, positive = (spoilt(variant, "tf32", site, bits, slice(None)) for bits in (0x80000000, 0))
        torch.testing.assert_close(negative.run(variant.choice), positive.run(variant.choice), rtol=0, atol=0)


def assert_no_finite_stand_ins(trial, choice):
    """The oracle's arithmetic is PyTorch's, and it takes lengths and resets. Half of a value avoids close calls."""
    results = on_cpu(trial.run(choice))
    with np.errstate(all="ignore"):
        lost = {name: ~(exact / 2).to(trial.case.dtype).isfinite() for name, exact in trial.expected().items()}
    assert any(mask.any() for mask in lost.values())
    assert [name for name, result in results.items() if result[lost[name]].isfinite().any()] == []


@pytest.mark.parametrize("style", ["ragged", "tf32", "exact", "relu"])
def test_what_is_not_finite_stays_so(variant, style, failures):
    for pattern in NON_FINITE[standard_case(variant, style).dtype]:
        for site in ("input", "dy"):
            trial = spoilt(variant, style, site, pattern, slice(0, None, 8))
            with failures.of(f"{pattern:#x} in {site}"):
                assert_no_finite_stand_ins(trial, variant.choice)
    failures.report()


def test_a_gradient_that_overflows_float16_is_not_finite(variant):
    """This is how `GradScaler` learns that its scale is too large."""
    trial = Trial(standard_case(variant, "ragged"))
    trial.dy.fill_(2**14)
    trial.bind()
    assert_no_finite_stand_ins(trial, variant.choice)
