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
