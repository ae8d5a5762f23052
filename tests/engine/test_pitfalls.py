"""Kinds of fault that other RNN libraries have had, on every algorithm of ours, and on the GPU if there is one.

tests/gpu has those that need large sizes, streams or graphs.
"""

import warnings
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.func import functional_call
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close

import ostinato
from ostinato.backends.replay import RUNS_BEFORE_RECORDING
from ostinato.engine.choice import Choice
from support import cases
from support.cases import Trial, assert_identical, check, rnn_tf32
from support.children import run_python
from support.standard import DEVICE

Case = partial(cases.Case, device=DEVICE)  # LSTM(8, 16) on [5, 3, 8]
randn = partial(torch.randn, device=DEVICE)
LIKE_FLOAT64 = {"rtol": 1.3e-6, "atol": 1e-5, "check_dtype": False, "check_device": False}  # float32's defaults


@pytest.fixture(params=["loop", "persistent", "stepwise", *["simd"] * (DEVICE == "cpu")])
def choice(request):
    torch.manual_seed(0)
    with ostinato.algorithm(request.param), rnn_tf32(False):
        yield Choice(request.param)


def torch_twin(module):
    """In float64 on the CPU."""
    twin = torch.nn.GRU(8, 16, bidirectional=module.bidirectional, dtype=torch.float64)
    twin.load_state_dict({name: getattr(module, name) for name in twin.state_dict()})
    return twin


def assert_like_torch(results, module, x):
    assert_close(results, torch_twin(module)(x.cpu().double()), **LIKE_FLOAT64)


def test_padding_is_never_read_and_results_repeat(choice):
    trial = Trial(Case(layers=2, dropout=0.5, layout="lengths", lengths=(5, 1, 3)))
    results = trial.check(choice)
    assert not results["y"][1:, 1].any()
    assert not results["dx"][1:, 1].any()
    assert_identical(trial.run(choice), results)


def test_an_empty_row_returns_its_initial_state(choice):
    trial = Trial(Case(layers=2, bidirectional=True, layout="lengths", lengths=(5, 0, 2)))
    results = trial.check(choice)
    assert not results["y"][:, 1].any()
    for name, want in zip(("hy", "cy", "dhx", "dcx"), (*trial.initial, *trial.final_gradients), strict=True):
        assert torch.equal(results[name][:, 1], want[:, 1])


@pytest.mark.parametrize("options", [{}, {"lengths": []}], ids=str)
def test_an_empty_batch(choice, options):
    module = ostinato.LSTM(8, 16, 2, bidirectional=True, device=DEVICE)
    y, (h, c) = module(torch.zeros(5, 0, 8, device=DEVICE), **options)
    assert (y.shape, h.shape, c.shape) == ((5, 0, 32), (4, 0, 16), (4, 0, 16))
    y.sum().backward()
    assert not any(weight.grad.any() for weight in module.parameters())


def test_the_reverse_direction_starts_at_each_rows_end(choice):
    module, x, lengths = ostinato.GRU(8, 16, bidirectional=True, device=DEVICE), randn(5, 3, 8), [5, 2, 3]
    y, h = module(x, lengths=lengths)
    for row, length in enumerate(lengths):
        assert_like_torch((y[:length, row], h[:, row]), module, x[:length, row])
    check(Case(layers=2, bidirectional=True, layout="lengths", lengths=(5, 2, 3)), choice)


def test_resets_first_last_back_to_back_and_past_the_end(choice):
    trial = Trial(Case(layers=2, bidirectional=True, batch=4, layout="both", lengths=(5, 5, 5, 3)))
    trial.resets = (
        torch.tensor([[1, 0, 0, 0, 0], [0, 0, 0, 0, 1], [0, 0, 1, 1, 0], [0, 0, 0, 1, 1]]).T.bool().to(DEVICE)
    )
    trial.bind()
    results = trial.check(choice)
    reaches_initial = results["dhx"].any(-1).tolist()
    assert reaches_initial == [[False, True, True, True], [True] * 4] * 2


