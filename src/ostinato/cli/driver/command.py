"""`ostinato rnn_seq` and `ostinato rnn`, in each dtype."""

import argparse
import shlex

from ostinato.cli.driver.execution import execute
from ostinato.cli.driver.flags import COMMANDS, add_flags, job_of

HEADINGS = {"forward": "Forward", "data": "Backward Data", "weights": "Backward Weights"}


def register(commands: argparse._SubParsersAction) -> None:
    for command, dtype in COMMANDS.items():
        summary = f"MIOpenDriver's {command}, in {str(dtype).removeprefix('torch.')}"
        description = f"{summary}. Defaults are in brackets. Exits 1 if a comparison fails, and 2 for bad flags."
        parser = commands.add_parser(command, help=summary, description=description, add_help=False, allow_abbrev=False)
        parser.add_argument("-h", "--help", "-?", action="help", help="list the flags")
        parser.set_defaults(run=run)
        add_flags(parser, command)


def run(options: argparse.Namespace) -> int:
    job = job_of(options)
    outcome = execute(job, lambda: print(shlex.join(["ostinato", *options.arguments]), flush=True))
    print(f"Ran on {outcome.device}: {outcome.algorithm}")
    for phase, timing in outcome.timings.items():
        print(f"{HEADINGS[phase]} RNN time results:")
        print(f"GPU Kernel Time Elapsed: {timing.device:f} ms")
        if job.wall_clock:
            print(f"Wall-clock Time Elapsed: {timing.wall:f} ms")
    for comparison in outcome.comparisons:
        print(comparison)
    return 0 if outcome.passes else 1
