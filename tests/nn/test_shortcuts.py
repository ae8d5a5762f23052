"""A repeated inference call on a CPU skips the checks, and must still notice whatever has changed."""

import copy

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import ostinato
from ostinato.nn.shortcuts import SHORTCUTS


@pytest.fixture(autouse=True)
def inference():
    SHORTCUTS.clear()
    with torch.no_grad():
        yield


def warmed(module, *arguments):
    for _ in range(8):
        module(*arguments)
    assert SHORTCUTS
    return module


def by_pytorch(module, *arguments):
    return ostinato.restore(copy.deepcopy(module))(*arguments)


@pytest.mark.parametrize("name", ["LSTM", "GRU", "LSTMCell", "RNNCell"])
@pytest.mark.parametrize("has_states", [False, True])
def test_it_reads_new_values_and_returns_new_tensors(name, has_states, monkeypatch):
    module, steps = getattr(ostinato, name)(3, 4), () if "Cell" in name else (1,)

    def draw():
        states = tuple(torch.randn(*steps, 2, 4) for _ in range(2))
        return torch.randn(*steps, 2, 3), (states if "LSTM" in name else states[0]) if has_states else None

    warmed(module, *draw()).reset_parameters()
    calls = [draw(), draw()]
    wanted = [by_pytorch(module, *arguments) for arguments in calls]
    monkeypatch.setattr(type(module), "_serve", lambda *arguments: pytest.fail("it took the long way"))
    assert_close([module(*arguments) for arguments in calls], wanted)


def test_dropout_draws_the_same_masks_by_a_shortcut_or_when_that_refuses(monkeypatch):
    module, x = ostinato.GRU(3, 4, 2, dropout=0.5), torch.randn(5, 2, 3)
    unaligned = torch.empty(31)[1:].view_as(x).copy_(x)

    def calls():
        torch.manual_seed(0)
        return [module(own) for own in (x, unaligned, x)]

    wanted = calls()
    warmed(module, x)
    monkeypatch.setattr(type(module), "_serve", lambda *arguments: pytest.fail("it took the long way"))
    assert_close(calls(), wanted, rtol=0, atol=0)
    assert not torch.equal(wanted[0][0], wanted[2][0])


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(("name", "options"), [("LSTM", {"batch_first": True}), ("GRU", {}), ("LSTMCell", {})])
def test_a_repeated_call_of_pytorchs_operator_takes_a_shortcut(name, options, trains, monkeypatch):
    module = getattr(ostinato, name)(3, 4, **options)
    x, other = torch.randn(2, *(() if "Cell" in name else (5,)), 2, 3)

    def results(own):
        found = own(other)
        return found, found[0].stride(), torch.autograd.grad(found[0].sum(), [*own.parameters()]) if trains else None

    with torch.set_grad_enabled(trains), ostinato.algorithm("native"):
        wanted = results(ostinato.restore(copy.deepcopy(warmed(module, x))))
        monkeypatch.setattr(type(module), "_serve", lambda *arguments: pytest.fail("it took the long way"))
        assert_close(results(module), wanted, rtol=0, atol=0)


def transposed_in_memory(tensor):
    return tensor.mT.contiguous().mT


CHANGES = {
    "a new parameter": lambda module: setattr(module, "weight_hh_l0", torch.nn.Parameter(torch.randn(16, 4))),
    "strided data": lambda module: setattr(module.weight_ih_l0, "data", transposed_in_memory(module.weight_ih_l0)),
    "a parametrization": lambda module: torch.nn.utils.parametrizations.weight_norm(module, "weight_hh_l1"),
    "batch_first": lambda module: setattr(module, "batch_first", True),
    "dropout": lambda module: setattr(module, "dropout", 1.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_module_is_noticed(change):
    x = torch.randn(5, 5, 3)
    module = warmed(ostinato.LSTM(3, 4, 2), x)
    CHANGES[change](module)
    assert_close([module(x) for _ in range(8)], [by_pytorch(module, x)] * 8, check_stride=True)


def test_changed_arguments_are_noticed():
    x, h, c = torch.randn(5, 2, 3), torch.randn(1, 2, 4), torch.randn(1, 2, 4)
    module = warmed(ostinato.LSTM(3, 4), x, (h, c))
    for arguments in ((transposed_in_memory(x), (h, c)), (x, (h, h)), (x, (h, transposed_in_memory(c)))):
        assert_close(module(*arguments), by_pytorch(module, *arguments))
    assert_close(module(x, (h, None)), by_pytorch(module, x, (h, 0 * c)))
    for arguments in ((x.double(), (h, c)), (x, (h, c, c)), (x, (h,)), (x, (h, c[:, :1])), (x, (h, "c")), (x, h)):
        with pytest.raises((ValueError, TypeError), match=r"hx|dtype"):
            module(*arguments)


def test_a_changed_mode_is_noticed():
    x = torch.randn(5, 2, 3)
    module = warmed(ostinato.GRU(3, 4), x)
    with torch.autocast("cpu"):
        assert module(x)[0].dtype == torch.bfloat16
    with torch.enable_grad():
        assert module(x)[0].requires_grad
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(module(forward_ad.make_dual(x, x))[0]).tangent is not None
    assert_close(torch.vmap(module)(x[None])[0][0], module(x)[0])
    for options in ({}, {"pre_dispatch": True}):
        assert_close(make_fx(module, **options)(x)(2 * x), module(2 * x))
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert isinstance(module(x)[0], FakeTensor)
    with pytest.warns((DeprecationWarning, FutureWarning, torch.jit.TracerWarning)):
        traced = torch.jit.trace(module, x)
    assert_close(traced(2 * x), module(2 * x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "error::torch.jit.TracerWarning")
def test_tracing_a_slice_does_not_warn():
    torch.jit.trace(ostinato.GRUCell(3, 4), torch.randn(2, 5, 3)[:, 0], check_trace=False)
