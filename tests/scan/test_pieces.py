"""`Scan` under `ostinato.recompute`."""

import pytest
import torch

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


def test_backward_draws_the_masks_of_forward():
    step = Inline(lambda self, x, h: (own := torch.nn.functional.dropout(x), h / 2 + own))
    xs = torch.ones(9, 3, 8, requires_grad=True)
    with ostinato.recompute(interval=2), ostinato.algorithm("simd"):
        ys, _ = ostinato.Scan(step)(xs, torch.zeros(3, 8))
    assert torch.equal(torch.autograd.grad(ys.sum(), xs)[0], ys) and not torch.equal(ys[:2], ys[2:4])


def test_needs_less_than_half_the_memory():
    step, xs, state = example("NormLSTM", 32, 600, 8)
    scan = ostinato.Scan(step)

    def train():
        torch.autograd.grad(scan(xs, state)[0].sum(), [*step.parameters()])

    usual = peak_memory(train, "cpu")
    with ostinato.recompute(interval=50):
        assert peak_memory(train, "cpu") < usual / 2
