"""Mistakes on the command line: one line naming the cause, and exit status 2."""

import argparse
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from ostinato.cli.text import printable


class UsageError(Exception):
    """Raised by a subcommand for flags that parse but cannot be served."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)}\n")


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def positive_float(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def output_path(text: str) -> Path:
    """Checked while parsing, so that a long run is not lost to a mistyped folder."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in an existing folder")
    return path


@contextmanager
def writing(flag: str, path: Path) -> Iterator[None]:
    """Reports a file that cannot be written against the flag that asked for it."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"{flag} cannot write {path}: {error.strerror or error}") from error
