"""The modules' options from cuDNN and MIOpen: skip_input, a single bias, and cell clipping."""

import copy
import math
import pickle
import sys

import pytest
import torch

import ostinato
from ostinato.engine.choice import Choice
from support.cases import CELLS, LOOP, Case, Trial, assert_identical, check

SKIP = {"skip_input": True, "input_size": 16}
CLIP = {"cell_clip": (-0.3, 0.5)}
DEEP = {"layers": 2, "bidirectional": True}
CASES = [
    *(Case(cell, **SKIP, **DEEP, layout="lengths") for cell in CELLS),
    Case(**SKIP, bias=False, proj_size=5, layout="packed"),
    Case("gru", **SKIP, bias="recurrent", trains=False),
    *(Case("gru", bias=bias, **DEEP) for bias in ("input", "recurrent")),
    Case(**CLIP, **DEEP, layout="both"),
    Case(cell_clip=(-math.inf, 0.25), clamp_nan=True, bias="input", proj_size=5),
]
KERNELS = [pytest.param(name, marks=pytest.mark.interpreter) for name in ("persistent", "stepwise")]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_automatic_choice_takes_the_kernels_and_native_refuses(case):
    trial = Trial(case)
    assert trial.explain(Choice()).algorithm == "simd"
    trial.check(Choice())
    with pytest.raises(ostinato.UnsupportedError, match="PyTorch's operator has no"):
        trial.run(Choice("native"))


@pytest.mark.interpreter
@pytest.mark.parametrize("case", [CASES[1], *CASES[4:]], ids=str)
def test_kernels(case):
    check(case, Choice(("persistent", "stepwise")[CASES.index(case) % 2]))


@pytest.mark.parametrize("name", ["loop", *KERNELS])
@pytest.mark.parametrize("clamp_nan", [False, True])
def test_a_nan_passes_the_clip_or_becomes_the_lower_bound(name, clamp_nan):
    trial = Trial(Case(**CLIP, clamp_nan=clamp_nan, steps=2))
    trial.initial[1][0, 1, 3] = torch.nan
    trial.bind()
    if clamp_nan:
        assert trial.check(Choice(name))["dcx"][0, 1, 3] == 0
    else:
        assert trial.run(Choice(name))["y"].isnan().any(2).tolist() == [[False, True, False]] * 2


def test_the_gradient_passes_at_the_bounds_of_the_clip():
    trial = Trial(Case(cell_clip=(0, 0.5), steps=1))
    trial.initial[1][:, 0], trial.initial[1][:, 1] = 0, 0.5
    trial.bind()
    assert trial.check(LOOP)["dcx"][:, :2].all()


def test_the_returned_c_is_not_clipped():
    assert check(Case(cell_clip=(-0.05, 0.05)), LOOP)["cy"].abs().max() > 0.1


def test_second_derivatives():
    module = ostinato.LSTM(2, 2, bias="recurrent", skip_input=True, cell_clip=(-0.2, 0.2), dtype=torch.float64)
    x = torch.randn(3, 2, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: module(x)[0], x)


def test_only_the_weights_in_use_are_parameters():
    module = ostinato.RNN(4, 4, 2, "relu", "input", skip_input=True)
    names = ["weight_hh_l0", "bias_ih_l0", "weight_ih_l1", "weight_hh_l1", "bias_ih_l1"]
    assert list(module.state_dict()) == names
    assert [len(weights) for weights in module.double().all_weights] == [2, 3]
    assert repr(module) == "RNN(4, 4, num_layers=2, bias=input, skip_input=True)"
    assert list(ostinato.GRU(3, 4, 1, "recurrent").state_dict()) == ["weight_ih_l0", "weight_hh_l0", "bias_hh_l0"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copies_keep_the_options(duplicate):
    trial = Trial(Case(**SKIP, **CLIP, clamp_nan=True, bias="input"))
    want = trial.run(LOOP)
    trial.module = duplicate(trial.module)
    trial.bind()
    assert_identical(trial.run(LOOP), want)


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
def test_a_module_without_options_has_the_state_of_its_namesake(name):
    ours, theirs = getattr(ostinato, name)(3, 4), getattr(torch.nn, name)(3, 4)
    assert vars(ours).keys() == vars(theirs).keys()
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("LSTM", {"skip_input": True}, "skip_input needs input_size equal to hidden_size, got 3 and 4"),
        ("LSTM", {"bias": "both"}, "bias must be .* got 'both'"),
        ("GRU", {"cell_clip": (-1, 1)}, "cell_clip needs an LSTM"),
        ("LSTM", {"clamp_nan": True}, "clamp_nan needs cell_clip"),
        *(("LSTM", {"cell_clip": bad}, "cell_clip must be") for bad in (3, (1, -1), (0, math.nan), (1,), ("a", "b"))),
    ],
)
def test_bad_options(name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(ostinato, name)(3, 4, **options)


@pytest.mark.parametrize("name", ["loop", *KERNELS])
def test_bounds_past_float32_clip_nothing(name):
    clipped, x = ostinato.LSTM(4, 5, cell_clip=(-sys.float_info.max, 1e300)), torch.randn(3, 2, 4)
    plain = torch.nn.LSTM(4, 5)
    plain.load_state_dict(clipped.state_dict())
    with ostinato.algorithm(name):
        torch.testing.assert_close(clipped(x), plain(x))


@pytest.mark.parametrize(("bias", "kept"), [("input", "bias_ih"), ("recurrent", "bias_hh")])
def test_a_cell_class_takes_one_bias_too(bias, kept):
    cell, theirs, x = ostinato.GRUCell(4, 5, bias), torch.nn.GRUCell(4, 5), torch.randn(2, 4)
    assert list(cell.state_dict()) == ["weight_ih", "weight_hh", kept]
    theirs.load_state_dict(dict.fromkeys(("bias_ih", "bias_hh"), torch.zeros(15)) | cell.state_dict())
    with ostinato.algorithm("loop"):
        torch.testing.assert_close(cell(x), theirs(x))
    with pytest.raises(ValueError, match="bias must be"):
        ostinato.LSTMCell(4, 5, bias=bias.upper())
