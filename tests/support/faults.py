"""Faults that cost a process its CUDA context or its memory. Each function runs in a child."""

import os
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import torch

from ostinato.backends.replay import RUNS_BEFORE_RECORDING
from ostinato.backends.triton.mma.geometry import TILE_ROWS
from ostinato.engine.choice import Choice
from support.cases import Case, Trial, assert_identical
from support.standard import BY_NAME, LONG_STACK, families_here, on_cpu, standard_case, watching_launches

CONTROL_PASSED = "the sound launch passed"


def without_a_block():
    return watching_launches(lambda kernel, grid, _: (grid[0] - 1, *grid[1:]) if kernel.is_cooperative else None)


def with_a_row_that_no_block_sends():
    from ostinato.backends.triton.mma import launcher

    spread = launcher.BatchTiling
    return mock.patch.object(launcher, "BatchTiling", lambda *fields: spread(*fields)._replace(tile_rows=TILE_ROWS + 1))


# For each variant, the one bound that is lowered, so that only its wait can be what traps, and how to break a launch.
WAITS = {
    "triton_persistent": ("ostinato.backends.triton.persistent.exchange.MAX_POLLS", without_a_block),
    "triton_persistent_counted": ("ostinato.backends.triton.persistent.exchange.MAX_POLLS", without_a_block),
    "mma_grid_no_clusters": ("ostinato.backends.triton.mma.exchange.MAX_POLLS", without_a_block),
    "hopper_wide": ("ostinato.backends.triton.language.ptx.MAX_POLLS", without_a_block),
    "mma_cluster_32_units": ("ostinato.backends.triton.language.ptx.MAX_BARRIER_TRIES", with_a_row_that_no_block_sends),
}
LOWERED_BOUND = 1 << 15


def launch_broken(name):
    """A sound call and then a broken one, which should end in a CUDA error."""
    import triton.language as tl

    variant, (bound, breaking) = BY_NAME[name], WAITS[name]

    # A plain-Triton team would take over the sequences of a broken one, so there must be only one.
    sizes = {"batch": 19} if variant.has_roles else {"batch": 7, "hidden_size": 75 + 500 * ("counted" in name)}
    trial, choice = Trial(standard_case(variant, "tf32", **sizes, trains=False)), variant.choice
    with ExitStack() as stack:
        # The disk cache may not see the bound: it must neither serve this kernel nor keep it.
        os.environ["TRITON_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch(bound, tl.constexpr(LOWERED_BOUND)))
        trial.check(choice)
        print(CONTROL_PASSED, flush=True)
        with breaking():
            trial.run(choice)
        torch.cuda.synchronize()


def run_out_of_memory():
    """Under rising limits, so that the error strikes at different allocations."""
    calls = [(standard_case(variant, "tf32"), variant.choice) for variant in families_here()]
    for case, choice in [*calls, (LONG_STACK, Choice())]:
        # An output of 16 MB gets memory of its own, if no tensor that stays has settled in a larger block.
        torch.cuda.empty_cache()
        trial = Trial(replace(case, steps=2**22 // (case.batch * case.hidden_size)))
        wanted, errors = on_cpu(trial.run(choice)), 0
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        torch.cuda.reset_peak_memory_stats()
        trial.run(choice)
        needed, total = torch.cuda.max_memory_reserved() - before, torch.cuda.mem_get_info()[1]
        for share in (0.0, 0.3, 0.6, 0.9):
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction((before + share * needed) / total)
            try:
                trial.run(choice)
            except torch.OutOfMemoryError:
                errors += 1
            torch.cuda.set_per_process_memory_fraction(1.0)
            assert_identical(on_cpu(trial.run(choice)), wanted)
        assert errors, f"{case} never ran out of memory"


def run_on_few_processors(processors=16):
    """A green context owns only some. The calls' replays are recorded outside it."""
    trials = [Trial(Case(tf32=True, hidden_size=hidden, batch=8, steps=20, device="cuda")) for hidden in (512, 1024)]
    for trial in trials * (RUNS_BEFORE_RECORDING + 2):
        trial.run(Choice())
    before = [str(trial.explain(Choice())) for trial in trials]
    torch.cuda.synchronize()
    context = torch.cuda.GreenContext.create(num_sms=processors, device_id=0)
    with torch.cuda.stream(context.Stream()):
        for trial in trials:
            trial.check(Choice())
        torch.cuda.synchronize()
        assert before != [str(trial.explain(Choice())) for trial in trials]
    assert before == [str(trial.explain(Choice())) for trial in trials]
    with trials[0].settings(Choice()), torch.no_grad():
        wanted = trials[0].forward()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # after a refusal, each call asks for its context
            results = trials[0].forward()
    graph.replay()
    assert_identical(results, wanted)
