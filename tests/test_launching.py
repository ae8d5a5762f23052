"""What the host does around a launch, against a pretended driver whose kernels compute nothing."""

import gc
import sys
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.runtime.errors import PTXASError

import ostinato
from facts import H200
from ostinato import matmul
from ostinato.engine import routing, run
from ostinato.engine.routing import Route
from ostinato.errors import NotResidentError
from ostinato.kernels import devices, interpreter, launch
from ostinato.kernels.constants import Constants
from ostinato.nn import serving
from ostinato.tape import RUNS_BEFORE_RECORDING
from support.children import run_python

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


def at_once(function, threads=4):
    start = threading.Barrier(threads)
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda _: (start.wait(), function())[1], range(threads)))


@pytest.mark.parametrize("is_shared", [True, False], ids=["one kernel", "one each, as after missing a cache together"])
def test_first_calls_from_several_threads(driver, monkeypatch, is_shared):
    """Triton 3.8 unloads a kernel that is collected, and a tape keeps only its handle."""
    made, compiling, overlaps = [], [], []

    class Compiled:
        run, function, packed_metadata = staticmethod(lambda *given: None), 0, 0

        def __init__(self, *given):
            overlaps.extend(compiling)
            compiling.append(True)
            time.sleep(0.05)
            compiling.pop()
            made.append(weakref.ref(self))

    monkeypatch.setattr(launch.Kernel, "compile", Compiled)
    shared = launch.Kernel(None, Constants(), H200)
    at_once(lambda: (shared if is_shared else launch.Kernel(None, Constants(), H200))((1, 1, 1), torch.device("cpu")))
    gc.collect()
    assert [compiled() is not None for compiled in made] == [True] * (1 if is_shared else 4)
    assert not overlaps


def failing(error):
    def fail(*arguments):
        raise error

    return fail


@pytest.fixture
def gpu(driver, monkeypatch):
    """A Hopper GPU with all of its toolchain but `cuda-bindings`, which only the clusters' questions need."""
    properties = {"multiprocessor_count": H200.processors, "max_shared_mem": H200.shared_bytes}
    active = SimpleNamespace(
        get_current_target=lambda: SimpleNamespace(backend="cuda", arch=90),
        utils=SimpleNamespace(get_device_properties=lambda index: properties),
    )
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=active))
    monkeypatch.setattr(interpreter, "INTERPRETING", False)
    monkeypatch.setattr(torch.cuda, "device", lambda index: nullcontext())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda where: (9, 0))
    monkeypatch.setattr(matmul, "_cublas", lambda: None)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    yield torch.device("cuda", 99)
    for cached in (routing.route, routing._ask_toolchain, devices.gpu_facts):
        cached.cache_clear()


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (None, "cuda.bindings", None),
        (matmul, "_cublas", OSError("libcublas.so.13: cannot open shared object file")),
        (launch.Kernel, "compile", PTXASError("Value 'sm_999' is not defined for option 'gpu-name'")),
        (launch.Kernel, "_load", RuntimeError("Failed to find C compiler")),
        (launch, "current_stream", TypeError("the launcher takes other arguments")),
    ],
)
def test_a_missing_part_of_the_toolchain_costs_one_warning(gpu, monkeypatch, owner, name, error):
    if owner:
        monkeypatch.setattr(owner, name, failing(error))
    calls = [(torch.float32, ""), (torch.float16, ""), (torch.float32, "lengths")]
    with warnings.catch_warnings(record=True, action="always") as caught:
        kinds = at_once(lambda: [routing.route("auto", gpu, *call).kind for call in calls])
    assert kinds == [["native", "native", "loop"]] * 4
    assert [str(error or f"import of {name}") in str(warning.message) for warning in caught] == [True]
    with pytest.raises(ostinato.UnsupportedError, match="the toolchain failed"):
        routing.route("persistent", gpu, torch.float32, "")


def test_a_lack_of_memory_does_not_settle_the_route(gpu, monkeypatch):
    monkeypatch.setattr(devices, "resident_clusters", failing(RuntimeError("Triton Error [CUDA]: out of memory")))
    with pytest.raises(RuntimeError, match="out of memory"):
        routing.route("auto", gpu, torch.float32, "")
    monkeypatch.setattr(devices, "resident_clusters", lambda *arguments: 1)
    assert routing.route("auto", gpu, torch.float32, "").kind == "kernels"


def test_a_triton_that_has_moved_a_private_name_costs_a_warning():
    child = run_python(
        "import torch, ostinato, triton.experimental.gluon._runtime as runtime\n"
        "del runtime.GluonASTSource\n"
        "print(ostinato.engine.routing.route('auto', torch.device('cuda', 0), torch.float32, '').kind)"
    )
    assert child.stdout == "native\n", child.stderr
    assert "kernels are not in use" in child.stderr
    assert "GluonASTSource" in child.stderr
