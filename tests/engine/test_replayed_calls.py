"""Calls that come often are replayed, which must change nothing."""

from unittest import mock

import pytest
import torch

import ostinato
from ostinato.backends import replay
from ostinato.engine import schedule
from ostinato.engine.choice import Choice, chosen
from support.cases import Case, Trial
from support.standard import DEVICE

USES = ("training", "eval mode", "states only", "retained graph", "frozen input", "sampling", "inference")


def without_replays(monkeypatch, calls):
    with monkeypatch.context() as patch:
        patch.setattr(replay.Replays, "run", lambda self, function, *arguments, kind: function(*arguments))
        return calls()


def refuse_plain_runs(monkeypatch):
    monkeypatch.setattr(replay, "RUNS_BEFORE_RECORDING", -1)
    monkeypatch.setattr(replay, "Recorder", lambda: pytest.fail("the call was not replayed"))


@pytest.mark.parametrize("choice", [Choice("stepwise"), Choice("persistent", chunks=2)], ids=["stepwise", "overlapped"])
def test_one_shape_used_in_many_ways(monkeypatch, choice):
    """These calls share their plans, and so each meets the replays of the others."""
    module = ostinato.RNN(3, 5, 2, dropout=0.5, device=DEVICE)

    def call(use, seed):
        torch.manual_seed(seed)
        x = torch.randn(2, 3, 3, device=DEVICE, requires_grad=use != "frozen input")
        module.train(use not in ("eval mode", "inference"))
        with chosen(choice), torch.set_grad_enabled(use not in ("sampling", "inference")):
            y, h = module(x)
        if not y.requires_grad:
            return y, h
        loss = (h if use == "states only" else y).square().sum()
        leaves = [leaf for leaf in (x, *module.parameters()) if leaf.requires_grad]
        return y, h, torch.autograd.grad(loss, leaves, retain_graph=use == "retained graph")

    plain = without_replays(monkeypatch, lambda: [call(use, seed=1) for use in USES])
    monkeypatch.setattr(replay, "RUNS_BEFORE_RECORDING", 0)
    monkeypatch.setattr(replay, "MAX_REPLAYS", 2 * len(USES))
    for use in USES:
        call(use, seed=0)
    refuse_plain_runs(monkeypatch)
    torch.testing.assert_close([call(use, seed=1) for use in USES], plain, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("steps", "hidden_size"), [(1, 75), (9, 137), (9, 13)])
def test_replayed_calls_equal_plain_ones(monkeypatch, steps, hidden_size):
    module = ostinato.LSTM(21, hidden_size, 2, bidirectional=True, device="cuda")

    def call(seed):
        torch.manual_seed(seed)
        module.reset_parameters()
        x = torch.randn(steps, 19, 21, device="cuda", requires_grad=True)
        h = torch.randn(4, 19, hidden_size, device="cuda", requires_grad=True)
        c = h if seed < 5 else torch.randn_like(h).requires_grad_()
        lengths = torch.randint(steps + 1, (19,), device="cuda")
        with torch.cuda.stream(torch.cuda.Stream() if seed % 2 else None):
            torch.cuda.synchronize()
            y, states = module(x, (h, c), lengths=lengths)
            gradients = torch.autograd.grad(y.square().sum() + states[1].sum(), [x, h, c, *module.parameters()])
            torch.cuda.synchronize()
        return y, *states, *gradients

    plain = without_replays(monkeypatch, lambda: [call(seed) for seed in range(8)])
    replayed = [call(seed) for seed in range(5)]
    refuse_plain_runs(monkeypatch)
    replayed += [call(seed) for seed in range(5, 8)]
    torch.testing.assert_close(replayed, plain, rtol=0, atol=0)


@pytest.mark.parametrize(("steps", "is_recorded"), [(4, True), (7, False)])
def test_a_call_with_too_many_launches_for_a_replay_is_never_recorded(steps, is_recorded, monkeypatch):
    """Finding that out by recording would cost as much as twenty calls."""
    monkeypatch.setattr(schedule, "MAX_LINES", 12)
    choice = Choice("stepwise", False, lambda problem, plan: plan.method == "library")  # new, so nothing is cached
    trial = Trial(Case("tanh", hidden_size=4, steps=steps, device=DEVICE))
    with mock.patch.object(replay, "Recorder", wraps=replay.Recorder) as recorder:
        for _ in range(replay.RUNS_BEFORE_RECORDING + 1):
            trial.run(choice)
    assert recorder.call_count == 2 * is_recorded


def test_packed_calls_are_recorded_only_if_their_lengths_repeat():
    choice = Choice("stepwise", False, lambda problem, plan: True)
    trials = [Trial(Case("tanh", steps=2, layout="packed", lengths=(2, 1, last), device=DEVICE)) for last in (1, 2)]
    with mock.patch.object(replay, "Recorder", wraps=replay.Recorder) as recorder:
        for trial in trials * replay.RUNS_BEFORE_RECORDING:
            trial.run(choice)
        assert not recorder.called
        for _ in range(replay.RUNS_BEFORE_RECORDING):
            trial.run(choice)
    assert recorder.call_count == 2
