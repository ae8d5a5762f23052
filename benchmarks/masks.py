"""Print the time of calls with lengths, resets or packed input, over the dense call's."""

from dataclasses import replace

import torch

from measuring import DEVICE, milliseconds, print_table, ratios
from ostinato.cli.bench.workloads import Workload

WORKLOADS = [
    Workload(input=80, hidden=256, bidirectional=True, batch=32, steps=500),
    Workload(input=300, hidden=256, batch=300, steps=100),
    Workload(cell="gru", input=64, hidden=128, bidirectional=True, batch=2048, steps=100),
    Workload(cell="gru", input=8, hidden=24, batch=64, steps=500),
]
HEADINGS = ["Full `lengths`", "Ragged", "Ragged, half as long", "`resets`", "Packed, full", "Packed, ragged"]


def row(workload: Workload) -> list[str]:
    packed, full = replace(workload, extra="packed"), torch.full((workload.batch,), workload.steps, device=DEVICE)
    order = torch.randperm(workload.batch, generator=torch.Generator().manual_seed(0))
    ragged = torch.tensor(packed.lengths)[order].to(DEVICE)
    dense = milliseconds(workload)
    masked = [
        *(milliseconds(workload, lengths=lengths) for lengths in (full, ragged, ragged // 2)),
        milliseconds(replace(workload, extra="resets")),
        milliseconds(packed, lengths=full),
        milliseconds(packed),
    ]
    return [str(workload), *(ratios(times, dense) for times in masked)]


def main(workloads: list[Workload]) -> None:
    print_table(["Inference / training", *HEADINGS], map(row, workloads))


if __name__ == "__main__":
    main(WORKLOADS)
