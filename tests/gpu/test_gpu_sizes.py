"""Sizes at which other libraries overrun a grid, an offset, the compiler or memory."""

import random

import pytest
import torch

import ostinato
from ostinato.engine.choice import Choice
from ostinato.testing.accuracy import error_limit, relative_error
from support.cases import PRECISIONS, Case, Trial, check
from support.standard import BY_NAME

pytestmark = pytest.mark.gpu

AUTO = Choice()
GIGABYTE = 2**30


def run_inside(trial, steps, batch, choice):
    """Run a trial as the last steps of the last rows of a larger call, whose other outputs have no gradient."""
    case = trial.case
    corner = slice(-case.steps, None), slice(-case.batch, None)
    x = torch.randn(steps, batch, case.input_size, dtype=case.dtype, device=case.device)
    x[corner] = trial.x
    weights = {f"d{name}": weight for name, weight in trial.module.named_parameters()}
    with trial.settings(choice):
        y = trial.module(x.requires_grad_())[0][corner]
        dx, *gradients = torch.autograd.grad(y, [x, *weights.values()], trial.dy)
    return {"y": y.detach().clone(), "dx": dx[corner], **dict(zip(weights, gradients, strict=True))}


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"input_size": 1, "hidden_size": 18, "layers": 3, "batch": 2}, 65536),
        ({"cell": "gru", "input_size": 384, "hidden_size": 256, "bidirectional": True, "batch": 1}, 70000),
    ],
    ids=["lstm", "gru"],
)
def test_very_long_sequences(options, steps):
    """Freshly initialised cells forget within 200 steps, so the oracle needs to run only those."""
    trial = Trial(Case(**options, steps=200, initial_states=False, gradients="last step", device="cuda"))
    results = run_inside(trial, steps, trial.case.batch, AUTO)
    assert relative_error(results.pop("y")[-9:], trial.expected()["y"][-9:]) < error_limit(torch.float32, tf32=False)
    trial.verify(results, AUTO)


@pytest.mark.parametrize(
    ("steps", "batch", "input_size", "algorithm"),
    [(1, 70000, 2, "persistent"), (1, 70000, 2, "stepwise"), (600, 110, 60, "auto")],
)
def test_more_rows_than_a_grid_axis_holds(steps, batch, input_size, algorithm):
    case = Case(input_size=input_size, steps=steps, batch=batch, layers=2, dropout=0.3, device="cuda")
    check(case, Choice(algorithm))


def check_offsets_past_32_bits(choice, precision, gigabytes):
    if torch.cuda.mem_get_info()[0] < gigabytes * GIGABYTE:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")
    sizes = {"hidden_size": 256, "steps": 128}
    case = Case(**PRECISIONS[precision], **sizes, initial_states=False, gradients="output", device="cuda")
    trial = Trial(case)
    results = run_inside(trial, 128, 16400, choice)
    torch.cuda.empty_cache()
    trial.verify(results, choice)


@pytest.mark.parametrize("choice", [Choice("persistent"), Choice("stepwise")], ids=lambda choice: choice.name)
def test_offsets_past_32_bits(choice):
    check_offsets_past_32_bits(choice, "float16", 12)


@pytest.mark.parametrize("variant", [BY_NAME["hopper_wide"]], ids=str)
def test_offsets_past_32_bits_in_the_wide_scans_scaled_factors(variant):
    check_offsets_past_32_bits(variant.choice, "tf32", 24)


def test_batch_and_length_cause_few_compilations(monkeypatch):
    from ostinato.backends.triton.runtime.launch import Kernel
    from ostinato.backends.triton.runtime.probe import gpu_facts

    gpu_facts(torch.cuda.current_device())  # its probe is not part of the count
    compiled, compile_kernel = set(), Kernel.compile

    def counting(kernel, arguments):
        result = compile_kernel(kernel, arguments)
        compiled.add((result.name, result.hash))  # one that is compiled ahead is asked for twice
        return result

    monkeypatch.setattr(Kernel, "compile", counting)
    module, draw = ostinato.LSTM(8, 48).cuda(), random.Random(0).randint  # no other test has this size
    for steps in [1, 2, 510] + [draw(1, 510) for _ in range(197)]:
        module(torch.randn(steps, draw(1024, 1300), 8, device="cuda"))[0].sum().backward()
    torch.cuda.empty_cache()
    assert 0 < len(compiled) <= 12, compiled


def test_chained_calls_keep_no_copy_of_the_weights():
    module, x = ostinato.LSTM(8, 2048, device="cuda"), torch.randn(1, 3, 8, device="cuda")
    _, states = module(x, module(x)[1])
    before = torch.cuda.memory_allocated()
    for _ in range(64):
        _, states = module(x, states)
    assert torch.cuda.memory_allocated() - before < module.weight_hh_l0.nbytes
