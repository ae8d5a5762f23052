"""`ostinato replay`: run each distinct RNN command of a MIOpen log."""

import argparse
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from ostinato.cli.driver.execution import Outcome, execute
from ostinato.cli.driver.flags import PHASES, Job, add_flags, job_of
from ostinato.cli.driver.log import commands_in
from ostinato.cli.text import printable
from ostinato.cli.usage import UsageError, positive_int

UNWRAPPED_WIDTH = 10_000  # so that a file has one line for each command
NARROW_WIDTH = 160  # under which three columns of text would leave a command no room


@dataclass
class Entry:
    text: str
    job: Job | None
    lines: int = 0
    refusal: str = ""
    outcome: Outcome | None = None


class _RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "replay",
        help="run the RNN commands of a MIOpen log",
        description="Run each distinct RNN command in a log made with MIOPEN_ENABLE_LOGGING_CMD=1, and print one "
        "table. Exits 1 if a comparison fails, or else 2 if a command is refused.",
    )
    parser.set_defaults(run=run)
    parser.add_argument("log", type=Path, metavar="LOG", help="a UTF-8 text file")
    parser.add_argument("-V", "--verify", type=int, choices=range(2), help="replaces each command's -V")
    parser.add_argument("-i", "--iter", type=positive_int, metavar="N", help="replaces each command's -i")


def run(options: argparse.Namespace) -> int:
    overrides = [f"--{name}={value}" for name in ("verify", "iter") if (value := getattr(options, name)) is not None]
    try:
        with options.log.open(encoding="utf-8-sig", errors="replace") as lines:
            entries = read_entries(lines, overrides)
    except OSError as error:
        raise UsageError(f"cannot read {options.log}: {error.strerror}") from error
    if not entries:
        raise UsageError(f"{options.log} has no RNN commands; it must be UTF-8, from MIOPEN_ENABLE_LOGGING_CMD=1")
    progress = Console(stderr=True)
    for entry in track(entries, "Replaying", console=progress, transient=True, disable=not progress.is_terminal):
        try:
            entry.outcome = execute(entry.job) if entry.job else None
        except UsageError as error:
            entry.refusal = str(error)
    _print_table(entries)
    if any(entry.outcome and not entry.outcome.passes for entry in entries):
        return 1
    return 2 if any(entry.refusal for entry in entries) else 0


def read_entries(lines: Iterable[str], overrides: list[str]) -> list[Entry]:
    """Commands that describe the same job are one entry, however they spell it."""
    entries: dict[Job | str, Entry] = {}
    by_text: dict[str, Entry] = {}
    for line in lines:
        for text in commands_in(line):
            if text not in by_text:
                entry = _parsed(text, overrides)
                by_text[text] = entries.setdefault(entry.job or text, entry)
            by_text[text].lines += 1
    return list(entries.values())


def _parsed(text: str, overrides: list[str]) -> Entry:
    parser = _RaisingParser(add_help=False, allow_abbrev=False)
    try:
        command, *arguments = shlex.split(text)
        add_flags(parser, command)
        job = job_of(parser.parse_args(arguments + overrides))
    except (UsageError, ValueError) as error:
        return Entry(text, None, refusal=str(error))
    # Every row is timed alike, and a log never decides that files are written.
    return Entry(text, replace(job, times=True, wall_clock=1, dumps=False))


def _print_table(entries: list[Entry]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = UNWRAPPED_WIDTH
    is_narrow = console.width < NARROW_WIDTH
    devices = {entry.outcome.device for entry in entries if entry.outcome}
    headings = ["lines", *(f"{phase} ms" for phase in PHASES)]
    numbers = [Column(each.replace(" ", "\n") if is_narrow else each, justify="right") for each in headings]

    def arranged(*texts: str) -> list[str]:
        return ["\n".join(filter(None, texts))] if is_narrow else [*texts]

    first, *others = (Column(each, overflow="fold") for each in arranged("command", "algorithm", "result"))
    title = "".join(f"Ran on {device}" for device in devices)
    table = Table(first, *numbers, *others, title=title, title_justify="left", show_lines=is_narrow)
    for entry in entries:
        timings, algorithm = (entry.outcome.timings, entry.outcome.algorithm) if entry.outcome else ({}, "")
        times = [f"{timings[phase].device:.3f}" if phase in timings else "" for phase in PHASES]
        command, *findings = arranged(printable(entry.text), algorithm, printable(_result(entry)))
        table.add_row(command, str(entry.lines), *times, *findings)
    console.print(table)


def _result(entry: Entry) -> str:
    if entry.outcome is None:
        return f"refused: {entry.refusal}"
    comparisons = entry.outcome.comparisons
    if failed := [f"{each.name} {each.verdict}" for each in comparisons if not each.passes]:
        return f"FAILED: {', '.join(failed)}"
    return f"verified ({max(each.error for each in comparisons):.0e})" if comparisons else "not verified"
