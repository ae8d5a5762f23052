"""A float32 call is as accurate as cuDNN's, however its features, units and gates are scaled against each other."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from ostinato.backends.loop.scan import LoopScan
from ostinato.engine.choice import Choice
from support.cases import LOOP, NATIVE, Case, Trial
from support.scalings import SCALINGS, scaled
from support.slices import assert_slices_accurate, check_slices
from support.standard import BY_NAME, on_cpu, standard_case
from support.variants import FAMILIES

WITH_FUSED_INPUT = [BY_NAME[name] for name in ("mma_cluster_fused", "warp_fused", "triton_stepwise_direct")]
PATHS = [*FAMILIES, *WITH_FUSED_INPUT, BY_NAME["mma_grid_projection"]]


@pytest.mark.gpu
@pytest.mark.wave("medium")
@pytest.mark.parametrize("variant", PATHS, ids=str)
@pytest.mark.parametrize("style", ["tf32", "exact"])
def test_every_scaling_on_every_path(variant, style, failures):
    for name in SCALINGS:
        trial = scaled(Trial(standard_case(variant, style, batch=max(variant.batch, 43))), name)
        with failures.of(name):
            check_slices(trial, variant.choice)
    failures.report(most=len(SCALINGS))


@pytest.mark.gpu
@pytest.mark.wave("medium")
@pytest.mark.parametrize(
    ("sizes", "names"),
    [
        ((32, 128, 64, 50), ("ignored_feature", "features")),
        ((64, 256, 4096, 4), ("features",)),
        ((64, 1024, 16, 50), ("separate_gradients",)),
        ((512, 512, 256, 12), ("separate_gradients", "saturated_gates")),
    ],
    ids=str,
)
def test_default_settings(sizes, names):
    for name in names:
        trial = scaled(Trial(Case("lstm", torch.float32, True, *sizes, device="cuda")), name)
        check_slices(trial, Choice())


@pytest.mark.gpu
@pytest.mark.parametrize("variant", PATHS, ids=str)
@pytest.mark.parametrize("style", ["tf32", "exact"])
def test_results_are_finite_wherever_cudnns_are(variant, style, failures):
    """The largest float32 is what `nan_to_num` makes of infinity."""
    for site in ("input", "ignored input", "h", "dy"):
        for value in (-torch.inf, 1e36, torch.finfo(torch.float32).max):
            trial = Trial(standard_case(variant, style))
            {"h": trial.initial[0], "dy": trial.dy}.get(site, trial.x)[-1, 1, 2] = value
            trial.module.weight_ih_l0.data[:, 2] *= site != "ignored input"
            trial.bind()
            ours, theirs = on_cpu(trial.run(variant.choice)), on_cpu(trial.run(NATIVE))
            with failures.of(f"{value:.0e} in {site}"):
                assert [name for name in ours if (theirs[name].isfinite() & ~ours[name].isfinite()).any()] == []
                assert not ((ours["y"] - theirs["y"]).abs() > 5e-3).any()
    failures.report(most=12)


def in_tf32(matrix):
    return ((matrix.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


def in_scaled_float16(matrix):
    scales = 2.0 ** (matrix.abs().amax(1, keepdim=True).clamp(min=1e-30).log2().floor() - 14)
    return (matrix / scales).half().float() * scales


def run_rounded(trial, rounded, monkeypatch, shift=1.0):
    """The loop with rounded factors. A shift that is no power of two gives other rounding errors."""

    def product(scan, operand, weight, transposed):
        return rounded(operand * shift) @ rounded((weight if transposed else weight.T) / shift).T

    monkeypatch.setattr(LoopScan, "_product", product)
    return trial.run(LOOP)


@pytest.mark.parametrize("name", SCALINGS)
@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh", "relu", "projected"])
def test_plain_tf32_meets_the_rule_and_float16_alone_does_not(name, cell, monkeypatch):
    case = Case(tf32=True, input_size=21, hidden_size=37, batch=24, steps=6, layers=2, bidirectional=True)
    trial = scaled(Trial(replace(case, proj_size=19) if cell == "projected" else replace(case, cell=cell)), name)
    baseline = partial(run_rounded, trial, in_tf32, monkeypatch)
    assert_slices_accurate(trial, partial(baseline, 1.3), baseline)
    if name in ("features", "ignored_feature", "units"):
        with pytest.raises(AssertionError, match="slices are wrong"):
            assert_slices_accurate(trial, partial(run_rounded, trial, in_scaled_float16, monkeypatch), baseline)
