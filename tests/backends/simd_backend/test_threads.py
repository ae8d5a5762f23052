"""The CPU kernels among threads and processes."""

import ctypes
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch

import ostinato
from ostinato.backends.simd import threads as runtime
from ostinato.backends.simd.threads import usable_cores
from ostinato.engine.choice import chosen
from support.cases import Case, Trial, assert_identical
from support.children import run_python
from support.cpus import largest_team, simd

SET_UP = """
import os, torch, ostinato
from support.cases import Case, Trial
from support.cpus import largest_team, simd
torch.set_num_threads(2)
"""


def run_child(code):
    child = run_python(code)
    assert child.returncode == 0, child.stderr[-2000:]


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_pytorchs_number_of_threads_is_followed(threads):
    module, x = ostinato.LSTM(64, 256), torch.randn(20, 48, 64)
    torch.set_num_threads(threads)
    try:
        plan = ostinato.explain(module, x).forward[0]
    finally:
        torch.set_num_threads(1)
    assert plan.teams * plan.team == min(threads, usable_cores())


@pytest.mark.parametrize("team", [1, 2, 7])
def test_results_repeat_bitwise_with_more_threads_than_cores(team):
    trial, choice = (
        Trial(Case(hidden_size=120, batch=9, steps=200, layout="both")),
        simd(512, 14, lambda problem, plan: plan.team == team and plan.teams > 1),
    )
    wanted = trial.check(choice)
    for _ in range(6):
        assert_identical(trial.run(choice), wanted)


@pytest.mark.parametrize(("tick", "sleeps"), [(0, False), (3_000_000, True)], ids=["idle cores", "busy cores"])
def test_a_waiting_thread_sleeps_once_an_offered_core_came_back_late(monkeypatch, tick, sleeps):
    clock, slept = count(10**9, tick), []

    @ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))
    def clock_gettime(_, timespec):
        timespec[0], timespec[1] = divmod(next(clock), 10**9)

    usleep = ctypes.CFUNCTYPE(None, ctypes.c_int64)(lambda _: (slept.append(True), os.sched_yield())[1])
    addresses = dict(zip(runtime.RUNTIME, runtime._runtime_addresses(), strict=True))
    for name, stand_in in (("clock_gettime", clock_gettime), ("usleep", usleep)):
        addresses[name] = ctypes.cast(stand_in, ctypes.c_void_p).value
    monkeypatch.setattr(runtime, "_runtime_addresses", addresses.values)
    Trial(Case(hidden_size=120, steps=50)).check(simd(512, 7, lambda problem, plan: plan.team == 7))
    assert bool(slept) == sleeps


def test_several_threads_call_one_module_at_once():
    module, inputs, choice = ostinato.LSTM(8, 48, 2), torch.randn(4, 30, 5, 8), simd(accepts=largest_team)

    def results(x):
        with chosen(choice):
            y = module(x)[0]
            return y, torch.autograd.grad(y.square().sum(), list(module.parameters()))

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(results, [*inputs] * 8))
    torch.testing.assert_close(found, [*map(results, inputs)] * 8, rtol=0, atol=0)


def test_the_gil_is_released():
    """With no switching, the other thread can run only if the kernel lets it."""
    run, _ = simd(threads=1).backend.peak_call()
    start, seen, interval = threading.Event(), [], sys.getswitchinterval()
    other = threading.Thread(target=lambda: seen.append(start.wait()))
    other.start()
    sys.setswitchinterval(100)
    try:
        start.set()
        assert any(run() or seen for _ in range(2000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_a_team_that_openmp_does_not_grant_runs_as_one_thread():
    check = "trial = Trial(Case(hidden_size=48, layers=2))\nfor _ in range(6): trial.check(simd(accepts=largest_team))"
    run_child(f"import os; os.environ['OMP_THREAD_LIMIT'] = '1'\n{SET_UP}{check}")


BUSY = "threading.Thread(target=lambda: [module(x) for _ in range(8)]).start(); time.sleep({})"


@pytest.mark.parametrize(
    "before",
    ["module(x)", "torch.randn(999, 999).exp()", BUSY.format(0.02), f"module(x); {BUSY.format(0.01)}"],
    ids=["after ours", "after PyTorch's", "during a first call", "during a recording"],
)
def test_a_forked_child_does_not_wait_for_its_parents_threads(before):
    run_child(f"""{SET_UP}
import signal, threading, time
module, x = ostinato.LSTM(64, 256).requires_grad_(False), torch.randn(20, 16, 64)
with ostinato.algorithm("native"):
    wanted = module(x)[0]
{before}
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(0 if all(torch.allclose(module(x[:19])[0], wanted[:19], atol=1e-5) for _ in range(6)) else 1)
assert os.waitpid(child, 0)[1] == 0
torch.testing.assert_close(module(x)[0], wanted)
""")
