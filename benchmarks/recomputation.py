"""Print training's time and memory under `ostinato.recompute`, beside the usual call's and torch.nn's.

It runs the multi-step workloads on which torch.nn trains in over 1 GB on a GPU, or over 20 MB on a CPU.
"""

from statistics import geometric_mean

import ostinato
from job_models import DEVICE
from measuring import OURS, print_table
from ostinato.cli.bench import Workload, build_contenders, draw_inputs, load_workloads, precision
from ostinato.cli.bench.timing import peak_memory, time_eager, time_replayed

LEAST_MEGABYTES = 1000 if DEVICE == "cuda" else 20


def figures(workload: Workload, least_megabytes: float) -> list[float]:
    """The three peaks and our two times. None of them if the workload is too small."""
    timer = time_replayed if DEVICE == "cuda" else time_eager
    with precision(workload), ostinato.algorithm(OURS):
        ours, baseline = build_contenders(workload, draw_inputs(workload, DEVICE))
        if (theirs := peak_memory(baseline.train, DEVICE)) < least_megabytes:
            return []
        calls = ours.train, ostinato.recompute()(ours.train)
        return [theirs, *(peak_memory(call, DEVICE) for call in calls), *map(timer, calls)]


def main(workloads: list[Workload], least_megabytes: float) -> None:
    rows, shares, factors = [], [], []
    for workload in workloads:
        if found := figures(workload, least_megabytes):
            shares.append(found[2] / found[0])
            factors.append(found[4] / found[3])
            peaks, times = ([f"{own:.{digits}f}" for own in part] for part, digits in ((found[:3], 1), (found[3:], 2)))
            rows.append([workload.name, *peaks, f"{shares[-1]:.2f}", *times, f"{factors[-1]:.2f}"])
    rows.append(
        ["Geometric mean", *[""] * 3, f"{geometric_mean(shares):.2f}", "", "", f"{geometric_mean(factors):.2f}"]
    )
    memory = ["`torch.nn` MB", "Usual MB", "Recomputed MB", "Over `torch.nn`"]
    print_table(["Workload", *memory, "Usual ms", "Recomputed ms", "Over usual"], rows)


if __name__ == "__main__":
    main(
        [own for own in load_workloads(DEVICE == "cpu").values() if own.regime not in ("cliff", "step")],
        LEAST_MEGABYTES,
    )
