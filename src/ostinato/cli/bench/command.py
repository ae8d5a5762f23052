"""The flags of `ostinato bench`, and its course from workloads to reports."""

import argparse
import sys
from contextlib import nullcontext
from dataclasses import fields
from importlib.util import find_spec
from itertools import combinations
from pathlib import Path

import torch
from rich.console import Console

from ostinato.backends.cards import CARDS
from ostinato.cli.bench import report
from ostinato.cli.bench.emulating import emulating
from ostinato.cli.bench.loading import load_results
from ostinato.cli.bench.race import race, survey
from ostinato.cli.bench.results import Results
from ostinato.cli.bench.timing import DEFAULT_SECONDS
from ostinato.cli.bench.workloads import DTYPES, EXTRAS, Workload, draw_sweep, load_workloads
from ostinato.cli.usage import UsageError, output_path, positive_float, positive_int, writing
from ostinato.engine.choice import ALGORITHMS
from ostinato.testing.reference import GATES

CHART_FORMATS = (".png", ".svg", ".pdf")
CPU_SWEEP_BUDGET = 0.005
MAX_THREADS = 1024


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "bench",
        help="race torch.nn, accuracy first",
        description="Race torch.nn (cuDNN, on an NVIDIA GPU) in inference and training, after checking accuracy. "
        "On a CPU it also races ONNX Runtime and OpenVINO, where they and onnxscript are installed. "
        "By default it runs every workload that is shipped for the device. Exits 1 if a row fails.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="workloads or regimes to run (see --list)")
    add("--list", action="store_true", help="show the workloads and stop")
    add("--sweep", nargs="?", const=40, type=positive_int, metavar="COUNT", help="draw fresh shapes (40)")
    add("--seed", type=_seed, default=0, help="for the sweep, the weights and the inputs (0)")
    add(
        "--algorithm",
        choices=[name for name in ALGORITHMS if name != "native"],
        default="auto",
        help="force one of ours",
    )
    add("--cpu", action="store_true", help="race on the CPU although there is a GPU")
    add("--threads", type=positive_int, metavar="N", help="for every engine on a CPU (PyTorch's default)")
    add("--portable", action="store_true", help="use only the plain-Triton kernels")
    add("--as-gpu", choices=list(CARDS), help="run that card's plans on this GPU, on no more processors than it has")
    add("--seconds", type=positive_float, default=DEFAULT_SECONDS, help="time for each measurement (%(default)s)")

    add = parser.add_argument_group("a shape of your own", f"Unset flags are as in: {Workload()}.").add_argument
    add("--cell", choices=list(GATES))
    for size in "input", "hidden", "layers", "proj", "batch", "steps":
        add(f"--{size}", type=positive_int, metavar="N")
    add("--bidirectional", action="store_true", default=None)
    add("--dtype", choices=list(DTYPES))
    meanings = "; ".join(f"{extra}: {meaning}" for extra, meaning in EXTRAS.items())
    add("--extra", choices=list(EXTRAS), help=meanings.replace("%", "%%"))

    add = parser.add_argument_group("reports").add_argument
    add("--json", type=output_path, metavar="FILE", help="save every figure and traceback, after each row")
    add("--markdown", type=output_path, metavar="FILE", help="write the full table")
    add("--plot", type=output_path, metavar="FILE", help=f"draw the chart ({', '.join(CHART_FORMATS)})")
    add("--from", dest="saved", type=Path, metavar="FILE", help="report a saved --json file instead of measuring")


def run(options: argparse.Namespace) -> int:
    if options.plot and options.plot.suffix not in CHART_FORMATS:
        raise UsageError(f"--plot needs a name ending in one of {', '.join(CHART_FORMATS)}")
    if options.plot and not find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib: pip install matplotlib")
    _require_distinct_files(options)
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    device = torch.device("cuda" if torch.cuda.is_available() and not options.cpu else "cpu")
    if options.threads:
        torch.set_num_threads(min(options.threads, MAX_THREADS))
    if options.list:
        for workload in _select(options, device):
            console.print(f"{workload.name:16} {workload.regime:7} {workload}")
        return 0

    if options.saved:
        results = _recall(options, console)
    else:
        with emulating(options.as_gpu, device) if options.as_gpu else nullcontext():
            results = _measure(options, device, console)
    report.print_summary(console, results)
    if options.markdown:
        with writing("--markdown", options.markdown):
            options.markdown.write_text(report.markdown(results), encoding="utf-8")
    if options.plot and results.groups():
        from ostinato.cli.bench.plot import draw

        with writing("--plot", options.plot):
            draw(results, options.plot)
    elif options.plot:
        print(f"--plot did not write {options.plot}: no row passed", file=sys.stderr)
    return 0 if all(row.passed for row in results.rows) else 1


def _require_distinct_files(options: argparse.Namespace) -> None:
    files = {"--from": options.saved, "--json": options.json, "--markdown": options.markdown, "--plot": options.plot}
    for (flag, path), (other_flag, other) in combinations([item for item in files.items() if item[1]], 2):
        if path.samefile(other) if path.exists() and other.exists() else path.resolve() == other.resolve():
            raise UsageError(f"{flag} and {other_flag} name the same file, {other}")


def _measure(options: argparse.Namespace, device: torch.device, console: Console) -> Results:
    workloads = _select(options, device)
    results = Results(survey(device, options.algorithm, options.portable, options.seed, options.seconds))
    report.print_header(console, results.setup)
    for workload in workloads:
        results.rows.append(race(workload, device, results.setup))
        report.print_row(console, results.rows[-1], results.setup)
        if options.json:
            with writing("--json", options.json):
                results.save(options.json)
    return results


def _recall(options: argparse.Namespace, console: Console) -> Results:
    if options.names or options.sweep or options.json or _shape_flags(options):
        raise UsageError("--from reports a finished run, so it takes no names, --sweep, --json or shape flags")
    try:
        results = load_results(options.saved)
    except (OSError, ValueError, OverflowError, RecursionError) as error:
        raise UsageError(f"--from cannot read {options.saved} as saved results: {error}") from error
    report.print_header(console, results.setup)
    for row in results.rows:
        report.print_row(console, row, results.setup)
    return results


def _select(options: argparse.Namespace, device: torch.device) -> list[Workload]:
    if shape := _shape_flags(options):
        if options.names or options.sweep:
            raise UsageError(f"--{next(iter(shape))} describes a shape of your own: it takes no names and no --sweep")
        try:
            return [Workload(**shape)]
        except ValueError as error:
            raise UsageError(str(error)) from error
    on_cpu = device.type == "cpu"
    if options.sweep:
        pool = draw_sweep(options.seed, options.sweep, CPU_SWEEP_BUDGET if on_cpu else 1.0)
    else:
        pool = load_workloads(on_cpu)
    chosen = {} if options.names else pool
    for name in options.names:
        matches = {key: workload for key, workload in pool.items() if name in (key, workload.regime)}
        if not matches:
            raise UsageError(f"no workload or regime is called {name!r} (see --list)")
        chosen |= matches
    return list(chosen.values())


def _shape_flags(options: argparse.Namespace) -> dict:
    given = {field.name: getattr(options, field.name, None) for field in fields(Workload)}
    return {name: value for name, value in given.items() if value is not None}


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**64:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 0 to 2**64 - 1")
    return int(text)
