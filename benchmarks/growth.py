"""Print an LSTM's time at ten times the steps, and at ten times the batch, over its time before."""

from dataclasses import replace

from measuring import milliseconds, print_table, ratios
from ostinato.cli.bench.workloads import Workload

WORKLOADS = [
    Workload(input=16, hidden=16, batch=32, steps=500),
    Workload(input=256, hidden=256, batch=32, steps=500),
    Workload(input=256, hidden=256, layers=3, batch=8, steps=500),
]


def row(workload: Workload) -> list[str]:
    base, long, longest = (milliseconds(replace(workload, steps=times * workload.steps)) for times in (1, 10, 100))
    wide = milliseconds(replace(workload, batch=10 * workload.batch))
    return [str(workload), ratios(long, base), ratios(longest, long), ratios(wide, base)]


def main(workloads: list[Workload]) -> None:
    headings = ["Inference / training", "Ten times the steps", "Ten times those", "Ten times the batch"]
    print_table(headings, map(row, workloads))


if __name__ == "__main__":
    main(WORKLOADS)
