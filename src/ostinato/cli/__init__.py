"""The `ostinato` command. Each subcommand's module has a `register` that adds its parser and sets `run`."""

import argparse
import os
import sys
from collections.abc import Sequence

from ostinato import __version__
from ostinato.cli.bench import command as bench
from ostinato.cli.check import command as check
from ostinato.cli.driver import command as driver
from ostinato.cli.driver import replay
from ostinato.cli.run import command as run
from ostinato.cli.usage import Parser, UsageError

BROKEN_PIPE = 141  # what a shell reports for a program that SIGPIPE ends


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status. A mistake on the command line exits 2."""
    try:
        try:
            return _run(sys.argv[1:] if arguments is None else arguments)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        return BROKEN_PIPE


def _run(arguments: Sequence[str]) -> int:
    # With abbreviations, an argument of a program that is run could be refused as ambiguous.
    parser = Parser(prog="ostinato", description="Fast recurrent networks for PyTorch.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in (run, check, bench, driver, replay):
        command.register(commands)
    options = parser.parse_args(arguments, argparse.Namespace(arguments=arguments))
    try:
        return options.run(options)
    except UsageError as error:
        parser.error(str(error))
