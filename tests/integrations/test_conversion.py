"""`accelerate` and `restore`."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import weight_norm

import ostinato
from support.models import DEVICE, HIDDEN, assert_close, draw, results, stepper, tagger


class Scaled(nn.LSTM):
    factor = 2

    def forward(self, input, hx=None):
        y, final = super().forward(input, hx)
        return y * self.factor, final


class ByName(nn.LSTM):
    def forward(self, input, hx=None):
        return nn.LSTM.forward(self, input, hx)


class WeightDrop(nn.LSTM):
    def forward(self, input, hx=None):
        self._flat_weights = [weight * 0.5 for weight in self.parameters()]
        return super().forward(input, hx)


class Permuting(nn.LSTM):
    def permute_hidden(self, hx, permutation):
        return hx[::-1]


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = ostinato.GRU(HIDDEN, HIDDEN)

    def forward(self, x):
        return self.rnn(x.tanh())


class Clashing(nn.LSTM):
    skip_input = True


@pytest.mark.parametrize(
    ("build", "name"),
    [(tagger, name) for name in ("LSTM", "GRU", "RNN")] + [(stepper, f"{name}Cell") for name in ("LSTM", "GRU", "RNN")],
)
def test_every_kind_goes_there_and_back(build, name, scans):
    model, x = build(getattr(nn, name)), draw()
    inner, want, attributes = list(model.children())[1], results(model, x), set(vars(list(model.children())[1]))
    assert ostinato.accelerate(ostinato.accelerate(model)) is model
    assert type(inner) is getattr(ostinato, name)
    assert_close(results(model, x), want)
    is_left = name == "RNNCell" or (build is stepper and DEVICE == "cuda")  # it trains faster on PyTorch's operator
    count = 0 if is_left else 4
    assert len(scans) == count
    assert ostinato.restore(model) is model
    assert (type(inner), set(vars(inner))) == (getattr(nn, name), attributes)
    assert_close(results(model, x), want)
    assert len(scans) == count


def test_parameters_ties_hooks_mode_and_keys_stay():
    model, calls = tagger(nn.LSTM, dropout=0.5).eval(), []
    model.rnn.weight_hh_l1 = model.rnn.weight_hh_l0
    handle = model.rnn.register_forward_hook(lambda *arguments: calls.append("forward"))
    model.rnn.weight_hh_l0.register_hook(lambda gradient: calls.append("backward"))
    twin, x, parameters = copy.deepcopy(model), draw(), list(model.parameters())
    optimizers = [torch.optim.SGD(own.parameters(), 0.1) for own in (model, twin)]
    ostinato.accelerate(model)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == list(twin.state_dict())
    for own, optimizer in zip((model, twin), optimizers, strict=True):
        with torch.backends.cudnn.flags(enabled=False, allow_tf32=False):  # cuDNN has no backward pass in eval mode
            own(x)[0].sum().backward()
        optimizer.step()
    assert_close(model.parameters(), twin.parameters())
    handle.remove()
    model(x)
    assert calls == ["forward", "backward", "forward"]


@pytest.mark.parametrize("kind", [nn.LSTM, Scaled])
def test_parametrizations_stay_and_can_be_removed(kind, scans):
    model, x = tagger(kind), draw()
    weight_norm(model.rnn, "weight_hh_l0")
    want = results(model, x)
    assert_close(results(copy.deepcopy(ostinato.accelerate(model)), x), want)
    assert scans
    assert_close(results(ostinato.restore(model), x), want)
    assert parametrize.type_before_parametrizations(model.rnn) is kind
    parametrize.remove_parametrizations(ostinato.accelerate(model).rnn, "weight_hh_l0")
    assert isinstance(model.rnn, ostinato.LSTM)
    assert_close(model(x), want[:3])


def test_a_subclass_keeps_its_behaviour_and_can_be_pickled(scans):
    model, x = tagger(Scaled), draw()
    model.rnn.factor = 3
    want = results(model, x)
    model = pickle.loads(pickle.dumps(ostinato.accelerate(model)))
    assert isinstance(model.rnn, Scaled)
    assert_close(results(model, x), want)
    assert scans
    assert type(ostinato.restore(model).rnn) is Scaled


@pytest.mark.parametrize(
    ("kind", "reason"),
    [(ByName, "super"), (WeightDrop, "_flat_weights"), (Permuting, "permute_hidden"), (Clashing, "skip_input")],
)
def test_a_subclass_that_would_change_or_gain_nothing_is_reported(kind, reason):
    model = nn.ModuleDict({"odd": tagger(kind), "plain": tagger(nn.GRU)})
    with pytest.warns(ostinato.SkippedModuleWarning, match=rf"odd\.rnn \({kind.__name__}\).*{reason}"):
        ostinato.accelerate(model)
    assert (type(model.odd.rnn), type(model.plain.rnn)) == (kind, ostinato.GRU)


@pytest.mark.parametrize(("kind", "convert"), [(nn.GRU, ostinato.accelerate), (ostinato.GRU, ostinato.restore)])
def test_a_patched_forward_is_reported(kind, convert):
    model, x = tagger(kind), draw()
    want, model.rnn.forward = model(x), model.rnn.forward
    with pytest.warns(ostinato.SkippedModuleWarning, match="on the instance"):
        convert(model)
    assert_close(model(x), want)


def test_restore_reports_what_torch_lacks():
    with pytest.warns(ostinato.SkippedModuleWarning, match="rnn.*no cell_clip"):
        assert type(ostinato.restore(tagger(cell_clip=(-1, 1))).rnn) is ostinato.LSTM


def test_restore_reports_a_written_cell():
    with pytest.warns(ostinato.SkippedModuleWarning, match="no cell 'light_gru'"):
        ostinato.restore(nn.Sequential(ostinato.Recurrent(ostinato.cells.light_gru, 4, 4)))


def test_only_a_module_is_converted():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got list"):
        ostinato.accelerate([nn.GRU(2, 2)])


@pytest.mark.filterwarnings("ignore")
def test_torchscript_and_quantization_work_after_restore():
    model, x = Scriptable(), torch.randn(5, 3, HIDDEN)
    want = model(x)
    with pytest.raises(ostinato.UnsupportedError, match="restore"):
        torch.jit.script(model)
    ostinato.restore(model)
    assert_close(torch.jit.script(model)(x), want)
    assert_close(torch.jit.trace(model, x)(x), want)
    quantized = torch.ao.quantization.quantize_dynamic(model, {nn.GRU})
    assert type(quantized.rnn) is torch.ao.nn.quantized.dynamic.GRU
    assert_close(quantized(x), want, 0.1)
