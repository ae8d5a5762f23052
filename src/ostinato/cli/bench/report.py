"""Results as text: for the terminal a row at a time, and as Markdown."""

import textwrap
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ostinato.cli.bench.results import METRICS, PHASES, Race, Results, Row, Setup, mean_gains
from ostinato.cli.bench.workloads import EXTRAS
from ostinato.cli.text import markdown_literal, printable

# Pass; ours, baseline and gain when replayed, and when eager; the two peaks; time over floor. 80 columns in all.
WIDTHS = (11, 7, 8, 6, 7, 8, 6, 6, 6, 6)
CPU_WIDTHS = (11, 9, 9, 8, 9, 9, 8)


def print_header(console: Console, setup: Setup) -> None:
    for line in _describe(setup):
        console.print(printable(line))
    console.print()
    titles = ["", "replay", "ms", "", "eager", "ms", "", "peak", "MB", "over"]
    sides = ["", *["ours", setup.baseline, "gain"] * 2, "ours", "theirs", "floor"]
    console.print(_grid(_shown([titles, sides], setup)), style="bold")


def print_row(console: Console, row: Row, setup: Setup) -> None:
    heading = Text.assemble((printable(row.workload.name), "bold cyan"), printable(f"  {row.workload}"))
    console.print(heading)
    if row.errors:
        verdict = ("INACCURATE", "bold red") if row.inaccurate else ("accurate", "green")
        ours, baseline = _worst_errors(row, PHASES)
        console.print(Text.assemble("  ", verdict, f": worst error {ours}, theirs {baseline}"))
    for problem in _problems(row):
        console.print(f"  {printable(problem)}", style="red")
    if row.races:
        console.print(_grid(_shown(([f"  {phase}", *_figures(race)] for phase, race in row.races.items()), setup)))
    for race in row.races.values():
        for name, time in race.peers.items():
            console.print(printable(f"  {name}: {_number(time)} ms, a gain of {time / race.ours['eager_ms']:.2f}x"))
    for plan in dict.fromkeys(race.plan for race in row.races.values()):
        console.print(f"  {printable(plan)}", style="dim")


def print_summary(console: Console, results: Results) -> None:
    for name, rows in results.groups().items():
        titles, *lines = _means(rows)
        title = printable(_means_title(name, rows, results.setup))
        table = Table(*titles, title=title, title_justify="left", min_width=72)
        for line in lines:
            table.add_row(*map(printable, line))
        console.print()
        console.print(table)
    if failed := [printable(row.workload.name) for row in results.rows if not row.passed]:
        console.print(f"\nFAILED, and left out of the means: {', '.join(failed)}", style="bold red")


