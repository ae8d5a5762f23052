"""Print an LSTM's time at ten times the steps and at ten times the batch, over its time at neither."""

from dataclasses import replace

from measuring import milliseconds, print_table, ratios
from ostinato.cli.bench.workloads import Workload

WORKLOADS = [
    Workload(input=16, hidden=16, batch=32, steps=500),
    Workload(input=256, hidden=256, batch=32, steps=500),
    Workload(input=256, hidden=256, layers=3, batch=8, steps=500),
]


def row(workload: Workload) -> list[str]:
    base = milliseconds(workload)
    larger = replace(workload, steps=10 * workload.steps), replace(workload, batch=10 * workload.batch)
    return [str(workload), *(ratios(milliseconds(each), base) for each in larger)]


def main(workloads: list[Workload]) -> None:
    print_table(["Inference / training", "Ten times the steps", "Ten times the batch"], map(row, workloads))


if __name__ == "__main__":
    main(WORKLOADS)
