"""Products of float32 layers in scaled float16, on a GPU or in the interpreter."""

from dataclasses import replace

import pytest
import torch

from ostinato.accuracy import relative_error
from ostinato.choice import Choice
from ostinato.engine import halved, phases, run
from ostinato.nn import familiar
from ostinato.tape import RUNS_BEFORE_RECORDING
from support.cases import Case, Trial, assert_identical, check
from support.standard import DEVICE, facts_of

IN_THE_SCAN = Choice("stepwise", False, lambda problem, plan: plan.method == "halved")
AFTER_THE_SCAN = Choice("stepwise", False, lambda problem, plan: plan.method == "library")
ODD = Case(tf32=True, input_size=7, hidden_size=21, batch=19, steps=4, device=DEVICE)
both_ways = pytest.mark.parametrize("choice", [IN_THE_SCAN, AFTER_THE_SCAN], ids=["in the scan", "after it"])


@pytest.fixture(autouse=True)
def halved_gradients(monkeypatch):
    """Halve at any size, and on a CPU, which has no TF32. Yields the weight gradients that were made that way."""
    made, matrix_gradient = [], halved.matrix_gradient
    for module in (run, familiar):
        monkeypatch.setattr(module, "precision_of", lambda *arguments: "tf32")
    monkeypatch.setattr(phases, "repays_halving", lambda problem, device, rows: problem.input_size > 0)
    monkeypatch.setattr(halved, "matrix_gradient", lambda *given: made.append(given) or matrix_gradient(*given))
    return made


@both_ways
@pytest.mark.parametrize(
    "options",
    [
        {"cell": "lstm", "layout": "both", "batch_first": True},
        {"cell": "gru", "layout": "packed", "bidirectional": True},
        {"cell": "tanh", "layers": 2, "dropout": 0.3, "initial_states": False},
        {"cell": "relu", "bias": False, "value_scale": 1e20, "gradient_scale": 1e-20},
        {"cell": "relu", "bias": False, "value_scale": 1e-20, "gradient_scale": 1e20},
    ],
    ids=str,
)
def test_against_the_oracle(options, choice, halved_gradients):
    check(case := replace(ODD, **options), choice)
    assert len(halved_gradients) == 2 * case.layers * (1 + case.bidirectional)


def test_a_projection_keeps_its_own_gradient_in_float32(halved_gradients):
    check(replace(ODD, proj_size=11), AFTER_THE_SCAN)
    assert len(halved_gradients) == 2


def test_without_an_input_matrix_only_the_scan_halves(halved_gradients):
    check(replace(ODD, input_size=ODD.hidden_size, skip_input=True), IN_THE_SCAN)
    assert not halved_gradients


@both_ways
def test_closed_gates_of_a_gru_keep_the_recurrent_gradient(choice):
    """Of its gate gradients only the candidate's input half stays large, and that one is not a recurrent factor."""
    trial = Trial(replace(ODD, cell="gru"))
    with torch.no_grad():
        trial.module.bias_ih_l0[: 2 * ODD.hidden_size] -= 30
    trial.check(choice)


@both_ways
def test_replays_repeat_the_first_run(choice):
    trial = Trial(replace(ODD, cell="gru", batch=3, bidirectional=True))
    first, *later = (trial.run(choice) for _ in range(RUNS_BEFORE_RECORDING + 2))
    assert_identical(later[-1], first)


def test_per_sample_gradients_add_up():
    trial = Trial(replace(ODD, cell="gru", batch=3, initial_states=False, gradients="output"))

    def loss(weights, x, dy):
        return (torch.func.functional_call(trial.module, weights, x)[0] * dy).sum()

    with trial.settings(IN_THE_SCAN):
        found = torch.vmap(torch.func.grad(loss), (None, 1, 1))(
            dict(trial.module.named_parameters()), trial.x, trial.dy
        )
    trial.verify({f"d{name}": each.detach().sum(0) for name, each in found.items()}, IN_THE_SCAN)


@pytest.mark.parametrize("transpose_left", [False, True])
def test_each_line_of_a_product_keeps_its_own_range(transpose_left):
    from ostinato.kernels.portable.halving_host import halve_columns, halve_rows, multiply_halved

    def spread(*shape):
        return 2.0 ** torch.randint(-30, 30, shape, device=DEVICE)

    torch.manual_seed(0)
    device, rows, out = facts_of(DEVICE), spread(136, 1), torch.empty(75 if transpose_left else 136, 70, device=DEVICE)
    left, right = torch.randn(136, 75, device=DEVICE), torch.randn(136 if transpose_left else 75, 70, device=DEVICE)
    want, columns = (left.T if transpose_left else left).double() @ right.double(), spread(70)
    left = halve_rows(left * rows, device)
    if transpose_left:
        right = halve_columns(right / rows * columns, device, left.scales)
    else:
        right = halve_columns(right * columns, device)
    multiply_halved(out, left, right, device, transpose_left)
    assert relative_error(out / columns / (1 if transpose_left else rows), want) < 4e-4
