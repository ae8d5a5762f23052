"""Finding the RNN commands among a log's other text."""

import argparse
import re
from collections.abc import Iterator
from itertools import pairwise

from ostinato.cli.driver.flags import COMMANDS, add_flags


def _any_flag() -> str:
    parser = argparse.ArgumentParser(add_help=False, conflict_handler="resolve")
    for command in ("rnn", "rnn_seq"):
        add_flags(parser, command)
    return f"(?:{'|'.join(parser._option_string_actions)})"


_NAME, _FLAG = f"(?:{'|'.join(COMMANDS)})", _any_flag()
COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
# Each match ends where a command's name begins.
START = re.compile(
    rf"""MIOpenDriver(?:\.exe)?["':]?\s+(?={_NAME}(?![\w-]))
    | (?<![/_])(?<![a-z]-)(?={_NAME}\s+-n\s+[\d,]+\s+{_FLAG}\s)  # bare as MIOpen logs it, after anyone's output
    | ^\s*(?={_NAME}(?:\s+{_FLAG}\s+\S+){{2}})  # bare with flags in any order, on a line of its own
    """,
    re.VERBOSE,
)
# MIOpen's next record, an escape in a JSON string, or a remark in brackets.
END = re.compile(r"MIOpen|\\[nrtu]|\[")
# Up to the last flag and its value, so that a mistake in between is refused and not cut off.
COMMAND = re.compile(r"""\w+(?:.*\s--?[A-Za-z?][\w-]*(?:[=\s]*(?:"[^"]*"|'[^']*'|\S[^\s"'`]*))?)?""")


def commands_in(line: str) -> Iterator[str]:
    """Each command on a line, from its name to its last value."""
    line = COLOUR.sub("", line)
    for start, end in pairwise([*(match.end() for match in START.finditer(line)), len(line)]):
        record = " ".join(END.split(line[start:end], 1)[0].split())
        if command := COMMAND.match(record):
            yield command[0]
