"""What `ostinato run` does inside the program's processes."""

import os

from ostinato.cli.run.report import Report
from ostinato.takeover.switch import enable

REPORT_VARIABLE = "OSTINATO_RUN_REPORT"  # the number of the program's first process


def start() -> None:
    enable()
    if first_process := os.environ.get(REPORT_VARIABLE):
        Report(even_if_empty=first_process == str(os.getpid())).print_at_exit()
