"""Print the milliseconds of the CPU workloads while other programs keep every core busy, as data loaders can."""

import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch

import ostinato
from measuring import print_table
from ostinato.cli.bench.contenders import build_contenders, draw_inputs
from ostinato.cli.bench.timing import time_eager
from ostinato.cli.bench.workloads import Workload, load_workloads

# It ends with this script, however that ends.
SPIN = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(10**6))"


@contextmanager
def busy_cores() -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(torch.get_num_threads()):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", SPIN, str(os.getpid())])).kill)
        yield


def row(name: str, workload: Workload, seconds: float) -> list[str]:
    cells = [name]
    ours, theirs = build_contenders(workload, draw_inputs(workload, "cpu"))
    for our_call, their_call in ((ours.infer, theirs.infer), (ours.train, theirs.train)):
        with ostinato.algorithm("simd"):
            time = time_eager(our_call, seconds)
        cells += [f"{time:.2f}", f"{time_eager(their_call, seconds) / time:.2f}x"]
    return cells


def main(workloads: Iterable[tuple[str, Workload]], seconds: float = 1.0) -> None:
    with busy_cores():
        rows = (row(name, workload, seconds) for name, workload in workloads if workload.steps > 1)
        print_table(["Workload", "Inference ms", "Gain", "Training ms", "Gain"], rows)


if __name__ == "__main__":
    main(load_workloads(True).items())
