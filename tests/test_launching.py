"""What the host does around a launch, against a pretended driver whose kernels compute nothing."""

from itertools import count
from types import SimpleNamespace

import pytest
import torch

import ostinato
from facts import H200
from ostinato.engine import run
from ostinato.engine.routing import Route
from ostinato.errors import NotResidentError
from ostinato.kernels import launch
from ostinato.nn import serving
from ostinato.tape import RUNS_BEFORE_RECORDING

SERIAL_NUMBERS = count(1)


def structure(arguments):
    """Of nested tuples, named or not."""
    return tuple(map(structure, arguments)) if isinstance(arguments, tuple) else arguments is None


@pytest.fixture
def driver(monkeypatch):
    """It refuses the scans for which `refuses(parts)` holds. Its device is new, so no plan or kernel is cached."""
    device = H200._replace(shared_bytes=H200.shared_bytes + next(SERIAL_NUMBERS))
    state = SimpleNamespace(refuses=lambda parts: False, refused=[])

    def compile_nothing(kernel, arguments):
        def check(*given):
            assert structure(given[9:-1]) == structure(tuple(arguments))
            if kernel.function.__name__ == "hopper_scan" and state.refuses(kernel.constants.parts):
                state.refused.append(kernel)
                raise RuntimeError(launch.REFUSALS[0])

        return SimpleNamespace(run=check, function=0, packed_metadata=0)

    monkeypatch.setattr(launch.Kernel, "compile", compile_nothing)
    monkeypatch.setattr(launch.Kernel, "_load", lambda kernel, compiled: (compiled, device.processors))
    monkeypatch.setattr(launch, "current_stream", lambda gpu: 0)
    monkeypatch.setattr(serving, "route", lambda *call: Route("kernels", "pretended", device))
    monkeypatch.setattr(run, "precision_of", lambda dtype, where: "tf32")
    return state


def train(module, steps, times=1):
    for _ in range(times):
        module(torch.zeros(steps, 4, module.input_size, requires_grad=True))[0].sum().backward()


def test_arguments_that_differ_only_in_their_nesting_get_their_own_kernels(driver):
    """Two directions of four slots are as many jobs as the eight slots of six overlapping layers."""
    train(ostinato.LSTM(64, 64, bidirectional=True), 1024)
    deep = ostinato.LSTM(64, 64, 6)
    train(deep, 1024)
    assert "backward, the layers overlap" in ostinato.explain(deep, torch.zeros(1024, 4, 64)).reason


@pytest.mark.parametrize("backward", [False, True])
def test_every_length_that_has_a_tape_takes_the_next_plan(driver, backward):
    module, lengths = ostinato.LSTM(64, 256, 2, bidirectional=True), (20, 21)
    for steps in lengths:
        train(module, steps, times=RUNS_BEFORE_RECORDING + 2)
    driver.refuses = lambda parts: parts[0].stage.backward == backward and parts[0].geometry.blocks > 4
    train(module, lengths[0])
    refusals = len(driver.refused)
    train(module, lengths[1])
    assert len(driver.refused) == refusals, "a tape has outlived its plan"
    explanation = ostinato.explain(module, torch.zeros(20, 4, 64))
    assert all(plan.waiting_blocks(2) <= 4 for plan in (explanation.backward if backward else explanation.forward))
    assert refusals > 0


def test_only_smaller_launches_are_tried_after_a_refusal(driver):
    driver.refuses = lambda parts: parts[0].geometry.blocks > 4
    with torch.no_grad():
        ostinato.LSTM(64, 256)(torch.zeros(20, 4, 64))
    blocks = [kernel.constants.parts[0].geometry.blocks for kernel in driver.refused]
    assert blocks
    assert blocks == sorted(set(blocks), reverse=True)


def test_backward_is_not_run_again_if_a_layer_may_have_overwritten_its_record(driver):
    """Another module has made the first layer alone drop its plan."""
    module, twin_of_first_layer = (ostinato.LSTM(64, 256, layers, bidirectional=True) for layers in (2, 1))
    blocks = ostinato.explain(module, torch.zeros(20, 4, 64)).backward[0].team.blocks
    driver.refuses = lambda parts: parts[0].stage.backward and parts[0].geometry.blocks == blocks
    train(twin_of_first_layer, 20)
    driver.refuses = lambda parts: False
    train(module, 20, times=RUNS_BEFORE_RECORDING + 2)
    driver.refuses = lambda parts: parts[0].stage.backward and parts[0].geometry.blocks != blocks
    with pytest.raises(NotResidentError):
        train(module, 20)
    train(module, 20)
