"""`ostinato.recompute`."""

import random
import threading
from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ostinato
from ostinato.cli.bench.timing import peak_memory
from ostinato.engine.choice import AUTOMATIC, Choice, current_choice
from ostinato.testing.accuracy import error_limit, relative_error
from support.cases import CELLS, GRADIENTS, LAYOUTS, Case, Trial, assert_identical
from support.standard import DEVICE
from support.user_cells import CellCase, CellTrial

DEEP = Case(layers=3, bidirectional=True, dropout=0.3, layout="both", steps=11, batch=5)


def drawn_case(seed, device):
    draw = random.Random(seed)
    cell, layers = CELLS[seed % 3], draw.randint(1, 3)
    return Case(
        cell,
        input_size=16,
        skip_input=draw.random() < 0.15,
        layout=LAYOUTS[seed // 3 % len(LAYOUTS)],
        layers=layers,
        bidirectional=draw.random() < 0.5,
        batch_first=draw.random() < 0.5,
        dropout=0.3 * (layers > 1 and draw.random() < 0.6),
        proj_size=5 * (cell == "lstm" and draw.random() < 0.3),
        steps=draw.randint(1, 14),
        batch=draw.randint(1, 6),
        initial_states=draw.random() < 0.7,
        gradients=draw.choice(GRADIENTS),
        device=device,
    )


@pytest.mark.parametrize("seed", range(36))
@pytest.mark.parametrize("algorithm", ["auto", "loop", "native"])
def test_matches_the_oracle(algorithm, seed):
    case = drawn_case(seed, DEVICE)
    case = replace(case, skip_input=False, dropout=0.0) if algorithm == "native" else case
    Trial(case).check(Choice(algorithm, interval=seed % 5))


@pytest.mark.parametrize(
    "case",
    [
        Case("gru", layers=2, bidirectional=True, dropout=0.3, layout="packed", batch=2, lengths=(5, 1)),
        Case("tanh", layers=2, dropout=0.3, layout="both", batch_first=True, batch=2, lengths=(2, 1)),
    ],
    ids=str,
)
@pytest.mark.interpreter
def test_on_the_gpus_kernels(case):
    Trial(case).check(Choice("persistent", interval=3, chunks=2))


@pytest.mark.parametrize(
    "case",
    [
        CellCase("LSTM", zoneout=0.3, bidirectional=True, num_layers=2, layout="packed"),
        CellCase("GRU", zoneout=0.3, num_layers=2, layout="both", batch_first=True),
        CellCase("LSTM", recurrent_dropout=0.3, reverse=True, layout="both", num_layers=2),
        CellCase("layer_norm_lstm", bidirectional=True, layout="both"),
        CellCase("peephole_lstm", all_states=True, bidirectional=True, num_layers=2, layout="both"),
        CellCase("slstm", heads=2),
        CellCase("LSTM", 128, heads=2, reverse=True, layout="both"),
    ],
    ids=str,
)
def test_every_option(case):
    CellTrial(replace(case, steps=9, batch=6, device=DEVICE)).check(Choice(interval=2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_many_pieces_add_no_error_to_a_16_bit_sum(dtype):
    Trial(Case(dtype=dtype, steps=1200, batch=2, device=DEVICE)).check(Choice(interval=4))


@pytest.mark.parametrize("shape", [(3, 4), (4,)])
def test_a_cell(shape):
    cell, x = ostinato.LSTMCell(4, 5).to(DEVICE), torch.randn(shape, device=DEVICE, requires_grad=True)

    def gradients():
        h, c = cell(x, cell(x))
        return torch.autograd.grad((h * c).sum(), [x, *cell.parameters()]), type(h.grad_fn).__name__

    with ostinato.recompute():
        got, name = gradients()
    assert name == "RecomputationBackward"
    torch.testing.assert_close(got, gradients()[0], rtol=2e-3 if x.is_cuda else 1e-5, atol=1e-3 if x.is_cuda else 1e-6)


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("way", ["module", "enable", "compile", "native"])
def test_needs_less_than_half_the_memory(way, bidirectional):
    kind = torch.nn.LSTM if way == "enable" else ostinato.LSTM
    module, x = kind(8, 32, 2, bidirectional=bidirectional), torch.randn(600, 8, 8)
    model = torch.compile(module, backend="aot_eager") if way == "compile" else module

    def train():
        torch.autograd.grad(model(x)[0].sum(), [*module.parameters()])

    with ostinato.enable() if way == "enable" else ostinato.algorithm("native" if way == "native" else "auto"):
        usual = peak_memory(train, "cpu")
        with ostinato.recompute(interval=50):
            assert peak_memory(train, "cpu") < usual / 2


def test_the_default_interval_follows_the_sizes():
    module = ostinato.GRU(8, 64)
    with ostinato.recompute():
        small, large = (ostinato.explain(module, torch.empty(steps, 64, 8)) for steps in (20, 6000))
    assert small.reason.endswith("backward rebuilds it whole")
    assert 6000 / 16 < int(large.reason.split()[-1]) < 6000 / 8
    assert "6000 steps, training" in large.call and large.backward


def test_backward_can_run_twice_and_outside_the_context():
    trial = Trial(DEEP)
    torch.manual_seed(DEEP.seed)
    with ostinato.recompute(interval=3):
        outputs = trial.forward()
    first = trial.backward(outputs, retain_graph=True)
    assert_identical(trial.backward(outputs), first)
    trial.verify(first, AUTOMATIC)


def test_a_repeated_call_is_replayed_with_fresh_masks():
    for seed in range(8):
        Trial(Case(layers=2, dropout=0.5, steps=12, seed=seed, device=DEVICE)).check(Choice(interval=4))


@pytest.mark.parametrize("wanted", [["dx"], ["dhx"], ["dweight_ih_l0"], ["dbias_hh_l2_reverse", "dcx"]], ids=str)
def test_only_some_gradients(wanted):
    trial = Trial(DEEP)
    for name in trial.leaves.keys() - wanted:
        trial.leaves.pop(name).requires_grad_(False)
    trial.check(Choice(interval=4))


def test_second_derivatives():
    module, x = ostinato.GRU(2, 3, bidirectional=True).double(), torch.randn(5, 2, 2).double().requires_grad_()
    with ostinato.recompute(interval=2):
        assert torch.autograd.gradgradcheck(lambda x: module(x)[0], x)


def test_inside_a_checkpoint_and_a_transform():
    module, x = ostinato.GRU(2, 3), torch.randn(5, 2, 2, requires_grad=True)
    (want,) = torch.autograd.grad(module(x)[0].sum(), x)
    loss = ostinato.recompute(interval=2)(lambda x: module(x)[0].sum())
    torch.testing.assert_close(torch.autograd.grad(checkpoint(loss, x, use_reentrant=False), x)[0], want)
    torch.testing.assert_close(torch.func.grad(loss)(x), want)


@pytest.mark.parametrize("library", [ostinato, torch.nn], ids=["module", "enable"])
@pytest.mark.parametrize("algorithm", ["auto", "native"])
def test_the_masks_are_those_outside_the_block_where_pytorch_draws_them(algorithm, library):
    """As a reentrant checkpoint needs. At this size a CPU's automatic choice is PyTorch's operator."""
    module, x, results = library.GRU(4, 2, 2, dropout=0.5).to(DEVICE), torch.randn(6, 1024, 4, device=DEVICE), []
    with ostinato.enable(), ostinato.algorithm(algorithm):
        for block in (torch.no_grad, ostinato.recompute):
            torch.manual_seed(0)
            with block():
                results.append(module(x)[0])
    assert relative_error(*results) < error_limit(torch.float32, tf32=x.is_cuda)


def test_backward_in_inference_mode():
    trial = Trial(replace(DEEP, dropout=0.0))
    torch.manual_seed(DEEP.seed)
    with ostinato.recompute(interval=3), ostinato.algorithm("native"):
        outputs = trial.forward()
    with torch.inference_mode():
        gradients = trial.backward(outputs)
    trial.verify(gradients, AUTOMATIC)


def test_results_may_change_in_place_but_inputs_may_not():
    module, x = ostinato.LSTM(2, 3), torch.randn(5, 2, 2)
    want = torch.autograd.grad(2 * module(x)[0].sum(), module.weight_hh_l0)
    with ostinato.recompute(interval=2):
        y, (h, _) = module(x)
    h.zero_()
    torch.testing.assert_close(torch.autograd.grad(y.mul_(2).sum(), module.weight_hh_l0, retain_graph=True), want)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_nests_with_algorithm_either_way_and_stays_in_its_thread():
    made_early, seen = ostinato.algorithm("loop"), []
    with ostinato.recompute(interval=3), made_early:
        assert current_choice() == Choice("loop", interval=3)
        thread = threading.Thread(target=lambda: seen.append(current_choice()))
        thread.start()
        thread.join()
    with ostinato.algorithm("loop"), ostinato.recompute():
        assert current_choice() == Choice("loop", interval=0)
    assert seen == [AUTOMATIC] and current_choice() is AUTOMATIC


@pytest.mark.parametrize("interval", [0, -1, 2.5, True, "8"])
def test_a_bad_interval(interval):
    with pytest.raises(ValueError, match="interval must be a positive number of steps"):
        ostinato.recompute(interval=interval)
