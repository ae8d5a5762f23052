"""Overlapping the layers of a stack."""

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence

import ostinato
from ostinato.backends.triton.backend import TritonBackend
from ostinato.engine.choice import Choice, chosen
from ostinato.engine.routing import Route
from ostinato.engine.schedule import Schedule
from ostinato.spec.options import network_for
from support.cases import Case, Trial
from support.variants import DEVICES


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("algorithm", "case"),
    [
        ("persistent", Case("gru", layers=3, layout="both", batch_first=True, dropout=0.3)),
        (
            "persistent",
            Case("tanh", layers=3, layout="packed", trains=False, initial_states=False, dtype=torch.float16),
        ),
        ("stepwise", Case(layers=2, steps=3, proj_size=5, input_size=16, skip_input=True, gradients="states")),
    ],
    ids=str,
)
def test_overlapped_layers_match_the_oracle(algorithm, case):
    trial, choice = Trial(case), Choice(algorithm, chunks=2)
    given = [*trial.leaves.values(), *trial.cotangents.values()]
    before = [tensor.detach().clone() for tensor in given]
    trial.check(choice)
    torch.testing.assert_close(given, before, rtol=0, atol=0, equal_nan=True)  # rounds overwrite their states
    assert trial.explain(choice).reason.count("the layers overlap in 2 chunks") == 1 + case.trains


def chunks(steps=4000, batch=8, layout="dense", algorithm="auto", **options):
    network = network_for("LSTM", 40, 100, **{"num_layers": 3} | options)
    facts = (layout, True, Route(TritonBackend(DEVICES["sm_90"]), ""), Choice(algorithm), None)
    stack = Schedule(network, torch.float32, "tf32", steps, batch, *facts)
    return stack.forward.chunks, stack.backward.chunks


def test_a_long_narrow_stack_overlaps():
    assert min(chunks()) > 2


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 20},
        {"batch": 4000},
        {"algorithm": "persistent"},
        {"num_layers": 1},
        {"bidirectional": True},
        {"reverse": True},
        {"zoneout": 0.1},
        {"all_states": True},
    ],
    ids=str,
)
def test_other_stacks_run_a_layer_at_a_time(options):
    assert chunks(**options) == (0, 0)


@pytest.mark.interpreter
def test_vmap_over_an_overlapped_packed_stack():
    module, data = ostinato.RNN(3, 5, 2), torch.randn(2, 6, 3)

    def run(choice):
        with chosen(choice), torch.no_grad():
            return torch.vmap(lambda own: module(PackedSequence(own, torch.tensor([3, 2, 1])))[0].data)(data)

    torch.testing.assert_close(run(Choice("persistent", chunks=2)), run(Choice("loop")))
