"""What the kernels promise besides accuracy."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import ostinato
from ostinato.engine.choice import Choice, chosen
from ostinato.spec.sequences import send_to
from support.cases import Case, Trial, assert_identical
from support.children import run_python
from support.variants import FAMILIES

pytestmark = pytest.mark.gpu


def busy_trial(variant, **options):
    """Every option at once. The tests share its compiled kernels."""
    busy = {"tf32": True, "layers": 2, "bidirectional": True, "dropout": 0.3, "layout": "both", "device": "cuda"}
    return Trial(variant.case(**busy | options))


@contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def check_graph_replay(trial, choice):
    """Each replay draws fresh masks and reads the current weights."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        trial.run(choice)
    with trial.settings(choice), torch.cuda.graph(graph, stream=stream):
        results = trial.call()
    for _ in range(3):
        for _ in range(20):  # pinned memory that the capture had set free would now be overwritten
            send_to(torch.zeros(trial.case.steps + 1, dtype=torch.int64), trial.x.device)
            send_to(torch.zeros(trial.case.batch, dtype=torch.int64), trial.x.device)
        torch.manual_seed(trial.case.seed)
        graph.replay()
        assert_identical(results, trial.run(choice))
        first = results["y"].clone()
        graph.replay()
        assert not torch.equal(results["y"], first)
        with torch.no_grad():
            for weight in trial.module.parameters():
                weight.mul_(0.9)


@pytest.mark.parametrize("variant", FAMILIES, ids=str)
class TestEveryFamily:
    def test_results_repeat_bitwise(self, variant):
        trial = busy_trial(variant)
        first = trial.check(variant.choice)
        for _ in range(20):
            assert_identical(trial.run(variant.choice), first)

    def test_a_nan_row_touches_no_other(self, variant):
        trial = busy_trial(variant)
        clean, row = trial.run(variant.choice), trial.case.batch // 2
        trial.x[:, row] = trial.dy[:, row] = torch.nan
        trial.bind()
        results, others = trial.run(variant.choice), torch.arange(trial.case.batch, device="cuda") != row
        assert results["y"][:, row].isnan().all()
        names = ("y", "hy", "cy", "dx", "dhx", "dcx")
        assert_identical(*({name: side[name][:, others] for name in names} for side in (results, clean)))

    @pytest.mark.parametrize("dropout", [0.3, 0.0])  # only a call without it can become familiar
    def test_lengths_cause_no_host_sync_wherever_they_are(self, variant, dropout):
        trial = busy_trial(variant, dropout=dropout)
        want = trial.run(variant.choice)
        for lengths in (trial.lengths.cuda(), trial.lengths.int().cuda(), trial.lengths, trial.lengths.tolist()):
            trial.options["lengths"] = lengths
            with no_host_sync():
                results = trial.run(variant.choice)
            assert_identical(results, want)

    def test_graph_capture(self, variant):
        check_graph_replay(busy_trial(variant), variant.choice)

    def test_two_threads_beside_a_busy_stream(self, variant):
        trials = [busy_trial(variant, batch=batch, dropout=0.0) for batch in (7, 8, 9, 129)]
        wanted = [trial.check(variant.choice) for trial in trials]
        noise = torch.randn(4096, 4096, device="cuda")
        torch.cuda.synchronize()

        def work(indices):
            with chosen(variant.choice), torch.cuda.stream(torch.cuda.Stream()):
                for index in indices * 5:
                    assert_identical(trials[index].call(), wanted[index])

        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(40):
                noise @ noise
        with trials[0].settings(variant.choice), ThreadPoolExecutor(2) as pool:
            for future in [pool.submit(work, half) for half in ([0, 3], [1, 2])]:
                future.result()
        torch.cuda.synchronize()


def test_graph_capture_of_packed_input():
    check_graph_replay(Trial(Case(layers=2, dropout=0.3, layout="packed", device="cuda")), Choice())


@pytest.mark.parametrize("steps", [1, 9])
def test_a_graphed_callable_follows_its_input_and_weights(steps):
    module = ostinato.LSTM(21, 75, 2, device="cuda")
    x = torch.randn(steps, 19, 21, device="cuda", requires_grad=True)
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(module), (x,))
    for _ in range(2):
        module.reset_parameters()
        graphed.load_state_dict(module.state_dict())
        x, results = torch.randn_like(x).requires_grad_(), []
        for own in (module, graphed):
            y, (_, c) = own(x)
            results.append((y, *torch.autograd.grad(y.square().sum() + c.sum(), [x, *own.parameters()])))
        torch.testing.assert_close(*results, rtol=0, atol=0)


def test_graph_capture_of_lengths_in_a_list():
    trial = busy_trial(FAMILIES[0])
    trial.options["lengths"] = trial.lengths.tolist()
    check_graph_replay(trial, FAMILIES[0].choice)


@pytest.mark.parametrize("dropout", [0.3, 0.0])
def test_pinned_lengths_may_be_refilled_as_soon_as_the_call_returns(dropout):
    trial = busy_trial(FAMILIES[0], dropout=dropout)
    want = trial.run(FAMILIES[0].choice)
    trial.options["lengths"] = trial.lengths.pin_memory()
    torch.cuda._sleep(10**9)  # cycles; the copy queues behind it
    results = trial.run(FAMILIES[0].choice)
    trial.options["lengths"].zero_()
    assert_identical(results, want)


def test_bad_lengths_on_the_gpu_are_reported():
    """In a child, because a failed device assertion ends the CUDA context."""
    child = run_python(
        "import torch, ostinato\n"
        "x, lengths = torch.randn(5, 3, 8).cuda(), torch.tensor([5, 6, 1]).cuda()\n"
        "with ostinato.algorithm('loop'):\n"
        "    ostinato.LSTM(8, 16).cuda()(x, lengths=lengths)\n"
        "torch.cuda.synchronize()\n"
    )
    assert child.returncode != 0
    assert "lengths must lie between" in child.stdout + child.stderr


def test_tensors_on_another_device_are_named():
    module, x = ostinato.GRU(8, 16).cuda(), torch.randn(5, 3, 8, device="cuda")
    with pytest.raises(RuntimeError, match="hx is on cpu"):
        module(x, torch.zeros(1, 3, 16))
    with pytest.raises(RuntimeError, match="resets is on cpu"):
        module(x, resets=torch.zeros(5, 3))
    with pytest.raises(RuntimeError, match="input is on cpu"):
        module(x.cpu())


def test_persistent_refuses_weights_that_do_not_fit():
    module, x = ostinato.LSTM(8, 4096, device="cuda"), torch.randn(2, 3, 8, device="cuda")
    with ostinato.algorithm("persistent"), pytest.raises(ostinato.UnsupportedError, match="do not fit"):
        module(x)


def test_without_a_place_for_compiled_kernels_the_results_are_right_and_the_cause_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # not even root can write below a plain file
    monkeypatch.delenv("PYTHONWARNINGS", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    child = run_python(
        "from ostinato.engine.choice import Choice\n"
        "from support.cases import Case, check\n"
        "check(Case(layout='both', device='cuda'), Choice())\n"
    )
    assert child.returncode == 0, child.stderr
    assert "a writable TRITON_CACHE_DIR" in child.stderr
