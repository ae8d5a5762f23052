"""What a step's Python may do, and that no change to it goes unseen."""

import itertools
import random
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import ostinato
from ostinato.scan import compiler
from steps import unrolled
from support.scans import Inline, Tanh, check, masks, outcome

GLOBAL = {"gain": 1.0}


def tensors(steps=4, batch=3, width=6):
    torch.manual_seed(0)
    return [
        torch.randn(*shape, dtype=torch.float64, requires_grad=True)
        for shape in ((steps, batch, width), (batch, width))
    ]


def inline(function, **attributes):
    """Of a function that returns the new state, which is the output too."""
    torch.manual_seed(0)
    return Inline(lambda *arguments: (function(*arguments),) * 2, linear=nn.Linear(6, 6), **attributes).double()


def assert_equals_loop(scan, algorithm="simd"):
    xs, h = tensors()
    assert ostinato.explain(scan, xs, h).algorithm == algorithm
    want = outcome(lambda *own: unrolled(scan.step, *own), scan.step, xs, h)
    torch.testing.assert_close(outcome(scan, scan.step, xs, h), want, rtol=1e-11, atol=1e-11)


class Rounded(torch.autograd.Function):
    steepness = 1.0

    @staticmethod
    def forward(ctx, x, width):
        ctx.save_for_backward(x)
        ctx.width = width
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        gradient[ctx.saved_tensors[0].abs() > ctx.width] = 0
        return gradient * Rounded.steepness, None


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-0.1, 0.1))


class Squashed(Tanh):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1.1 - ctx.saved_tensors[0] ** 2)


def changeable(self, x, h):
    h = self.activation(self.linear(h) * self.gain * GLOBAL["gain"] + Rounded.apply(x + h, self.width))
    return h * 2 if self.flag else h / 2 if self.training else h


