"""Tensors whose address is null, and tracers that cannot see a launch."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import PackedSequence

import ostinato
from ostinato.engine.checks import addressable
from support.models import DEVICE, HIDDEN, assert_close, draw, draw_masks, loss_of, stepper, tagger


@pytest.fixture(autouse=True)
def kernels(our_algorithm):
    with ostinato.algorithm("stepwise"):
        yield


@pytest.fixture
def rnn():
    return tagger(ostinato.RNN, 1).rnn


def test_a_gradient_of_symbolic_zeros(rnn):
    rnn(torch.randn(2, 3, HIDDEN, device=DEVICE))[0].sgn().sum().backward()
    assert not any(weight.grad.any() for weight in rnn.parameters())


@pytest.mark.parametrize("masked", [False, True], ids=["dense", "masked"])
def test_results_of_collectives(rnn, masked):
    x, dy, h = (torch.randn(steps, 3, HIDDEN, device=DEVICE) for steps in (2, 2, 1))
    masks = draw_masks(2, 3) if masked else {}

    def results(wrap):
        # A dense call with a plain x takes the short host path, which must notice the wrapped state.
        y, final = rnn(wrap(x) if masked else x, wrap(h), **{name: wrap(mask) for name, mask in masks.items()})
        return y, final, *torch.autograd.grad(y, list(rnn.parameters()), wrap(dy))

    want = results(lambda tensor: tensor)
    torch.testing.assert_close(results(AsyncCollectiveTensor), want, rtol=0, atol=0)


def test_a_wrapper_that_stays_one_is_refused_off_the_cpu():
    with FakeTensorMode(), pytest.raises(ostinato.UnsupportedError, match="cannot read a FakeTensor"):
        addressable(torch.empty(3, device="meta"))


def test_fake_tensors_give_the_shapes_of_both_passes():
    with FakeTensorMode():
        rnn, x = ostinato.LSTM(4, 6, 2, dropout=0.5, device=DEVICE), torch.empty(5, 3, 4, device=DEVICE)
        y, (h, _) = rnn(x, lengths=[5, 1, 3])
        y.sum().backward()
    assert (y.shape, h.shape, rnn.weight_hh_l1.grad.shape) == ((5, 3, 6), (2, 3, 6), (24, 6))


def test_fake_resets_under_a_transform():
    with FakeTensorMode(), torch.device("meta"), ostinato.algorithm("auto"):
        rnn, resets = ostinato.GRU(4, 6), torch.zeros(2, 3, dtype=torch.bool)
        assert torch.vmap(lambda x: rnn(x, resets=resets)[0])(torch.empty(7, 2, 3, 4)).shape == (7, 2, 3, 6)


@pytest.mark.parametrize("kind", ["sequence", "cell", "packed"])
def test_a_graph_from_make_fx_computes_on_new_input(kind):
    model, sizes = stepper(ostinato.RNNCell) if kind == "cell" else tagger(ostinato.RNN, 1), torch.tensor([3, 3])

    def step(x):
        outputs = model(x) if kind != "packed" else model.rnn(PackedSequence(model.embed(x).flatten(0, 1), sizes))[1:]
        return *outputs, *torch.autograd.grad(loss_of(outputs), list(model.embed.parameters()))

    graph, x = make_fx(step)(draw(2, 3)), draw(2, 3)
    assert_close(graph(x), step(x))
