"""Racing in another process, so that a kernel that hangs or crashes costs only its own row."""

import multiprocessing
from multiprocessing.connection import Connection
from typing import Any

import torch

from ostinato.cli.bench.race import race, survey
from ostinato.cli.bench.results import Row, Setup
from ostinato.cli.bench.workloads import Workload
from ostinato.compat.forking import undo_openmp_binding

TIMING_SECONDS = 0.02


def serve(connection: Connection, device: torch.device) -> None:
    connection.send(setup := survey(device, "auto", False, 0, TIMING_SECONDS))
    while True:
        connection.send(race(connection.recv(), device, setup))


class Child:
    """It starts again after any failure, which may have cost it the CUDA context."""

    def __init__(self, device: torch.device, patience: float) -> None:
        self.device, self.patience = device, patience
        self.setup: Setup | None = None
        self.process: Any = None

    def race(self, workload: Workload) -> Row:
        try:
            if self.process is None:
                self._start()
            self.connection.send(workload)
            row = self._receive()
        except TimeoutError:
            row = Row(workload, exception=f"no answer in {self.patience:g} s")
        except (EOFError, ConnectionError):
            self.process.join(self.patience)
            row = Row(workload, exception=f"the process ended with status {self.process.exitcode}")
        if row.exception:
            self.close()
        return row

    def close(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process = None

    def _start(self) -> None:
        undo_openmp_binding()
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, self.device), daemon=True)
        self.process.start()
        theirs.close()
        self.setup = self._receive()

    def _receive(self) -> Any:
        if not self.connection.poll(self.patience):
            raise TimeoutError
        return self.connection.recv()
