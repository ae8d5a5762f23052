"""Compile the scans that each workload would get first on other GPUs, and print what they spill. It needs no GPU.

It exits 1 if one cannot load or spills too much. Give card names to compile only for those.
"""

import multiprocessing
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
import triton

import ostinato
from facts import device_of, pretended
from measuring import print_table
from ostinato.cli.bench import Workload, load_workloads, precision
from ostinato.cli.bench.contenders import build_module
from ostinato.cli.bench.workloads import DTYPES
from ostinato.engine.choice import Choice, chosen

ONE_OF_EACH_TARGET = ("a100", "rtx3090", "rtx4090", "b200", "rtx5090")
# Of a thread. The registers of each role are fitted to Hopper's assembler, and Blackwell's needs more.
MOST_SPILLED_BYTES, MOST_ON_BLACKWELL = 64, 256


class Scan(NamedTuple):
    label: str
    shared_bytes: int
    spilled_bytes: int


def spilled_bytes(binary: bytes) -> int:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return max(map(int, re.findall(r"STACK:(\d+)", usage)))


def scans_of(card: str, name: str, workload: Workload) -> list[Scan]:
    """Of inference and training, which run on the meta device."""
    scans = []

    def compile_scan(kernel: Any, arguments: tuple[Any, ...]) -> None:
        if kernel.function.__name__.endswith("_scan"):
            compiled = kernel.compile(arguments)
            scans.append(Scan(f"{name} {compiled.name}", compiled.metadata.shared, spilled_bytes(compiled.kernel)))

    x = torch.empty(workload.steps, workload.batch, workload.input, dtype=DTYPES[workload.dtype], device="meta")
    with chosen(Choice(backend=pretended(compile_scan, device_of(card)))), precision(workload):
        module = build_module(ostinato, workload, x)
        with torch.no_grad():
            module(x)
        module(x)[0].sum().backward()
    return scans


def main(cards: Sequence[str], workloads: dict[str, Workload]) -> int:
    rows, faults = [], []
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = {card: [pool.submit(scans_of, card, *item) for item in workloads.items()] for card in cards}
        for card, own in jobs.items():
            scans, device = [scan for job in own for scan in job.result()], device_of(card)
            spills = [scan.spilled_bytes for scan in scans]
            rows.append([card, f"sm_{device.arch}", *map(str, (len(scans), sum(map(bool, spills)), max(spills)))])
            most = MOST_ON_BLACKWELL if int(device.arch) >= 100 else MOST_SPILLED_BYTES
            for scan in scans:
                if scan.shared_bytes > device.shared_bytes or scan.spilled_bytes > most:
                    faults.append(f"{card}: {scan}")
    print_table(["Card", "Target", "Scans", "That spill", "Most bytes"], rows)
    print(*faults, sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    usual = {name: own for name, own in load_workloads(False).items() if own.regime != "cliff"}
    sys.exit(main(sys.argv[1:] or ONE_OF_EACH_TARGET, usual))
