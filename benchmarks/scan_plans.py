"""Where the time of `ostinato.Scan` goes on a GPU: `python scan_plans.py ChoGRU Sampler`.

For each step of `steps.py` it lists the slowest kernels of a training call. For one that runs as stages it also times
the leading layouts, beside the predictions of `backends/triton/cycle/plan.py`.
"""

import sys
from unittest.mock import patch

import torch

import ostinato
from ostinato.backends.triton.cycle import launcher, plan
from ostinato.cli.bench.timing import time_replayed
from scan_race import built, calls
from steps import SIZES, STEPS

KERNELS, LAYOUTS, SECONDS = 7, 5, 0.005


def report(name: str) -> None:
    step, xs, state = built(STEPS[name], *(sizes := SIZES[STEPS[name]]))
    priced, plan_of = {}, plan.plan_of

    def noting(layout: plan.Layout, *arguments: object) -> plan.CyclePlan:
        return priced.setdefault(layout, found := plan_of(layout, *arguments)) and found

    with patch.object(plan, "plan_of", noting):
        print(ostinato.explain(scan := ostinato.Scan(step), xs, state))
    for call in calls(scan, step, xs, state):
        call()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            call()
            torch.cuda.synchronize()
        events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)[:KERNELS]
        print("  us:", "; ".join(f"{own.device_time_total:.0f} {own.count} x {own.key[:60]}" for own in events))
    for layout in sorted(priced, key=lambda own: priced[own].microseconds)[:LAYOUTS]:
        launcher.cycle_scan.cache_clear()
        with patch.object(plan, "layouts", return_value=[layout]), ostinato.algorithm("persistent"):
            times = [1e3 * time_replayed(call, SECONDS) / sizes[2] for call in calls(scan, step, xs, state)]
        print(
            f"  {layout}: predicted {priced[layout].microseconds:.1f} us a step, took {times[0]:.1f} / {times[1]:.1f}"
        )
    launcher.cycle_scan.cache_clear()


if __name__ == "__main__":
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    for name in sys.argv[1:]:
        report(name)
