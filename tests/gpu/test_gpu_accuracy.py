"""Every algorithm and kernel family against the oracle."""

import warnings
from dataclasses import replace

import pytest
import torch

import ostinato
from ostinato.engine.choice import Choice
from ostinato.testing.accuracy import error_limit, relative_error
from support.cases import CELLS, LOOP, NATIVE, PRECISIONS, Case, Trial, as_tuple, assert_identical, check, rnn_tf32
from support.design import Design, kernel_cases
from support.variants import FAMILIES

pytestmark = pytest.mark.gpu

AUTO = Choice()
ODD = {"input_size": 21, "hidden_size": 75, "batch": 19, "steps": 9, "device": "cuda"}


@pytest.mark.parametrize(("variant", "case"), list(kernel_cases("cuda")), ids=str)
def test_kernels(variant, case):
    trial = Trial(case)
    trial.check(variant.choice)
    assert trial.explain(variant.choice).summary == variant.summary(case)


def library_cases(**narrowed):
    design = Design()
    for precision in PRECISIONS:
        for cell in CELLS:
            yield Case(**design.options([precision], precision, cell=[cell], **narrowed), **ODD)
        yield Case(**design.options([precision], precision, cell=["lstm"], **narrowed), **ODD, proj_size=37)


@pytest.mark.parametrize("case", list(library_cases()), ids=str)
def test_loop(case):
    check(case, LOOP)


@pytest.mark.parametrize(
    "case", list(library_cases(layout=["dense", "packed", "unbatched"], depth=[(1, 0.0), (2, 0.0)])), ids=str
)
def test_native(case):
    check(case, NATIVE)


@pytest.mark.parametrize("variant", FAMILIES, ids=str)
def test_float32_keeps_its_range(variant):
    """The weight gradients are products of both scales, so the two are never extreme in the same direction."""
    for tf32 in (True, False):
        # Only ReLU neither saturates on large values nor flattens small ones.
        case = variant.case(cell="relu", bias=False, tf32=tf32, device="cuda")
        for values, gradients in ((1e20, 1e-20), (1e-20, 1e20)):
            check(replace(case, value_scale=values, gradient_scale=gradients), variant.choice)


@pytest.mark.parametrize("tf32", [True, False])
def test_small_values_and_gradients_are_not_flushed(tf32):
    case = Case(hidden_size=64, steps=60, bias=False, tf32=tf32, gradients="last step", device="cuda")
    check(case, AUTO)
    check(replace(case, bias=True), AUTO)
    for values, gradients in ((1e-20, 1e20), (1, 1e20), (1, 1e-20)):
        check(replace(case, steps=9, value_scale=values, gradient_scale=gradients, gradients="output"), AUTO)


@pytest.fixture
def restored_switches():
    yield
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, False


def test_tf32_follows_the_rnn_switch_in_both_spellings_and_no_other(restored_switches):
    trial = Trial(Case(input_size=64, hidden_size=64, batch=32, device="cuda"))
    exact = trial.check(AUTO)
    with rnn_tf32(True):
        rounded = trial.call()
    assert not torch.equal(exact["y"], rounded["y"])
    for matmul_tf32 in (True, False):
        torch.backends.cuda.matmul.allow_tf32 = matmul_tf32
        for allowed, want in ((False, exact), (True, rounded)):
            with rnn_tf32(allowed):
                assert_identical(trial.call(), want)
            torch.backends.cudnn.allow_tf32 = allowed
            assert_identical(trial.call(), want)
        assert torch.backends.cuda.matmul.allow_tf32 == matmul_tf32


def test_higher_derivatives_and_per_sample_gradients_do_not_follow_the_matmul_switch(restored_switches):
    trial = Trial(
        Case(input_size=64, hidden_size=64, batch=32, initial_states=False, gradients="output", device="cuda")
    )
    weights = dict(trial.module.named_parameters())

    def loss(weights, x, dy):
        return (torch.func.functional_call(trial.module, weights, x)[0] * dy).sum()

    torch.backends.cuda.matmul.allow_tf32 = True
    with trial.settings(AUTO):
        differentiable = trial.backward(trial.forward(), create_graph=True)
        per_sample = torch.vmap(torch.func.grad(loss), (None, 1, 1))(weights, trial.x, trial.dy)
    trial.verify({name: gradient.detach() for name, gradient in differentiable.items()}, AUTO)
    trial.verify({f"d{name}": each.detach().sum(0) for name, each in per_sample.items()}, AUTO)


def test_float64_goes_to_native_quietly_and_differentiates_in_eval_mode():
    trial = Trial(Case(dtype=torch.float64, layers=2, dropout=0.5, device="cuda"))
    trial.module.eval()
    assert trial.explain(AUTO).algorithm == "native"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "Attempting to run cuBLAS")  # PyTorch's, from a first backward pass
        results = trial.run(AUTO)
    trial.verify(results, AUTO)


def test_float64_with_lengths_goes_to_native_by_packing():
    trial = Trial(Case(dtype=torch.float64, layout="lengths", device="cuda"))
    assert trial.explain(AUTO).algorithm == "native"
    trial.check(AUTO)


@pytest.mark.parametrize(("name", "precision"), [("LSTMCell", "exact"), ("GRUCell", "exact"), ("RNNCell", "float16")])
def test_cell_modules(name, precision):
    dtype = PRECISIONS[precision]["dtype"]
    torch.manual_seed(0)
    ours, theirs = getattr(ostinato, name)(21, 75).to("cuda", dtype), getattr(torch.nn, name)(21, 75).double()
    theirs.load_state_dict(ours.state_dict())
    values = [torch.randn(19, width).to(dtype) for width in (21, 75, 75, 75)]

    def results(module):
        x, h, c, cotangent = (value.to(module.weight_ih).requires_grad_() for value in values)
        states = (h, c) if name == "LSTMCell" else h
        outputs = as_tuple(module(x, states))
        leaves = [x, *as_tuple(states), *module.parameters()]
        return [*outputs, *torch.autograd.grad(outputs, leaves, [cotangent] * len(outputs))]

    with rnn_tf32(False):
        errors = [relative_error(*pair) for pair in zip(results(ours), results(theirs), strict=True)]
    assert max(errors) < error_limit(dtype, tf32=False)
