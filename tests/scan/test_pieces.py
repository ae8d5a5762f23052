"""`Scan` under `ostinato.recompute`."""

import pytest
import torch
from torch.nn.functional import dropout

import ostinato
from ostinato.cli.bench.timing import peak_memory
from support.scans import Inline, check, example, masks


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", ["MinGRU", "ChoGRU", "PlainLSTM", "WorldModel"])
def test_equals_the_loop(name, reverse):
    with ostinato.recompute(interval=2):
        check(*example(name, steps=9, batch=5), reverse=reverse, **masks(9, 5))


def test_padding_past_every_sequence_leaves_the_gradients_finite():
    step = Inline(lambda self, x, h: ((h := h * self.decay + self.decay * x.log()), h))
    step.decay = torch.nn.Parameter(torch.rand(4))
    with ostinato.recompute(interval=2):
        check(step, torch.rand(9, 2, 4) + 1, torch.rand(2, 4), lengths=torch.tensor([3, 1]))


def test_random_values_are_those_outside_the_block():
    step = Inline(lambda self, x, h: (dropout(h := (h / 2 + dropout(x) + torch.randn_like(x)).tanh()), h))
    scan, xs = ostinato.Scan(step), torch.ones(9, 3, 8, requires_grad=True)

    def run():
        torch.manual_seed(0)
        with ostinato.algorithm("simd"):
            ys, _ = scan(xs, torch.zeros(3, 8))
        return ys, torch.autograd.grad(ys.sum(), xs)

    torch.testing.assert_close(ostinato.recompute(interval=2)(run)(), run())


@pytest.mark.parametrize("name", ["MinGRU", "PlainLSTM"])
def test_backward_differentiates_the_parameters_that_forward_used(name):
    step, xs, state = example(name, steps=9)
    scan = ostinato.Scan(step.requires_grad_(False))
    want = torch.autograd.grad(scan(xs.requires_grad_(), state)[0].sum(), xs)
    with ostinato.recompute(interval=2):
        loss = scan(xs, state)[0].sum()
        assert ostinato.explain(scan, xs, state).reason.endswith("in 5 pieces, at an interval of 2")
    for parameter in step.requires_grad_().parameters():
        parameter.data = torch.randn_like(parameter)
    torch.testing.assert_close(torch.autograd.grad(loss, xs), want)


@pytest.mark.parametrize("lengths", [None, [100] * 8], ids=["full", "short"])
def test_needs_less_than_half_the_memory(lengths):
    step, xs, state = example("NormLSTM", 32, 600, 8)
    scan = ostinato.Scan(step)

    def train():
        torch.autograd.grad(scan(xs, state, lengths=lengths)[0].sum(), [*step.parameters()])

    usual = peak_memory(train, "cpu")
    with ostinato.recompute(interval=50):
        assert peak_memory(train, "cpu") < usual / 2
