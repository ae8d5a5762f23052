"""Whether the kernels are right and fast on this machine, as plain text to paste into a bug report."""

import argparse
import platform
from contextlib import closing
from importlib import metadata
from typing import Any

import torch

from ostinato import __version__
from ostinato.cli.bench.results import Row
from ostinato.cli.bench.workloads import Workload
from ostinato.cli.check.child import Child
from ostinato.cli.text import printable
from ostinato.cli.usage import positive_float

PACKAGES = ("torch", "triton", "llvmlite", "cuda-bindings")
WITHOUT_KERNELS = ("native", "loop")
SLOWER = 0.9  # below this gain; timings this short are not better than that

# Between them, these get every kernel family that a device has.
SHAPES = {
    "cuda": (
        Workload(cell="gru", input=8, hidden=24, batch=64, steps=200),
        Workload(input=40, hidden=48, batch=1000, steps=100, dtype="bfloat16"),
        Workload(input=80, hidden=250, bidirectional=True, batch=30, steps=200, extra="lengths"),
        Workload(cell="gru", input=300, hidden=1000, batch=16, steps=100, dtype="float16"),
        Workload(input=32, hidden=384, batch=4000, steps=24, dtype="float16"),
        Workload(input=256, hidden=256, batch=8, steps=1, extra="exact"),
    ),
    "cpu": (
        Workload(cell="gru", input=8, hidden=24, batch=64, steps=50),
        Workload(input=80, hidden=250, bidirectional=True, batch=7, steps=50, extra="lengths"),
        Workload(input=100, hidden=600, proj=200, batch=1, steps=50),
        Workload(input=128, hidden=128, batch=1, steps=1),
    ),
}


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="check the kernels on this machine",
        description="Run the kernels that this machine would get against float64, and race torch.nn. "
        "Exits 1 if a result is wrong, a call fails or hangs, or no kernel can run.",
    )
    parser.add_argument("--cpu", action="store_true", help="check the CPU although there is a GPU")
    parser.add_argument("--timeout", type=positive_float, default=90, metavar="SECONDS", help="for each shape (90)")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    device = torch.device("cuda" if torch.cuda.is_available() and not options.cpu else "cpu")
    versions = (f"{name} {found.version}" for name in PACKAGES for found in metadata.distributions(name=name))
    print(f"ostinato {__version__}, Python {platform.python_version()}, {', '.join(versions)}; {platform.platform()}")
    rows: list[Row] = []
    with closing(Child(device, min(options.timeout, 86400))) as child:
        for workload in SHAPES[device.type]:
            is_introduced = child.setup is not None
            rows.append(child.race(workload))
            if child.setup and not is_introduced:
                print(f"{child.setup.device}; {child.setup.software}")
            print(f"\n{workload}", *_lines(rows[-1]), sep="\n  ", flush=True)
    has_passed, verdict = _verdict(rows)
    print(f"\n{'PASSED' if has_passed else 'FAILED'}: {verdict}")
    return 0 if has_passed else 1


def _lines(row: Row) -> list[str]:
    lines = [
        f"{phase}: {race.plan}; error {max(error.ours for error in row.errors[phase].values()):.1e}; "
        f"{race.gain('eager_ms'):.2f}x as fast as torch.nn"
        for phase, race in row.races.items()
    ]
    lines += [
        f"WRONG {name}: error {own.ours:.1e}, torch.nn's {own.baseline:.1e}" for name, own in row.inaccurate.items()
    ]
    return [*lines, *map(printable, (row.traceback or row.exception or "").splitlines())]


def _verdict(rows: list[Row]) -> tuple[bool, str]:
    if failures := sum(not row.passed for row in rows):
        return False, f"{failures} of {len(rows)} shapes went wrong. Please paste all of the above into a bug report."
    races = [race for row in rows for race in row.races.values() if race.plan not in WITHOUT_KERNELS]
    if not races:
        return False, "the results are right, but no kernel runs here. ostinato.explain says why."
    slower = sum(race.gain("eager_ms") < SLOWER for race in races)
    speed = f", but {slower} of {len(races)} calls were slower than torch.nn's. Please report that" if slower else ""
    return True, f"the kernels are right on this machine{speed}."
