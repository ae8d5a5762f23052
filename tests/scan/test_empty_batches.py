"""A batch whose lengths are all 0, as in the last chunks of a padded batch that is cut in time."""

import pytest
import torch

import ostinato
from support.scans import Inline, check


def step_with_infinite_slopes():
    """They are infinite at a zero input, for the parameter and for both parts of the state."""

    def function(self, x, state):
        h, scale = state
        return (h := (h * self.decay + scale) * x.log()), (h, scale)

    return Inline(function, decay=torch.nn.Parameter(torch.rand(4)))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("algorithm", ["simd", "loop"])
def test_only_the_initial_state_gets_a_gradient(algorithm, reverse):
    xs, state, lengths = torch.rand(5, 2, 4) + 1, tuple(torch.rand(2, 2, 4)), torch.tensor([0, 0])
    check(step_with_infinite_slopes(), xs, state, algorithm=algorithm, reverse=reverse, lengths=lengths)


@pytest.mark.parametrize("algorithm", ["simd", "loop"])
def test_backward_from_the_outputs_gives_the_parameters_zeros(algorithm):
    step = step_with_infinite_slopes()
    with ostinato.algorithm(algorithm):
        ys, _ = ostinato.Scan(step)(torch.zeros(5, 2, 4), tuple(torch.rand(2, 2, 4)), lengths=[0, 0])
    ys.sum().backward()
    assert torch.equal(step.decay.grad, torch.zeros(4))


class Padded(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scan = ostinato.Scan(step_with_infinite_slopes())

    def forward(self, xs, h, scale, lengths):
        ys, (h, _) = self.scan(xs, (h, scale), lengths=lengths)
        return ys.sum() + h.sum()


def test_an_empty_sample_has_zero_gradients_among_per_sample_gradients():
    model, xs, (h, scale) = Padded(), torch.rand(2, 5, 1, 4) + 1, torch.rand(2, 2, 1, 4)
    arguments, weights = (xs, h, scale, torch.tensor([[3], [0]])), dict(model.named_parameters())
    loss = torch.func.grad(lambda weights, *own: torch.func.functional_call(model, weights, own))
    (got,) = torch.vmap(loss, (None, 0, 0, 0, 0))(weights, *arguments).values()
    (want,) = torch.autograd.grad(model(*(own[0] for own in arguments)), model.scan.step.decay)
    torch.testing.assert_close(got, torch.stack([want, torch.zeros(4)]))


@pytest.mark.parametrize("lengths", [[0, 0], [3, 0]])
@pytest.mark.parametrize("place", ["closure", "attribute"])
def test_a_trainable_tensor_that_is_no_parameter_has_its_gradient_under_a_transform(place, lengths):
    xs, h, decay, lengths = torch.rand(5, 2, 4) + 1, torch.rand(2, 4), torch.rand(4), torch.tensor(lengths)

    def loss(decay):
        steps = {
            "closure": Inline(lambda self, x, h: (h * decay * x.log(),) * 2),
            "attribute": Inline(lambda self, x, h: (h * self.decays[0] * x.log(),) * 2, decays=(decay,)),
        }
        return sum(own.sum() for own in ostinato.Scan(steps[place])(xs, h, lengths=lengths))

    want = torch.autograd.grad(loss(decay.requires_grad_()), decay)[0] if lengths.any() else torch.zeros(4)
    torch.testing.assert_close(torch.func.grad(loss)(decay.detach()), want)


def test_a_trainable_tensor_that_the_step_adds_to_keeps_the_sum_under_a_transform():
    xs, h = torch.rand(3, 2, 4), torch.rand(2, 4)

    def loss(start):
        total = start.clone()
        step = Inline(lambda self, x, h: (total.add_(x * start) * 1, h + x))
        ostinato.Scan(step)(xs, h, lengths=torch.tensor([3, 3]))
        return total.sum()

    torch.testing.assert_close(torch.func.grad(loss)(h), 1 + xs.sum(0))


RECORDERS = {
    "traced": torch.jit.trace,
    "exported": lambda model, arguments: torch.export.export(model, arguments).module(),
    "strict": lambda model, arguments: torch.export.export(model, arguments, strict=True).module(),
    "any length": lambda model, arguments: torch.export.export(
        model, arguments, dynamic_shapes=({0: torch.export.Dim.DYNAMIC}, None, None, None)
    ).module(),
}


@pytest.mark.parametrize("lengths", [[0, 0], [3, 0]])
@pytest.mark.parametrize("name", RECORDERS)
def test_a_recorded_program_has_the_eager_gradients(name, lengths):
    model, xs, h, scale = Padded(), torch.rand(5, 2, 4) + 1, torch.rand(2, 4), torch.rand(2, 4)
    recorded = RECORDERS[name](model, (xs, h, scale, torch.tensor([5, 2])))
    arguments = xs, h.requires_grad_(), scale.requires_grad_(), torch.tensor(lengths)
    got, want = (torch.autograd.grad(own(*arguments), [h, scale, *own.parameters()]) for own in (recorded, model))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("name", ["traced", "exported"])
def test_recording_leaves_flat_tied_and_parametrized_weights_as_they_were(name):
    def function(self, x, state):
        h = self.gru(self.second(self.normed(self.first(x)))[None], state[0][None])[0][0]
        return h, (h, state[1])

    first, second, normed = (torch.nn.Linear(4, 4) for _ in range(3))
    second.weight, model = first.weight, Padded()
    parts = {"first": first, "second": second, "normed": torch.nn.utils.parametrizations.weight_norm(normed)}
    model.scan = ostinato.Scan(Inline(function, gru=torch.nn.GRU(4, 4), **parts))
    arguments, parameters = (torch.rand(3, 2, 4), *torch.rand(2, 2, 4), torch.tensor([3, 1])), [*model.parameters()]
    want = torch.autograd.grad(model(*arguments), parameters)
    recorded = RECORDERS[name](model, arguments)
    for own in (recorded, model):
        torch.testing.assert_close(torch.autograd.grad(own(*arguments), parameters), want)
