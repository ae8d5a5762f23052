"""What the host does around a launch, against a pretended driver whose kernels compute nothing."""

import gc
import sys
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.runtime.errors import PTXASError

import ostinato
from facts import H200, pretended
from ostinato.backends import blas, registry
from ostinato.backends.loop import LOOP
from ostinato.backends.replay import RUNS_BEFORE_RECORDING
from ostinato.backends.triton.runtime import launch, probe
from ostinato.backends.triton.runtime.constants import Constants
from ostinato.backends.triton.runtime.driver import Driver
from ostinato.engine import routing
from ostinato.engine.choice import Choice, chosen
from support.children import run_python


def structure(arguments):
    """Of nested tuples, named or not."""
    return tuple(map(structure, arguments)) if isinstance(arguments, tuple) else arguments is None


@pytest.fixture
def driver():
    """It refuses the scans for which `refuses(configs)` holds."""

    def on_load(kernel, arguments):
        def check(*given):
            assert structure(given[4:-1]) == structure(tuple(arguments))
            if kernel.function.__name__ == "mma_scan" and driver.refuses(kernel.constants.configs):
                driver.refused.append(kernel)
                raise RuntimeError(launch.REFUSALS[0])

        return check

    backend = pretended(on_load)
    driver = backend.device.driver
    driver.refuses, driver.refused = lambda configs: False, []
    with chosen(Choice(backend=backend)):
        yield driver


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
def test_every_length_that_has_a_replay_takes_the_next_plan(driver, backward):
    module, lengths = ostinato.LSTM(64, 256, 2, bidirectional=True), (20, 21)
    for steps in lengths:
        train(module, steps, times=RUNS_BEFORE_RECORDING + 2)
    driver.refuses = lambda configs: configs[0].stage.backward == backward and configs[0].geometry.blocks > 4
    train(module, lengths[0])
    refusals = len(driver.refused)
    train(module, lengths[1])
    assert len(driver.refused) == refusals, "a replay has outlived its plan"
    explanation = ostinato.explain(module, torch.zeros(20, 4, 64))
    assert all(plan.waiting_blocks(2) <= 4 for plan in (explanation.backward if backward else explanation.forward))
    assert refusals > 0


def test_only_smaller_launches_are_tried_after_a_refusal(driver):
    driver.refuses = lambda configs: configs[0].geometry.blocks > 4
    with torch.no_grad():
        ostinato.LSTM(64, 256)(torch.zeros(20, 4, 64))
    blocks = [kernel.constants.configs[0].geometry.blocks for kernel in driver.refused]
    assert blocks
    assert blocks == sorted(set(blocks), reverse=True)


def test_a_refusal_in_one_context_leaves_the_plans_of_the_others(driver):
    module, x = ostinato.LSTM(64, 256, 2, bidirectional=True), torch.zeros(20, 4, 64)
    train(module, 20, times=RUNS_BEFORE_RECORDING + 2)
    before = ostinato.explain(module, x)
    driver.current_stream = 1
    driver.refuses = lambda configs: driver.current_stream == 1 and configs[0].geometry.blocks > 4
    train(module, 20, times=RUNS_BEFORE_RECORDING + 2)
    assert ostinato.explain(module, x) != before
    driver.current_stream = 0
    train(module, 20)
    assert ostinato.explain(module, x) == before


def at_once(function, threads=4):
    start = threading.Barrier(threads)
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda _: (start.wait(), function())[1], range(threads)))


@pytest.mark.parametrize("is_shared", [True, False], ids=["one kernel", "one each, as after missing a cache together"])
def test_first_calls_from_several_threads(is_shared):
    """Triton 3.8 unloads a kernel that is collected, and a replay keeps only its handle."""
    made, compiling, overlaps = [], [], []

    def on_load(kernel, arguments):
        overlaps.extend(compiling)
        compiling.append(True)
        time.sleep(0.05)
        compiling.pop()
        made.append(weakref.ref(run := lambda *given: None))
        return run

    device = pretended(on_load).device
    shared = launch.Kernel(None, Constants(), device)
    at_once(lambda: (shared if is_shared else launch.Kernel(None, Constants(), device))((1, 1, 1), torch.device("cpu")))
    gc.collect()
    assert [compiled() is not None for compiled in made] == [True] * (1 if is_shared else 4)
    assert not overlaps


