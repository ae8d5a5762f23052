"""Broken launches, small devices, crowded GPUs and exhausted memory."""

import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from ostinato.backends.triton.backend import TritonBackend
from ostinato.backends.triton.families import ranked_plans
from ostinato.engine.choice import Choice
from support import crowding, faults
from support.cases import Trial, assert_identical
from support.children import run_python
from support.standard import BY_NAME, DEVICE, facts_of, on_cpu, standard_case, watching_launches
from support.variants import FAMILIES

pytestmark = pytest.mark.gpu

TRAP_ERRORS = ("unspecified launch failure", "illegal instruction")


@pytest.mark.wave("long")
def test_a_crowded_gpu_gives_the_same_bits(calls=10_000):
    """Two processes share the calls, and each call launches at least two scans."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        started = other.submit(crowding.backend.synchronize)
        ours = crowding.prepare()
        started.result()
        theirs = other.submit(crowding.prepare).result()
        assert all(digests == ours[0] for digests in ours + theirs)
        their_differences = other.submit(crowding.crowd, calls // 2)
        assert (crowding.crowd(calls // 2), their_differences.result()) == ({}, {})


@pytest.mark.wave("long")
@pytest.mark.parametrize("variant", [BY_NAME[name] for name in faults.WAITS], ids=str)
def test_a_broken_launch_traps(variant):
    """With the bound as shipped it would take minutes, so a wait that ignores the lowered one times out."""
    child = run_python(f"from support.faults import launch_broken; launch_broken('{variant}')", timeout=90)
    assert faults.CONTROL_PASSED in child.stdout, child.stderr[-2000:]
    assert any(error in child.stderr for error in TRAP_ERRORS), child.stderr[-2000:]


def with_more_processors(device):
    clusters = tuple(8 * count for count in device.resident_clusters)
    return replace(device, processors=8 * device.processors, resident_clusters=clusters)


def with_more_shared_memory(device):
    return replace(device, shared_bytes=2 * device.shared_bytes)


def is_too_large(plan, problem, device):
    if not plan.family.startswith("mma"):
        return plan.blocks > 1 and plan.teams * plan.blocks * problem.directions > device.processors
    blocks = plan.teams * plan.team.blocks * plan.directions_at_once * plan.team.is_global
    return blocks > device.processors or 1024 * plan.team.shared_kilobytes > device.shared_bytes


@pytest.mark.wave("medium")
@pytest.mark.parametrize(
    ("variant", "batch", "enlarged", "refuser"),
    [
        (BY_NAME["triton_persistent"], 1201, with_more_processors, "launcher"),
        (BY_NAME["mma_grid_in_clusters"], 251, with_more_processors, "launcher"),
        (BY_NAME["mma_grid_in_clusters"], 251, with_more_processors, "driver"),
        (BY_NAME["mma_cluster_32_units"], 19, with_more_shared_memory, "launcher"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_plan_that_wants_more_than_there_is_gives_way(variant, batch, enlarged, refuser, monkeypatch):
    """In both passes, the first plan is one for a larger device."""
    greedy = []

    def ranked_after_a_greedy_one(problem, device):
        own = (plan for plan in ranked_plans(problem, enlarged(device)) if variant.accepts(problem, plan))
        greedy.append(next(plan for plan in own if is_too_large(plan, problem, device)))
        return [greedy[-1], *ranked_plans(problem, device)]

    def skip_our_count(kernel, grid, arguments):
        """As in a context that owns only some of the processors, which only the launch finds out."""
        monkeypatch.setattr(kernel, "is_cooperative", False)

    monkeypatch.setattr("ostinato.backends.triton.backend.ranked_plans", ranked_after_a_greedy_one)
    trial = Trial(standard_case(variant, "tf32", batch=batch, steps=5))
    # New, so that nothing is cached, and so that later tests do not find their stream marked as one that refuses.
    backend = TritonBackend(facts_of(DEVICE))
    choice = Choice("persistent", False, lambda *candidate: variant.accepts(*candidate), backend=backend)
    with watching_launches(skip_our_count) if refuser == "driver" else nullcontext():
        trial.verify(on_cpu(trial.run(choice)), choice)
    explanation = trial.explain(choice)
    assert {plan in greedy for plan in explanation.forward + explanation.backward} == {False}
    assert len(greedy) >= 2


@pytest.mark.wave("medium")
def test_a_replayed_call_takes_the_next_plan_in_a_context_with_few_processors():
    child = run_python("from support.faults import run_on_few_processors; run_on_few_processors()", timeout=150)
    assert child.returncode == 0, child.stderr[-2000:]


@pytest.mark.wave("medium")
def test_the_call_after_running_out_of_memory_works():
    child = run_python("from support.faults import run_out_of_memory; run_out_of_memory()", timeout=120)
    assert child.returncode == 0, child.stderr[-2000:]


@pytest.mark.parametrize("variant", FAMILIES, ids=str)
def test_the_call_after_a_failure_of_any_one_allocation_works(variant, monkeypatch):
    """The calls between are recorded and replayed, so the failures meet those paths too."""
    trial, countdown = Trial(standard_case(variant, "tf32", steps=8)), iter(())  # a length that has no replay yet

    def failing(allocate):
        def allocate_or_fail(*arguments, **options):
            if next(countdown, None) == 0:
                raise torch.OutOfMemoryError("planted")
            return allocate(*arguments, **options)

        return allocate_or_fail

    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch, "zeros"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, failing(getattr(owner, name)))
    wanted = on_cpu(trial.run(variant.choice))
    for allocations in itertools.count():
        countdown = itertools.count(allocations, -1)
        try:
            trial.run(variant.choice)
        except torch.OutOfMemoryError:
            assert_identical(on_cpu(trial.run(variant.choice)), wanted)
        else:
            break
    countdown = iter(())
    assert allocations >= 5