def test_nothing_crosses_a_reset_not_even_nan(choice):
    module, x = ostinato.GRU(8, 16, bidirectional=True, device=DEVICE), randn(4, 1, 8)
    for kept, spoilt in ((slice(2), slice(2, 4)), (slice(2, 4), slice(2))):
        given, dy = x.clone(), torch.ones(4, 1, 32, device=DEVICE)
        given[spoilt] = dy[spoilt] = torch.nan
        y, _ = module(given.requires_grad_(), resets=torch.arange(4, device=DEVICE)[:, None] == 2)
        alone = x[kept].cpu().double().requires_grad_()
        want, _ = torch_twin(module)(alone)
        (dx,), (want_dx,) = torch.autograd.grad(y, given, dy), torch.autograd.grad(want.sum(), alone)
        assert_close((y[kept], dx[kept]), (want, want_dx), **LIKE_FLOAT64)


@pytest.mark.parametrize("dropout", [0.5, 1.0])
def test_backward_uses_the_masks_of_forward(choice, dropout):
    check(Case("gru", steps=3, layers=3, dropout=dropout), choice)


def test_dropout_draws_new_masks_in_training_and_none_in_eval_mode(choice):
    trial = Trial(Case("gru", steps=2, layers=2, dropout=0.5))
    outputs = [trial.forward()["y"] for _ in range(RUNS_BEFORE_RECORDING + 2)]  # the last comes from a replay
    assert not any(torch.equal(*pair) for pair in pairwise(outputs))
    trial.module.eval()
    trial.check(choice)


def test_small_gradients_are_not_flushed(choice):
    check(Case(hidden_size=64 if DEVICE == "cuda" else 16, steps=60, gradients="last step"), choice)


@pytest.mark.parametrize(("values", "gradients"), [(1e-20, 1e20), (1e20, 1e-20)])
def test_float32_keeps_its_range(choice, values, gradients):
    check(Case("relu", steps=3, bias=False, value_scale=values, gradient_scale=gradients), choice)