def kind_of(*call):
    route = routing.route(Choice(), *call)
    return "native" if route.is_native else "loop" if route.backend == LOOP else "kernels"


def failing(error):
    def fail(*arguments):
        raise error

    return fail


@pytest.fixture
def gpu(monkeypatch):
    """A Hopper GPU with all of its toolchain but `cuda-bindings`, which only the clusters' questions need."""
    properties = {"multiprocessor_count": H200.processors, "max_shared_mem": H200.shared_bytes}
    active = SimpleNamespace(
        get_current_target=lambda: SimpleNamespace(backend="cuda", arch=90),
        utils=SimpleNamespace(get_device_properties=lambda index: properties),
    )
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=active))
    monkeypatch.setattr(probe, "INTERPRETING", False)
    monkeypatch.setattr(torch.cuda, "device", lambda index: nullcontext())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda where: (9, 0))
    monkeypatch.setattr(blas, "_cublas", lambda: None)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    compiled = SimpleNamespace(run=lambda *given: None, function=0, packed_metadata=0)
    monkeypatch.setattr(launch.Kernel, "compile", lambda *arguments: compiled)
    monkeypatch.setattr(Driver, "stream", lambda *gpu: 0)
    yield torch.device("cuda", 99)
    for cached in (routing.route, registry._loaded):
        cached.cache_clear()


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (None, "cuda.bindings", None),
        (blas, "_cublas", OSError("libcublas.so.13: cannot open shared object file")),
        (launch.Kernel, "compile", PTXASError("Value 'sm_999' is not defined for option 'gpu-name'")),
        (Driver, "load", RuntimeError("Failed to find C compiler")),
        (Driver, "stream", TypeError("the launcher takes other arguments")),
    ],
)
def test_a_missing_part_of_the_toolchain_costs_one_warning(gpu, monkeypatch, owner, name, error):
    if owner:
        monkeypatch.setattr(owner, name, failing(error))
    calls = [(torch.float32, ""), (torch.float16, ""), (torch.float32, "lengths")]
    with warnings.catch_warnings(record=True, action="always") as caught:
        kinds = at_once(lambda: [kind_of(gpu, *call) for call in calls])
    assert kinds == [["native", "native", "loop"]] * 4
    assert [str(error or f"import of {name}") in str(warning.message) for warning in caught] == [True]
    with pytest.raises(ostinato.UnsupportedError, match="the toolchain failed"):
        routing.route(Choice("persistent"), gpu, torch.float32, "")


def test_a_lack_of_memory_does_not_settle_the_route(gpu, monkeypatch):
    monkeypatch.setattr(probe, "resident_clusters", failing(RuntimeError("Triton Error [CUDA]: out of memory")))
    with pytest.raises(RuntimeError, match="out of memory"):
        routing.route(Choice("auto"), gpu, torch.float32, "")
    monkeypatch.setattr(probe, "resident_clusters", lambda *arguments: 1)
    assert kind_of(gpu, torch.float32, "") == "kernels"


def test_a_triton_that_has_moved_a_private_name_costs_a_warning():
    child = run_python(
        "import torch, ostinato, triton.experimental.gluon._runtime as runtime\n"
        "del runtime.GluonASTSource\n"
        "from ostinato.engine import choice, routing\n"
        "print(routing.route(choice.Choice(), torch.device('cuda', 0), torch.float32, '').is_native)"
    )
    assert child.stdout == "True\n", child.stderr
    assert "kernels are not in use" in child.stderr
    assert "GluonASTSource" in child.stderr
