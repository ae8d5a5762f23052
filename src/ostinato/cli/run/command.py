"""Running an unchanged program with `ostinato.enable()`, as `python` would run it."""

import argparse
import os
import sys
from itertools import dropwhile
from pathlib import Path
from typing import Any, NoReturn

from ostinato.cli.run.inside import REPORT_VARIABLE
from ostinato.cli.usage import UsageError
from ostinato.compat.forking import undo_openmp_binding


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a Python program with its RNNs on Ostinato",
        usage="%(prog)s [--report] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        description="Run a Python program, and the Python processes that it starts, with ostinato.enable(). "
        "With torchrun: torchrun --nproc-per-node 2 -m ostinato run train.py",
        allow_abbrev=False,
    )
    parser.add_argument("--report", action="store_true", help="end with a table of the RNN calls, on standard error")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the program and its own arguments")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> NoReturn:
    """This process becomes the program's, so its status and signals need no passing on."""
    # The parser has dropped or moved any "--", which may be the program's.
    words = [
        *dropwhile(lambda word: word in ("--report", "--"), options.arguments[options.arguments.index("run") + 1 :])
    ]
    if words in ([], ["-m"]):
        raise UsageError("run needs a script, or -m and a module")
    folders = filter(None, (str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")))
    settings = {"PYTHONPATH": os.pathsep.join(folders), REPORT_VARIABLE: str(os.getpid()) if options.report else ""}
    unbuffered = ["-u"] * getattr(sys.stdout, "write_through", False)  # as torchrun asks
    undo_openmp_binding()
    os.execve(sys.executable, [sys.executable, *unbuffered, *words], os.environ | settings)
