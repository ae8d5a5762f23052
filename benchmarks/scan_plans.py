"""Where the time of `ostinato.Scan` goes on a GPU: `python scan_plans.py ChoGRU Sampler`.

For each step of `steps.py` it lists the slowest kernels of a training call. For one that runs as stages it also times
the leading layouts, beside the predictions of `backends/triton/cycle/plan.py`.
"""

import sys
from functools import partial

import torch

import ostinato
from ostinato.backends.triton.cycle import launcher, plan
from ostinato.cli.bench.timing import time_replayed
from scan_race import built, calls
from steps import SIZES, STEPS
from turns import Call, in_turns

KERNELS, LAYOUTS, SECONDS = 7, 6, 0.01


def slowest_kernels(name: str) -> tuple[list[Call], Call]:
    step, xs, state = built(STEPS[name], *SIZES[STEPS[name]])
    passes = calls(scan := ostinato.Scan(step), step, xs, state)

    def line(call: Call) -> str:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            call()
            torch.cuda.synchronize()
        events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)[:KERNELS]
        return "  us: " + "; ".join(f"{own.device_time_total:.0f} {own.count} x {own.key[:60]}" for own in events)

    return passes, lambda: "\n".join([str(ostinato.explain(scan, xs, state)), *map(line, passes)])


def forced_plan(name: str, rank: int) -> tuple[list[Call], Call]:
    """Each pass takes the plan of this rank in its own order. The process is this job's alone."""
    step, xs, state = built(STEPS[name], *(sizes := SIZES[STEPS[name]]))
    taken = []

    def only_one(*arguments: object) -> list[plan.CyclePlan]:
        plans = plan.stages_plans(*arguments)
        taken.append(plan.with_waits(plans[min(rank, len(plans) - 1)], arguments[0]))
        return taken[-1:]

    launcher.stages_plans = only_one
    passes = calls(ostinato.Scan(step), step, xs, state)

    def measure() -> str:
        if not taken:
            return ""
        inference, training = (1e3 * time_replayed(call, SECONDS) / sizes[2] for call in passes)
        forward, backward = (f"{own}, predicted {own.microseconds:.1f}" for own in (taken[0], taken[-1]))
        return f"  {inference:.1f} / {training:.1f} us a step. Forward {forward}. Backward {backward}."

    return passes, measure


if __name__ == "__main__":
    kinds = [slowest_kernels, *(partial(forced_plan, rank=rank) for rank in range(LAYOUTS))]
    for text in filter(None, in_turns([partial(kind, name) for name in sys.argv[1:] for kind in kinds])):
        print(text, flush=True)
