"""Heads that run side by side."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import ostinato
from ostinato.engine.choice import Choice
from ostinato.nn import eager, heads
from support.user_cells import CellCase, CellTrial

CASES = [
    CellCase("GRU", heads=3, layout="both", reverse=True, batch_first=True),
    CellCase("peephole_lstm", heads=2, layout="packed", initial_states=False, bias=False),
]


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(heads, "LEAST_UNITS", 1)
    monkeypatch.setattr(eager, "dense_weights", Mock(side_effect=AssertionError("it made the full matrix")))
    heads.by_heads.cache_clear()
    yield
    heads.by_heads.cache_clear()


@pytest.mark.interpreter
@pytest.mark.parametrize("case", CASES, ids=str)
def test_in_the_interpreter(at_any_size, case):
    CellTrial(case).check(Choice("persistent"))


@pytest.mark.interpreter
def test_unbatched_input_and_second_derivatives(at_any_size, monkeypatch):
    layer, x = ostinato.RNN(3, 4, heads=2), torch.randn(3, 3, requires_grad=True)

    def results():
        y, h = layer(x, torch.ones(1, 4))
        (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return y, h, torch.autograd.grad(dx.square().sum(), list(layer.parameters()))

    with ostinato.algorithm("persistent"):
        got = results()
    monkeypatch.undo()
    torch.testing.assert_close(got, results())


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_the_gpu(at_any_size, case):
    CellTrial(replace(case, hidden_size=384, heads=6, batch=19, steps=11, device="cuda")).check(Choice())


@pytest.mark.interpreter
def test_an_export_and_a_count_of_flops_have_the_full_matrix(monkeypatch):
    layer, x = ostinato.RNN(3, 4, heads=2), torch.randn(3, 2, 3)
    monkeypatch.setattr(heads, "LEAST_UNITS", 1)
    heads.by_heads.cache_clear()
    with ostinato.algorithm("persistent"), torch.no_grad():
        assert "hidden size 2" in str(ostinato.explain(layer, x))
        want, program = layer(x), torch.export.export(layer, (x,))
        with FlopCounterMode(display=False) as counter:
            layer(x)
    heads.by_heads.cache_clear()
    assert counter.get_total_flops() == 2 * (3 * 2) * 4 * (3 + 4)
    torch.testing.assert_close(ostinato.decompose(program).module()(x), want)