CHANGES = {
    "a number": lambda step, patch: setattr(step, "gain", 0.5),
    "a global": lambda step, patch: patch.setitem(GLOBAL, "gain", 3.0),
    "a buffer that Python reads": lambda step, patch: step.flag.fill_(True),
    "the mode": lambda step, patch: step.eval(),
    "a submodule": lambda step, patch: setattr(step, "activation", nn.Sigmoid()),
    "a weight's data": lambda step, patch: step.linear.weight.data.mul_(2),
    "a weight": lambda step, patch: setattr(step.linear, "weight", nn.Parameter(torch.eye(6).double())),
    "a frozen weight": lambda step, patch: step.linear.weight.requires_grad_(False),
    "a parametrization": lambda step, patch: parametrizations.weight_norm(step.linear),
    "pruning": lambda step, patch: prune.l1_unstructured(step.linear, "weight", 0.5),
    "what only backward gets": lambda step, patch: setattr(step, "width", 0.3),
    "what only backward reads": lambda step, patch: patch.setattr(Rounded, "steepness", 4.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_step_is_followed(change, monkeypatch):
    scan = ostinato.Scan(inline(changeable, gain=1.0, width=1.0, flag=torch.tensor(False), activation=nn.Tanh()))
    assert_equals_loop(scan)
    CHANGES[change](scan.step, monkeypatch)
    assert_equals_loop(scan)


def test_a_step_is_traced_once_for_any_length_and_weights(monkeypatch):
    scan, (xs, h) = ostinato.Scan(inline(lambda self, x, h: self.linear(h + x).tanh())), tensors()
    scan(xs, h)
    monkeypatch.setattr(compiler, "trace", lambda *arguments: pytest.fail("it was traced again"))
    weights = {name: own * 2 for name, own in scan.named_parameters()}
    got = torch.func.functional_call(scan, weights, (xs[:2], h))
    want = unrolled(lambda x, h: (F.linear(h + x, *weights.values()).tanh(),) * 2, xs[:2], h)
    torch.testing.assert_close(got, want)


def test_a_number_that_keeps_changing_stops_being_compiled():
    scan, (xs, h) = ostinato.Scan(inline(lambda self, x, h: h * self.gain + x, gain=0.0)), tensors()
    for turn in range(compiler.MAX_TRACES + 1):
        scan.step.gain = turn / 10
        explanation = ostinato.explain(scan, xs, h)
    assert "keep a number that changes in a buffer" in explanation.reason
    assert_equals_loop(scan, "loop")


def test_a_loop_is_not_rehearsed_again_until_explain_finds_its_obstacle_gone():
    scan = ostinato.Scan(inline(lambda self, x, h: self.mix(h) + x, mix=partial(torch.cumsum, dim=1)))
    scan(*tensors())
    with patch.object(compiler, "_rehearsed", side_effect=AssertionError):
        scan(*tensors())
    scan.step.mix = torch.tanh
    assert_equals_loop(scan)


def filled(self, x, h):
    total = torch.zeros(h.shape, dtype=h.dtype)
    total += self.linear(h)
    with torch.no_grad():
        gate = x.sigmoid() * h
    return total.mul_(gate).masked_fill_(x > 1, torch.tensor(0.5)).relu_() + x.data


SPELLINGS = {
    "in place, no_grad and data": inline(filled),
    "GRUCell": inline(lambda self, x, h: self.cell(x, h), cell=nn.GRUCell(6, 6)),
    "RNNCell": inline(lambda self, x, h: self.cell(x, h), cell=nn.RNNCell(6, 6, False, "relu")),
    "our own cell": inline(lambda self, x, h: self.cell(x, h), cell=ostinato.GRUCell(6, 6)),
    "a layer for one step": inline(lambda self, x, h: self.rnn(x[None], h[None])[1][0], rnn=ostinato.GRU(6, 6)),
    "a stack for one step": inline(
        lambda self, x, h: self.rnn(x[:, None], (torch.stack([h, -h]), torch.stack([h, x])))[0][:, 0],
        rnn=nn.LSTM(6, 6, 2, batch_first=True),
    ),
    "GroupNorm": inline(lambda self, x, h: self.norm(self.linear(h) + x), norm=nn.GroupNorm(2, 6)),
    "a gate for each Linear": inline(
        lambda self, x, h: (self.a(x) + self.linear(h)).sigmoid() * (self.b(x) + self.c(h)).tanh(),
        **{name: nn.Linear(6, 6) for name in "abc"},
    ),
    "glu": inline(lambda self, x, h: F.glu(torch.cat([self.linear(h), x], 1))),
    "normalize and std": inline(lambda self, x, h: F.normalize(h + x) + h.std(1, keepdim=True)),
    "matrix times vector": inline(lambda self, x, h: x * (h @ self.linear.bias).sin()[:, None]),
    "angles far from zero": inline(lambda self, x, h: (h + 2e4 * x.detach().round()).cos() + (h / 3).tan().floor()),
    "a Function on the weights": inline(lambda self, x, h: (h @ Rounded.apply(self.linear.weight * 3, 1.0) + x).tanh()),
    "anything off the cycle": inline(
        lambda self, x, h: h.tanh() + x.cumsum(1).sort(1)[0].softmax(0)[:, [0, 1, 1, 3, 4, 5]]
    ),
    "BatchNorm in eval": inline(
        lambda self, x, h: self.norm(self.linear(h)).tanh() + self.norm(x), norm=nn.BatchNorm1d(6).eval()
    ),
    "a Function that saves its result": inline(lambda self, x, h: Squashed.apply(h + x)),
    "roll, pad and repeat": inline(
        lambda self, x, h: h.roll(1, 1).tanh() + F.pad(h[:, 2:], (1, 1)) * x * h[:, :3].repeat(1, 2)
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_reaches_the_kernels(name):
    assert_equals_loop(ostinato.Scan(SPELLINGS[name]))


def test_a_constant_of_the_sequence_gets_its_gradient_across_resets():
    def step(self, x, state):
        h = (self.a(x) + self.b(state[0])).tanh() * state[1]
        return (h, h.exp()), (h, state[1])

    xs, h = tensors(5)
    explanation = check(Inline(step, a=nn.Linear(6, 6), b=nn.Linear(6, 6)), xs, (h, h + 1), **masks(5, 3))
    assert "as a layer" in str(explanation)


def overwrites_a_part(self, x, h):
    new = h + x
    new[:, :2] = 0
    return new


OBSTACLES = {
    "Python depends on the data": inline(lambda self, x, h: x + h if h.sum() > 0 else x - h),
    "as with `if` or `item`": inline(lambda self, x, h: x + h / h.abs().max().item()),
    "depends on the data": inline(lambda self, x, h: x + h[h > 0].mean()),
    "mixes the sequences": inline(lambda self, x, h: x + torch.cat([h[:1], h[2:], h[1:2]])),
    "mixes the": inline(lambda self, x, h: x + h.softmax(0)),
    "aten.cumsum lies on the cycle": inline(lambda self, x, h: x + h.cumsum(1)),
    "both factors": inline(lambda self, x, h: h @ (x.T @ x) / 9),
    "Clipped does not scale its gradient": inline(lambda self, x, h: Clipped.apply(h + x)),
    "Clipped does not": inline(lambda self, x, h: h @ Clipped.apply(self.linear.weight) + x),
    "changed in place through a view": inline(overwrites_a_part),
    "register_hook": inline(lambda self, x, h: ((new := h + x).register_hook(lambda own: own * 2), new)[1]),
    "writes to a tensor from outside": inline(lambda self, x, h: self.norm(h + x), norm=nn.BatchNorm1d(6)),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_an_obstacle_is_named_with_its_line(reason):
    scan = ostinato.Scan(OBSTACLES[reason])
    assert_equals_loop(scan, "loop")
    assert reason in (found := ostinato.explain(scan, *tensors()).reason)
    assert f'"{__file__}", line' in found


def counting(self, x, h):
    self.count += 1
    return h + x * self.count


def remembering(self, x, h):
    self.memory = self.memory + x
    return h + self.memory


def test_state_in_the_module_runs_as_a_loop_and_tracing_leaves_no_mark():
    xs, h = tensors()
    for make in (
        lambda: inline(counting, count=0),
        lambda: inline(remembering, memory=torch.zeros(3, 6)),
        lambda: inline(lambda self, x, h: (self.log.append(x), h + len(self.log))[1], log=[]),
        lambda: inline(lambda self, x, h: self.norm(h + x) + self.norm.running_mean, norm=nn.BatchNorm1d(6)),
    ):
        never = torch.zeros(4, 3, dtype=torch.bool)
        for options in ({}, {"resets": never}):
            torch.testing.assert_close(ostinato.Scan(make())(xs, h, **options), unrolled(make(), xs, h))


def after(count, x, h):
    """Two trials would take the same branch."""
    return h + x if count < 3 else h - x


def in_a_closure():
    count = 0

    def step(self, x, h):
        nonlocal count
        return after(count := count + 1, x, h)

    return inline(step)


def in_a_global():
    def step(self, x, h):
        GLOBAL["count"] += 1
        return after(GLOBAL["count"], x, h)

    GLOBAL["count"] = 0
    return inline(step)


def in_a_helper():
    def step(self, x, h):
        self.helpers[0].count += 1
        return after(self.helpers[0].count, x, h)

    return inline(step, helpers=(SimpleNamespace(count=0),))


def in_a_class():
    class Counter:
        count = 0

    def step(self, x, h):
        Counter.count += 1
        return after(Counter.count, x, h)

    return inline(step)


def in_an_iterator():
    return inline(lambda self, x, h: after(next(self.counts), x, h), counts=itertools.count())


def in_a_generator(kind):
    return inline(lambda self, x, h: h + x if self.source.random() < 0.9 else h, source=kind(0))


GENERATORS = [
    partial(in_a_generator, own) for own in (random.Random, numpy.random.default_rng, numpy.random.RandomState)
]


@pytest.mark.parametrize("make", [in_a_closure, in_a_global, in_a_helper, in_a_class, in_an_iterator, *GENERATORS])
def test_state_beyond_the_module_runs_as_a_loop(make):
    xs, h = tensors(30)
    torch.testing.assert_close(ostinato.Scan(make())(xs, h), unrolled(make(), xs, h))


def test_a_hard_gumbel_softmax_has_the_loops_draws_and_gradients():
    step, results = inline(lambda self, x, h: F.gumbel_softmax(self.linear(h) + x, 0.7, hard=True)), []
    for run in (ostinato.Scan(step), partial(unrolled, step)):
        with ostinato.algorithm("simd"):
            results.append(outcome(run, step, *tensors()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("source", [random, numpy.random])
def test_python_that_draws_decides_at_every_step(source):
    step, results = inline(lambda self, x, h: h + x if source.random() < 0.9 else h), []
    for run in (ostinato.Scan(step), partial(unrolled, step)):
        source.seed(0)
        results.append(run(*tensors(40)))
    torch.testing.assert_close(*results)


def test_an_attribute_that_is_only_written_gets_the_last_steps_value():
    def step(self, x, h):
        self.gate = (x + h).sigmoid()
        return self.gate * h

    scan, (xs, h) = ostinato.Scan(inline(step)), tensors()
    for _ in range(2):
        with ostinato.algorithm("simd"):
            ys, _ = scan(xs, h)
        torch.testing.assert_close(scan.step.gate, (xs[-1] + ys[-2]).sigmoid())


def test_a_hook_sees_every_step():
    scan, seen = ostinato.Scan(inline(lambda self, x, h: self.linear(h + x))), []
    scan(*tensors())
    scan.step.linear.register_forward_hook(lambda module, arguments, result: seen.append(result))
    ys, _ = scan(*tensors())
    torch.testing.assert_close(torch.stack(seen), ys)


def test_dropout_draws_for_every_step_and_backward_has_the_same_masks():
    scan = ostinato.Scan(inline(lambda self, x, h: self.drop(h * 0 + x), drop=nn.Dropout(0.25)))
    xs, h = torch.ones(50, 8, 6, dtype=torch.float64, requires_grad=True), torch.zeros(8, 6).double()
    with ostinato.algorithm("simd"):
        runs = [(torch.manual_seed(1), scan(xs, h)[0])[1] for _ in range(2)]  # only the first traces
        assert torch.equal(*runs) and not torch.equal(scan(xs, h)[0], runs[0])
        assert torch.equal(scan.eval()(xs, h)[0], xs)
    assert runs[0].unique().tolist() == [0, 4 / 3]
    assert 0.2 < (runs[0] == 0).double().mean() < 0.3 and len(runs[0].unique(dim=0)) == 50
    assert torch.equal(torch.autograd.grad(runs[0].sum(), xs)[0], runs[0])
