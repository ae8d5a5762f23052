"""A batch whose lengths are all 0, as in the last chunks of a padded batch that is cut in time."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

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


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ["persistent", "loop"])
def test_a_cuda_graph_follows_lengths_that_fall_to_zero(algorithm):
    scan, lengths = ostinato.Scan(step_with_infinite_slopes()).cuda(), torch.tensor([5, 2], device="cuda")
    xs, state = torch.rand(5, 2, 4, device="cuda") + 1, tuple(torch.rand(2, 2, 4, device="cuda"))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def gradient():
        with ostinato.algorithm(algorithm):
            return torch.autograd.grad(scan(xs, state, lengths=lengths)[0].sum(), scan.step.decay)[0]

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        wanted = gradient()
        with torch.cuda.graph(graph, stream=stream):
            got = gradient()
    for expected in (wanted, torch.zeros_like(wanted)):
        graph.replay()
        torch.testing.assert_close(got, expected)
        lengths.zero_()


@pytest.mark.parametrize("lengths", [[0, 0], [3, 1]])
@pytest.mark.parametrize("is_counted", [False, True])
@pytest.mark.parametrize("options", [{"sparse": True}, {"max_norm": 1.0}], ids=str)
def test_an_embedding_keeps_its_sparse_gradient_and_its_norm(options, is_counted, lengths):
    step = Inline(lambda self, x, h: (h + self.table(x),) * 2, table=torch.nn.Embedding(1, 4, **options))
    weight, xs = torch.nn.init.constant_(step.table.weight, 2), torch.zeros(3, 2, dtype=torch.int64)
    with FlopCounterMode(display=False) if is_counted else nullcontext():
        ostinato.Scan(step)(xs, torch.zeros(2, 4), lengths=lengths)[0].sum().backward()
    torch.testing.assert_close(weight.grad.to_dense(), torch.full((1, 4), 7.0 * any(lengths)))
    torch.testing.assert_close(weight.detach(), torch.full((1, 4), 0.5 if "max_norm" in options else 2.0))


def test_a_functional_embedding_keeps_its_sparse_gradient():
    weight, xs = torch.rand(1, 4, requires_grad=True), torch.zeros(3, 2, dtype=torch.int64)
    step = Inline(lambda self, x, h: (h + torch.nn.functional.embedding(x, weight, sparse=True),) * 2)
    with ostinato.algorithm("simd"):
        ostinato.Scan(step)(xs, torch.zeros(2, 4), lengths=[0, 0])[0].sum().backward()
    assert weight.grad.is_sparse
    assert not weight.grad.to_dense().any()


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