def test_weights_are_never_stale(choice):
    module, other, x = ostinato.GRU(8, 16, device=DEVICE), torch.nn.GRU(8, 16, device=DEVICE), randn(2, 3, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for _ in range(RUNS_BEFORE_RECORDING + 1):  # the later calls come from a replay
            assert_like_torch(module(x), module, x)
        assert_like_torch(functional_call(module, dict(other.named_parameters()), x), other, x)
        module.weight_hh_l0.data.mul_(2)  # autograd's version counter does not see this
        assert_like_torch(module(x), module, x)
        module.weight_hh_l0 = torch.nn.Parameter(randn(16, 48).T / 4)
        assert_like_torch(module(x), module, x)
        gain = weight_norm(module, "weight_hh_l0").parametrizations.weight_hh_l0.original0
        gain.data.mul_(2)
        assert_like_torch(module(x), module, x)
        assert torch.autograd.grad(module(x)[0].sum(), gain)[0].all()


@pytest.mark.parametrize("batch_first", [False, True])
def test_strides_do_not_matter(choice, batch_first):
    module = ostinato.GRU(8, 16, batch_first=batch_first, device=DEVICE)
    x, h = randn(3, 3, 8).transpose(0, 1), randn(1, 6, 33)[:, ::2, 1::2]
    resets = torch.tensor([[0, 1, 0], [0, 0, 1], [0, 0, 0]], device=DEVICE).bool().T
    lengths = torch.tensor([3, 0, 2, 0, 3, 0], device=DEVICE)[::2]

    def results(x, h, lengths, resets, dy):
        leaves = [x.detach().requires_grad_(), h.detach().requires_grad_()]
        y, final = module(*leaves, lengths=lengths, resets=resets)
        return y, final, torch.autograd.grad(y, [*leaves, *module.parameters()], dy)

    strided = (x, h, lengths, resets, torch.ones((), device=DEVICE).expand(3, 3, 16))
    assert_close(results(*strided), results(*(tensor.contiguous() for tensor in strided)))


def test_arguments_are_left_as_they_were(choice):
    trial = Trial(Case(steps=3, layers=2, dropout=0.5, layout="both"))
    given = trial.leaves | trial.options | trial.cotangents
    before = {name: tensor.detach().clone() for name, tensor in given.items()}
    trial.run(choice)
    assert_close(given, before, rtol=0, atol=0, equal_nan=True)


def test_lengths_may_change_before_backward(choice):
    trial = Trial(Case(steps=3, layout="lengths", lengths=(3, 1, 2)))
    trial.options["lengths"] = trial.options["lengths"].clone()
    outputs = trial.forward()
    trial.options["lengths"] //= 2  # as a pyramid of layers does
    trial.verify(trial.backward(outputs), choice)


def test_a_retained_graph_gives_the_same_gradients_again(choice):
    trial = Trial(Case(steps=3, layers=2, dropout=0.5))
    torch.manual_seed(trial.case.seed)
    outputs = trial.forward()
    first = trial.backward(outputs, retain_graph=True)
    assert_identical(trial.backward(outputs, retain_graph=True), first)
    assert_identical(trial.backward(outputs), first)
    trial.verify(first, choice)
    with pytest.raises(RuntimeError, match="second time"):
        trial.backward(outputs)


@pytest.mark.parametrize("wanted", ["dx", "dcx", "dweight_hh_l0", "dbias_hh_l1"])
def test_one_gradient_alone(choice, wanted):
    trial = Trial(Case(steps=2, layers=2))
    for name, leaf in trial.leaves.items():
        leaf.requires_grad_(name == wanted)
    trial.leaves = {wanted: trial.leaves[wanted]}
    trial.check(choice)


def test_a_gradient_penalty(choice):
    ours, x = ostinato.GRU(8, 16, device=DEVICE), randn(3, 3, 8)

    def penalty_gradients(module, x):
        (slope,) = torch.autograd.grad(module(x.requires_grad_())[0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *module.parameters()])

    want = penalty_gradients(torch_twin(ours), x.cpu().double())
    assert_close(penalty_gradients(ours, x), want, **LIKE_FLOAT64)


@pytest.mark.parametrize("options", [{"cell": "lstm", "proj_size": 2}, {"cell": "gru"}], ids=str)
def test_two_derivatives_match_finite_differences(options):
    sizes = {"input_size": 2, "hidden_size": 3, "batch": 2, "steps": 3, "layers": 2, "lengths": (3, 2)}
    trial = Trial(cases.Case(**options, **sizes, dtype=torch.float64, bidirectional=True, dropout=0.3, layout="both"))
    trial.x.nan_to_num_()
    trial.bind()

    def outputs(*leaves):  # gradcheck perturbs the leaves in place
        torch.manual_seed(0)
        return tuple(trial.forward().values())

    with ostinato.algorithm("loop"):
        assert torch.autograd.gradcheck(outputs, tuple(trial.leaves.values()), fast_mode=True)
        assert torch.autograd.gradgradcheck(outputs, tuple(trial.leaves.values()), fast_mode=True)


def test_no_gpu_no_compiler_and_a_home_that_cannot_be_written(tmp_path, monkeypatch):
    (home := tmp_path / "home").touch()  # not even root can write below a plain file
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name in ("TRITON_CACHE_DIR", "TRITON_HOME", "XDG_CACHE_HOME", "CC", "CUDA_HOME"):
        monkeypatch.delenv(name, raising=False)
    child = run_python(
        "from ostinato.engine.choice import Choice\n"
        "from support.cases import Case, check\n"
        "check(Case(layout='both'), Choice())\n"
    )
    assert child.returncode == 0, child.stderr
