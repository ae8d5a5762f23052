"""Products of float32 layers in scaled float16, on a GPU or in the interpreter."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from ostinato.accuracy import relative_error
from ostinato.choice import Choice
from ostinato.engine import phases, run
from ostinato.nn import familiar
from ostinato.tape import RUNS_BEFORE_RECORDING
from support.cases import Case, Trial, check
from support.standard import DEVICE, facts_of
from support.user_cells import CellCase, CellTrial

IN_THE_SCAN = Choice("stepwise", False, lambda problem, plan: plan.method == "halved")
AFTER_THE_SCAN = Choice("stepwise", False, lambda problem, plan: plan.method == "library")
ODD = Case(tf32=True, input_size=7, hidden_size=21, batch=19, steps=4, device=DEVICE)
both_ways = pytest.mark.parametrize("choice", [IN_THE_SCAN, AFTER_THE_SCAN], ids=["in the scan", "after it"])


@pytest.fixture(autouse=True)
def halved_gradients(monkeypatch):
    """Halve at any size, and on a CPU, which has no TF32. Gives the weight gradients that were made that way."""
    from ostinato.kernels.portable import halving_host

    made, multiply = [], halving_host.multiply_transposed
    for module in (run, familiar):
        monkeypatch.setattr(module, "precision_of", lambda *arguments: "tf32")
    monkeypatch.setattr(phases, "repays_halving", lambda problem, device, rows: problem.input_size > 0)
    monkeypatch.setattr(halving_host, "multiply_transposed", lambda *given: made.append(given) or multiply(*given))
    return made


@both_ways
@pytest.mark.parametrize(
    "options",
    [
        {"cell": "lstm", "layout": "both", "batch_first": True},
        {"cell": "gru", "layout": "packed", "bidirectional": True},
        {"cell": "tanh", "input_size": 8, "hidden_size": 16, "bidirectional": True},  # aligned: dx is made in place
        {"cell": "tanh", "layers": 2, "dropout": 0.3, "initial_states": False},
        {"cell": "relu", "bias": False, "value_scale": 1e20, "gradient_scale": 1e-20},
        {"cell": "relu", "bias": False, "value_scale": 1e-20, "gradient_scale": 1e20},
    ],
    ids=str,
)
def test_against_the_oracle(options, choice, halved_gradients):
    check(case := replace(ODD, **options), choice)
    assert len(halved_gradients) == (1 + (case.cell == "gru")) * case.layers * (1 + case.bidirectional)


@pytest.mark.parametrize(
    "case",
    [
        CellCase("lopsided", layout="packed", reverse=True),
        CellCase("peephole_lstm", layout="both", zoneout=0.3, recurrent_dropout=0.3, all_states=True),
        CellCase("layer_norm_lstm", bidirectional=True, batch_first=True, bias=False),
    ],
    ids=str,
)
def test_written_cells(case, halved_gradients):
    CellTrial(replace(case, tf32=True, steps=4, device=DEVICE)).check(IN_THE_SCAN)
    assert halved_gradients


@pytest.mark.parametrize(("excess", "is_in_place"), [(0, True), (1, False)])
def test_gate_gradients_are_copied_only_if_too_far_apart_for_cublas(excess, is_in_place, monkeypatch):
    from ostinato.kernels.portable import step_factors

    case = replace(ODD, layout="resets", batch_first=True)
    with mock.patch.object(step_factors, "bind_matmul", wraps=step_factors.bind_matmul) as bind:

        def backward_pitch():
            check(case, Choice(*IN_THE_SCAN[:2], lambda *given: IN_THE_SCAN.accepts(*given)))  # new, so not taped
            return bind.call_args.args[1].stride(0)

        in_place = backward_pitch()
        assert in_place > case.steps * 4 * case.hidden_size
        monkeypatch.setattr(step_factors, "MAX_PITCH", in_place - excess)
        assert (backward_pitch() == in_place) == is_in_place


def test_wide_factors_and_packed_steps_of_several_heights(monkeypatch, halved_gradients):
    from ostinato.kernels.portable import halving_host, step_factors

    monkeypatch.setattr(halving_host, "MAX_MERGED_WIDTH", 0)
    monkeypatch.setattr(step_factors, "HEIGHT_STEP", 4)
    check(replace(ODD, layout="packed", bidirectional=True), IN_THE_SCAN)
    assert sum(len(outs) == 1 for outs, *_ in halved_gradients) == 4


def test_a_non_finite_gradient_stops_at_a_reset():
    trial = Trial(replace(ODD, batch=3))
    resets = torch.zeros(ODD.steps, 3, dtype=torch.bool, device=DEVICE)
    resets[2], trial.dy[3] = True, torch.nan
    with trial.settings(IN_THE_SCAN):
        (dx,) = torch.autograd.grad(trial.module(x := trial.x.detach().requires_grad_(), resets=resets)[0], x, trial.dy)
    assert dx[:2].isfinite().all() and dx[2:].isnan().all()


def test_a_projection_keeps_its_own_gradient_in_float32(halved_gradients):
    check(replace(ODD, proj_size=11), AFTER_THE_SCAN)
    assert len(halved_gradients) == 1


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
def test_a_huge_sequence_without_a_gradient_does_not_drown_the_others(choice):
    trial = Trial(replace(ODD, cell="relu", bias=False, value_scale=1e-10, gradient_scale=1e-20, gradients="output"))
    trial.x[:, 0], trial.dy[:, 0] = 1e20, 0
    trial.bind()
    trial.check(choice)


@both_ways
def test_a_replay_halves_the_values_that_it_is_given(choice, halved_gradients):
    case = replace(ODD, cell="gru", batch=3, bidirectional=True)
    for _ in range(RUNS_BEFORE_RECORDING + 1):
        Trial(case).run(choice)
    halved_gradients.clear()
    check(replace(case, seed=1, gradient_scale=1e-20), choice)
    assert not halved_gradients, "the call was not replayed"


def test_per_sample_gradients_add_up():
    trial = Trial(replace(ODD, cell="gru", batch=3, initial_states=False, gradients="output"))

    def loss(weights, x, dy):
        return (torch.func.functional_call(trial.module, weights, x)[0] * dy).sum()

    with trial.settings(IN_THE_SCAN):
        found = torch.vmap(torch.func.grad(loss), (None, 1, 1))(
            dict(trial.module.named_parameters()), trial.x, trial.dy
        )
    trial.verify({f"d{name}": each.detach().sum(0) for name, each in found.items()}, IN_THE_SCAN)


@pytest.mark.parametrize("wanted", ["bias_hh_l0", "weight_hh_l0"])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_the_other_weights_may_be_frozen(cell, wanted):
    trial = Trial(replace(ODD, cell=cell, batch=3))
    trial.module.requires_grad_(False).get_parameter(wanted).requires_grad_()
    trial.leaves = {name: leaf for name, leaf in trial.leaves.items() if leaf.requires_grad}
    assert f"d{wanted}" in trial.check(IN_THE_SCAN)


def test_each_row_and_column_keeps_its_own_range():
    from ostinato.kernels.portable.halving_host import halve_columns, halve_rows, multiply_halved, multiply_transposed

    torch.manual_seed(0)
    device, limit = facts_of(DEVICE), 4e-4
    rows, columns = (2.0 ** torch.randint(-30, 30, shape, device=DEVICE) for shape in ((136, 1), (70,)))
    left, right, tall = (torch.randn(shape, device=DEVICE) for shape in ((136, 75), (75, 70), (136, 70)))
    halved, out, sums = halve_rows(left * rows, device), torch.empty_like(tall), torch.empty_like(left[0])
    multiply_halved(out, halved, halve_columns(right * columns, device), device, accumulate=False)
    assert relative_error(out / columns / rows, left.double() @ right.double()) < limit
    multiply_transposed([out := torch.empty_like(right)], halved, [tall / rows * columns], device, [sums])
    assert relative_error(out / columns, left.double().T @ tall.double()) < limit
    assert relative_error(sums, (left.double() * rows).sum(0)) < limit


@pytest.mark.parametrize("unsampled", [1.0, 15.0, 1e3, 1e30, torch.inf])
def test_guessed_peaks_are_mended_where_they_were_too_low(unsampled, monkeypatch):
    from ostinato.kernels.portable import halving_host

    monkeypatch.setattr(halving_host, "LEAST_SAMPLED_VALUES", 0)
    monkeypatch.setattr(halving_host, "BLOCKS_A_PROCESSOR", 0)  # so that a block takes several tiles
    torch.manual_seed(0)
    matrix = torch.randn(200, 136, device=DEVICE)  # rows 64 to 191 are not sampled
    matrix[:64, 3] = matrix[192:, 3] = matrix[:, 135] = 0
    matrix[199, 5], matrix[100, 70] = 1e3, unsampled * matrix[:64, 70].abs().max()
    values, scales = halving_host.halve_columns(matrix, facts_of(DEVICE))
    restored, peaks = values.float() * scales, matrix.abs().amax(0)
    is_close = (restored - matrix).abs() <= matrix.abs() * 2**-11 + peaks * 2**-34
    assert (is_close | (restored == matrix)).all()
    assert values[199, 5] < 2**15 / halving_host.HEADROOM, "the last rows were not in the sample"
