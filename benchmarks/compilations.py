"""Print how many kernels an H200 compiles for 200 training calls of changing batch and length. It needs no GPU.

The calls run on the meta device, where the engine plans as usual and asks for each kernel but launches none.
"""

import random
from collections.abc import Callable

import torch

import ostinato
from facts import pretended
from measuring import print_table
from ostinato.cli.bench.contenders import build_module
from ostinato.cli.bench.workloads import Workload
from ostinato.engine.choice import Choice, chosen

CALLS, MAX_STEPS, MAX_BATCH = 200, 510, 1300
WORKLOADS = [
    Workload(input=8, hidden=48),
    Workload(input=48, hidden=256),
    Workload(cell="gru", input=32, hidden=512),
    Workload(input=240, hidden=1024),
    Workload(input=8, hidden=16, layers=2),
    Workload(input=256, hidden=256, layers=2),
    Workload(input=80, hidden=256, layers=2, bidirectional=True),
]

Draw = Callable[[random.Random, int], int]
DRAWS: dict[str, Draw] = {
    "Uniform sizes": lambda generator, largest: generator.randint(1, largest),
    "Log-uniform sizes": lambda generator, largest: round(largest ** generator.random()),
}


def count(workload: Workload, draw: Draw, seed: int) -> int:
    generator, asked = random.Random(seed), []
    with chosen(Choice(backend=pretended(lambda kernel, arguments: asked.append(kernel)))):
        module = build_module(ostinato, workload, torch.empty(0, device="meta"))
        for _ in range(CALLS):
            x = torch.empty(draw(generator, MAX_STEPS), draw(generator, MAX_BATCH), workload.input, device="meta")
            module(x)[0].sum().backward()
    return len(asked)


def row(workload: Workload, seeds: int) -> list[str]:
    counts = [[count(workload, draw, seed) for seed in range(seeds)] for draw in DRAWS.values()]
    return [str(workload).split(", batch")[0], *(f"{min(own)}-{max(own)}" for own in counts)]


def main(workloads: list[Workload], seeds: int) -> None:
    print_table(["Module", *DRAWS], (row(workload, seeds) for workload in workloads))


if __name__ == "__main__":
    main(WORKLOADS, seeds=6)