def markdown(results: Results) -> str:
    """The whole run, with its method and hardware, as sections for a page of documentation."""
    setup, them = results.setup, results.setup.baseline
    blocks = [markdown_literal(" ".join(_describe(setup)))]
    for name, rows in results.groups().items():
        blocks += [f"### {markdown_literal(_means_title(name, rows, setup))}", _markdown_table(_means(rows))]
    for phase in PHASES:
        titles = ["Workload", "Replayed ms", them, "Gain", "Eager ms", them, "Gain", "Peak MB", them]
        peers = dict.fromkeys(name for row in results.rows if phase in row.races for name in row.races[phase].peers)
        lines = [[*titles, "Over floor", "Floor ms", *peers, "Error", them, "Plan"]]
        for row in results.rows:
            if race := row.races.get(phase):
                floor = f"{_number(race.floor.ms)} ({race.floor.bound})" if race.floor else "-"
                others = (_number(race.peers[name]) if name in race.peers else "-" for name in peers)
                lines.append(
                    [row.workload.name, *_figures(race), floor, *others, *_worst_errors(row, [phase]), race.plan]
                )
        blocks += [f"### {phase.capitalize()}", _markdown_table(_shown(lines, setup))]
    shapes = [[row.workload.name, str(row.workload), "; ".join(_problems(row)) or "accurate"] for row in results.rows]
    blocks += ["### Workloads", _markdown_table([["Workload", "Shape (input>hidden>projection)", "Verdict"], *shapes])]
    extras = {row.workload.extra for row in results.rows}
    blocks += ["\n".join(f"- `{extra}`: {meaning}." for extra, meaning in EXTRAS.items() if extra in extras)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _describe(setup: Setup) -> list[str]:
    lines = [
        f"Ostinato against {setup.baseline} on {setup.device}; {setup.software}.",
        f"Algorithm {setup.algorithm}{', plain Triton only' if setup.portable else ''}; seed {setup.seed}; "
        f"medians over {setup.seconds:g} s or three calls, with warm caches. Errors are relative L2 against float64.",
    ]
    if not (ceilings := setup.ceilings):
        return lines
    if ceilings.is_cpu:
        rate = f"{ceilings.teraflops * 1000:.0f} GFLOP/s"
        return [
            *lines,
            f"Threads for each engine: {setup.threads}. Floors use the {rate} of multiply-adds measured in this run.",
        ]
    rates = f"{ceilings.teraflops:.0f} TFLOP/s (float16) and {ceilings.terabytes_per_second:.2f} TB/s"
    return [*lines, f"Floors use {rates} as measured in this run, and {ceilings.exchange_microseconds} us a step."]


def _shown(lines: Iterable[list[str]], setup: Setup) -> list[list[str]]:
    """A CPU has no replayed times, which are the first three figures."""
    return [line if setup.is_on_gpu else [line[0], *line[4:]] for line in lines]


def _number(value: float) -> str:
    """Three significant digits, and never an exponent for a large value."""
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def _figures(race: Race) -> list[str]:
    cells = []
    for metric in METRICS:
        measured = metric in race.ours
        cells += [_number(side[metric]) if measured else "-" for side in (race.ours, race.baseline)]
        if metric != "peak_mb":
            cells.append(f"{race.gain(metric):.2f}x" if measured else "-")
    time, digits = (race.ours["replayed_ms"], 1) if "replayed_ms" in race.ours else (race.ours["eager_ms"], 2)
    return [*cells, f"{time / race.floor.ms:.{digits}f}x" if race.floor else "-"]


def _worst_errors(row: Row, phases: Iterable[str]) -> tuple[str, str]:
    errors = [error for phase in phases for error in row.errors[phase].values()]
    return f"{max(error.ours for error in errors):.1e}", f"{max(error.baseline for error in errors):.1e}"


def _problems(row: Row) -> list[str]:
    misses = ", ".join(f"{name} {e.ours:.1e} (theirs {e.baseline:.1e})" for name, e in row.inaccurate.items())
    problems = [misses and f"over the limit: {misses}", row.exception and f"raised {row.exception}"]
    return [textwrap.shorten(problem, 400) for problem in problems if problem]


def _means_title(name: str, rows: list[Row], setup: Setup) -> str:
    return f"Gain over {setup.baseline}: {len(rows)} {name} row{'s' * (len(rows) > 1)}"


def _means(rows: list[Row]) -> list[list[str]]:
    lines = [["Pass", "Measure", "Geometric mean", "Lowest"]]
    for phase in PHASES:
        for metric, mean in mean_gains(rows, phase).items():
            lowest, name = min((row.races[phase].gains[metric], row.workload.name) for row in rows)
            lines.append([phase, METRICS.get(metric, "over the fastest peer"), f"{mean:.2f}x", f"{lowest:.2f}x {name}"])
    return lines


def _grid(lines: Sequence[Sequence[str]]) -> Table:
    """Fixed widths, so that rows printed one at a time line up."""
    first, *others = WIDTHS if len(lines[0]) == len(WIDTHS) else CPU_WIDTHS
    columns = [Column(width=width + 1, justify="right", overflow="fold") for width in others]
    grid = Table.grid(Column(width=first), *columns)
    for line in lines:
        grid.add_row(*map(printable, line))
    return grid


def _markdown_table(lines: list[list[str]]) -> str:
    titles, *body = lines
    rows = [titles, ["---"] * len(titles), *body]
    return "\n".join("| " + " | ".join(map(markdown_literal, row)) + " |" for row in rows)
