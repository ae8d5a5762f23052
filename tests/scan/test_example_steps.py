"""The steps of the benchmark, on every back end."""

from functools import partial
from unittest.mock import Mock

import pytest
import torch

import ostinato
from ostinato.scan import hoisting, stepping
from steps import ON_KERNELS, STEPS
from support.scans import check, example, masks

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of the interpreter's masked lanes

ALL = [*ON_KERNELS, "PlainLSTM"]
AS_LAYERS = ("HeadedSLSTM", "NormLSTM", "EntityLSTM", "PlainLSTM")
WITHOUT_PRODUCTS = ("MinGRU", "LRU", "SRU", "LIF")


def all_options(steps=5, batch=3, device="cpu"):
    return {"reverse": True, **masks(steps, batch, device)}


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("name", ALL)
def test_on_the_cpu(name, is_masked):
    explanation = check(*example(name), **all_options() if is_masked else {})
    assert ("as a layer" in str(explanation)) == (name == "PlainLSTM")
    assert ("product" in str(explanation)) == (name not in WITHOUT_PRODUCTS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["SRU", "CfC"])
def test_other_dtypes_on_the_cpu(name, dtype):
    check(*example(name), dtype)


@pytest.mark.parametrize(
    ("name", "hidden", "batch", "sharing"),
    [
        ("ChoGRU", 150, 1, "1 x 2"),
        ("NormLSTM", 100, 1, "1 x 2"),
        ("HeadedSLSTM", 200, 1, "1 x 2"),
        ("LRU", 600, 1, "1 x 2"),
        ("ChoGRU", 20, 61, "2 x 1"),
    ],
)
def test_threads_share_units_or_sequences(name, hidden, batch, sharing):
    torch.set_num_threads(2)
    try:
        explanation = check(*example(name, hidden, 8, batch))
    finally:
        torch.set_num_threads(1)
    assert f"forward: simd: {sharing} threads" in str(explanation)


def test_large_hoisted_products_run_on_our_kernels(monkeypatch):
    monkeypatch.setattr(hoisting, "LEAST_MULTIPLIES", 1)
    monkeypatch.setattr(hoisting, "linear", spy := Mock(wraps=hoisting.linear))
    check(*example("LRU"))
    assert spy.call_count == 4  # before and after the scan, in training and in inference


def test_a_loop_with_large_weights_off_its_cycle_hoists_them():
    step, xs, state = example("Attender", 512, 2, 2)
    assert ostinato.explain(ostinato.Scan(step), xs, state).parts[0] == "before the scan: addmm"


@pytest.mark.parametrize("name", [name for name in STEPS if name not in ALL])
def test_other_steps_run_as_loops(name, monkeypatch):
    step, xs, state = example(name, 4)
    explanation = check(step, xs, state, algorithm=None, **all_options())
    assert (explanation.algorithm, explanation.parts) == ("loop", ())
    monkeypatch.setattr(stepping.Stepping, "pays", lambda *arguments: True)
    for options in ({}, all_options()):
        assert "before the scan" in str(check(step, xs, state, algorithm=None, **options))
    with ostinato.algorithm("simd"), pytest.raises(ostinato.UnsupportedError, match=r"steps\.py\", line \d+"):
        ostinato.Scan(step)(xs, state)


@pytest.mark.interpreter
@pytest.mark.parametrize("name", [name for name in ALL if name != "WorldModel"])
def test_in_the_interpreter(name):
    options = all_options(3) if ALL.index(name) % 2 == 0 else {}
    explanation = check(*example(name, steps=3), torch.float32, algorithm="persistent", **options)
    assert ("as a layer" in str(explanation)) == (name in AS_LAYERS)
    assert ("triton lanes" in str(explanation)) == (name in WITHOUT_PRODUCTS)


@pytest.mark.gpu
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("name", ALL)
def test_on_the_gpu(name, is_masked):
    sizes = (96, 9, 5) if is_masked else (256, 37, 19)
    options = all_options(*sizes[1:], "cuda") if is_masked else {}
    explanation = check(*example(name, *sizes), torch.float32, "cuda", None, **options)
    assert explanation.algorithm == "persistent"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["MinGRU", "HeadedSLSTM", "EntityLSTM", "ChoGRU", "Sampler"])
def test_tf32_and_bfloat16_on_the_gpu(name, dtype, request):
    switch = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
    switch.fp32_precision = "tf32"
    # sLSTM's other states jump in slope where its stabiliser's maximum rounds to the other side, by luck.
    used = (0, 1) if name == "HeadedSLSTM" else None
    check(*example(name, 64, 12, 300), dtype, "cuda", "persistent", used, tf32=True)
