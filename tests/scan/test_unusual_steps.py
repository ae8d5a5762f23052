"""Steps that keep things in attributes, write in place, or are otherwise not written as the examples are."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import ostinato
from steps import unrolled
from support.scans import Inline, masks, outcome, reference


def tensors():
    torch.manual_seed(0)
    return [torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in ((4, 3, 6), (3, 6))]


def assert_equals_loop(step, xs, h):
    twin = copy.deepcopy(step)
    want = outcome(lambda *own: unrolled(twin, *own), twin, xs, h)
    torch.testing.assert_close(outcome(ostinato.Scan(step), step, xs, h), want)


def starts_lazily(self, x, h):
    self.kept = x if self.kept is None else self.kept / 2 + x
    return h, (h + self.kept).tanh()


def delays(self, x, h):
    y, self.kept = self.kept, x
    return y, (h + x).tanh()


@pytest.mark.parametrize(("function", "kept"), [(starts_lazily, None), (delays, torch.zeros(3, 6).double())])
def test_a_step_reads_what_the_one_before_left_in_an_attribute(function, kept):
    assert_equals_loop(Inline(function, kept=kept), *tensors())


def test_a_mask_that_the_first_step_draws_serves_all_steps():
    def locked_dropout(self, x, h):
        if self.mask is None:
            self.mask = torch.empty_like(x).bernoulli_(0.5)
        return x * self.mask, h + x

    scan, (xs, h) = ostinato.Scan(Inline(locked_dropout)), tensors()
    for _ in range(12):
        scan.step.mask = None
        torch.testing.assert_close(scan(xs, h)[0], xs * scan.step.mask)
    with ostinato.algorithm("simd"):  # once it is there
        torch.testing.assert_close(scan(xs, h)[0], xs * scan.step.mask)


def test_a_cached_parametrization_keeps_its_values():
    class Skew(nn.Module):
        def forward(self, weight):
            return weight - weight.T + torch.eye(6)

    step = Inline(lambda self, x, h: (h, (self.linear(h) + x).tanh()), linear=nn.Linear(6, 6).double())
    parametrize.register_parametrization(step.linear, "weight", Skew())
    scan, arguments, weight = ostinato.Scan(step), tensors(), step.linear.weight
    want = outcome(scan, step, *arguments)
    with parametrize.cached():
        scan(*arguments)
        torch.testing.assert_close(step.linear.weight, weight)
        torch.testing.assert_close(outcome(scan, step, *arguments), want)


@pytest.mark.parametrize("options", [{"resets": torch.ones(4, 3, dtype=torch.bool)}, {"lengths": [4, 2, 1]}])
@pytest.mark.parametrize(
    ("function", "state"),
    [
        (lambda self, x, h: (x, x if h is None else h + x), None),
        (lambda self, x, count: (x * count, count + 1), 0),
        (lambda self, x, state: (x, vars(state).update(h=state.h + x) or state), SimpleNamespace(h=0)),
    ],
)
def test_a_state_that_masks_cannot_reach_is_refused(function, state, options):
    with pytest.raises(ValueError, match="must be a tensor from the start"):
        ostinato.Scan(Inline(function))(tensors()[0], state, **options)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["lengths", "resets"])
def test_masks_hold_for_a_state_that_is_written_in_place(name, mode):
    step = Inline(lambda self, x, state: (2 * state[0].add_(x * state[1]), state))
    twin = Inline(lambda self, x, state: (2 * (h := state[0] + x * state[1]), (h, state[1])))
    (xs, h), options = tensors(), {name: masks(4, 3)[name]}
    with mode():
        gain = h + 1
        got = ostinato.Scan(step)(xs, (h.clone(), gain), **options)
        torch.testing.assert_close(got, reference(twin, xs, (h, gain), **options))
    assert got[1][1] is gain


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_a_lazy_module_is_initialised_under_resets():
    layers = nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d()).double()
    scan = ostinato.Scan(Inline(lambda self, x, h: (h, self.layers(h) + x), layers=layers))
    scan(*tensors(), resets=masks(4, 3)["resets"])
    assert (layers[0].in_features, layers[1].num_features) == (6, 6)


def test_each_output_has_its_own_memory():
    def function(self, x, h):
        self.last = h = (x + h).tanh()
        return (h, h, h.view(3, 2, 3)), h

    with torch.no_grad(), ostinato.algorithm("simd"):
        ys, h = ostinato.Scan(step := Inline(function))(*tensors())
    assert len({own.untyped_storage().data_ptr() for own in (*ys, h, step.last)}) == 5


def test_large_integers_in_an_output_are_exact():
    step = Inline(lambda self, ids, h: (torch.where(h > 0, ids, -1), h.tanh()))
    assert_equals_loop(step, torch.randint(2**24, 2**40, (4, 3, 6)), tensors()[1].float())


def test_operations_that_differ_over_all_steps_at_once():
    xs, h = tensors()
    assert_equals_loop(Inline(lambda self, x, h: (h.masked_fill(x > 0, h.mean()), (h + x).tanh())), xs, h)
    table = nn.Embedding(3, 6, scale_grad_by_freq=True).double()
    step = Inline(lambda self, x, h: (h, (h + self.table(x)).tanh()), table=table)
    assert_equals_loop(step, torch.randint(3, (4, 3)), h)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.tanh())
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0] ** 2)


@pytest.mark.parametrize("first", [Sine, Tanh])
@pytest.mark.parametrize("has_product", [False, True])
def test_second_derivatives_pass_through_a_functions_backward(first, has_product):
    def function(self, x, h):
        h = Tanh.apply(first.apply(self.linear(h) + first.apply(x).cumsum(-1)))
        return first.apply(h.cumsum(-1)), h

    def slopes(run):
        return lambda *own: torch.autograd.grad(run(*own)[0].square().sum(), own, create_graph=True)

    step, arguments = Inline(function, linear=nn.Linear(6, 6).double() if has_product else nn.Identity()), tensors()
    with ostinato.algorithm("simd"):
        got = outcome(slopes(ostinato.Scan(step)), step, *arguments)
    torch.testing.assert_close(got, outcome(slopes(lambda *own: unrolled(step, *own)), step, *arguments))
