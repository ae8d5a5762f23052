"""`algorithm` and `explain`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ostinato
from ostinato.backends.loop.scan import LoopScan
from ostinato.engine.choice import Choice
from support.cases import Case, Trial
from support.children import run_python

X = torch.zeros(5, 3, 8)


def explained(**options):
    return ostinato.explain(ostinato.GRU(8, 16, 2), X, **options)


def test_a_cpu_gets_its_kernels_with_or_without_masks():
    for options in ({}, {"lengths": [5, 1, 3]}, {"resets": torch.zeros(5, 3)}):
        assert explained(**options).algorithm == "simd"
        assert "layer 1 backward: simd" in str(explained(**options))


def test_other_devices_get_native_where_that_can_express_the_call():
    module, x = ostinato.GRU(8, 16, device="meta"), X.to("meta")
    assert ostinato.explain(module, x).algorithm == "native"
    explanation = ostinato.explain(module, x, lengths=[5, 1, 3])
    assert (explanation.algorithm, "lengths" in explanation.reason) == ("loop", True)
    with ostinato.algorithm("simd"), pytest.raises(ostinato.UnsupportedError, match="runs on a CPU"):
        module(x)


def test_one_small_step_of_a_plain_rnn_trains_on_pytorchs_operator():
    cell = ostinato.RNNCell(8, 16)
    assert ostinato.explain(cell, X[0]).algorithm == "native"
    wanted = torch.nn.RNNCell.forward(cell, X[0])
    torch.testing.assert_close([cell(X[0]) for _ in range(3)], [wanted] * 3, rtol=0, atol=0)
    with torch.no_grad():
        assert ostinato.explain(cell, X[0]).algorithm == "simd"


def test_forcing_nests_ends_and_stays_in_its_thread():
    with ostinato.algorithm("loop"), ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), ostinato.algorithm("auto"):
            assert explained().algorithm == "simd"
            raise KeyError
        assert explained().algorithm == "loop"
        assert pool.submit(explained).result().algorithm == "simd"
    assert explained().algorithm == "simd"


def test_an_unknown_algorithm_lists_the_known():
    with pytest.raises(ValueError, match=r"'cudnn'.*'persistent'"):
        ostinato.algorithm("cudnn")


@pytest.mark.parametrize(
    ("name", "dtype", "options", "reason"),
    [
        ("native", torch.float32, {"return_all_states": True}, "return_all_states"),
        ("persistent", torch.float64, {}, "float64"),
        ("stepwise", torch.float64, {}, "float64"),
    ],
)
def test_a_forced_algorithm_refuses_with_the_reason(name, dtype, options, reason):
    with ostinato.algorithm(name), pytest.raises(ostinato.UnsupportedError, match=f"{name}.*{reason}"):
        ostinato.GRU(8, 16, dtype=dtype)(X.to(dtype), **options)


@pytest.mark.interpreter
def test_persistent_refuses_weights_that_do_not_fit():
    with ostinato.algorithm("persistent"), pytest.raises(ostinato.UnsupportedError, match=r"3000.*do not fit"):
        ostinato.RNN(8, 3000)(X)


@pytest.mark.interpreter
@pytest.mark.parametrize("name", ["persistent", "stepwise"])
def test_explain_lists_each_layer_and_pass(name):
    with ostinato.algorithm(name):
        training = explained()
        with torch.no_grad():
            inference = explained()
    assert (training.algorithm, training.summary) == (name, f"triton {name}")
    assert (len(training.forward), len(training.backward), len(inference.backward)) == (2, 2, 0)
    for part in (
        "gru",
        "hidden size 16",
        "batch 3",
        "5 steps",
        "training",
        "forced",
        f"layer 1 backward: triton {name}",
    ):
        assert part in str(training)
    assert "inference" in str(inference)


def test_explain_takes_cells_and_no_foreign_module():
    assert ostinato.explain(ostinato.LSTMCell(8, 16), X[0]).algorithm == "simd"
    with pytest.raises(TypeError, match=r"module.*torch\.nn"):
        ostinato.explain(torch.nn.GRU(8, 16), X)


@pytest.mark.interpreter
@pytest.mark.parametrize("name", ["persistent", "stepwise"])
def test_backward_follows_its_forward(name, monkeypatch):
    trial = Trial(Case(steps=2))
    with monkeypatch.context() as patch:
        patch.setattr(LoopScan, "__call__", lambda *arguments: pytest.fail("the loop ran"))
        with trial.settings(Choice(name)):
            outputs = trial.forward()
        with ostinato.algorithm("loop"):
            gradients = trial.backward(outputs)
    trial.verify(gradients, Choice(name))


def test_without_triton_it_imports_and_answers_rightly():
    child = run_python(
        "import sys\n"
        "sys.modules['triton'] = None\n"
        "import pytest, torch, ostinato\n"
        "from ostinato.engine.choice import Choice\n"
        "from support.cases import Case, check\n"
        "device = 'cuda' if torch.cuda.is_available() else 'cpu'\n"
        "check(Case(device=device), Choice())\n"
        "check(Case(layers=2, dropout=0.5, layout='both', device=device), Choice())\n"
        "with pytest.raises(ostinato.UnsupportedError, match='Triton is not installed'):\n"
        "    check(Case(device=device), Choice('persistent'))\n"
    )
    assert child.returncode == 0, child.stderr


def test_without_the_interpreter_kernels_refuse_a_cpu():
    child = run_python(
        "import torch, ostinato\nwith ostinato.algorithm('stepwise'): ostinato.GRU(8, 16)(torch.zeros(5, 3, 8))"
    )
    assert "UnsupportedError" in child.stderr
    assert "TRITON_INTERPRET=1" in child.stderr
