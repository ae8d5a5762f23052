"""Predicted microseconds of what surrounds a scan."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Self

from ostinato.backends.interface import Plan
from ostinato.backends.problem import Problem
from ostinato.backends.triton.device import Device

COMPILATION_HANDICAP = 1.25  # how much faster a plan must be, to be worth one more compilation

# Input products beyond this size count as slower than they are, so that a scan which never stores them is preferred.
# That is for inference: training's record has room for them anyway.
COMFORTABLE_BYTES = 512e6
MICROSECONDS_PER_EXTRA_BYTE = 2e-6


def library_microseconds(problem: Problem, device: Device, rows: int, results: int, depth: int) -> float:
    """One product by cuBLAS for each direction."""
    tiled = max(rows, device.costs.cublas.exact_tile) if problem.precision == "exact" else rows
    arithmetic = tiled * results * depth / (device.processors * device.costs.cublas[problem.precision])
    arithmetic = max(arithmetic, rows * device.costs.cublas.row)  # narrow products are bound by their number of tiles
    moved = (rows * results + (rows + results) * depth) * problem.element_bytes
    gpu = device.costs.gpu
    return problem.directions * (gpu.launch + max(arithmetic, moved / gpu.bytes_per_microsecond))


def input_product_microseconds(problem: Problem, device: Device) -> float:
    """The library product that a forward scan needs unless it fuses it."""
    if problem.backward:
        return 0.0
    rows, results = problem.steps * problem.batch, problem.gates * problem.hidden_size
    size = problem.directions * rows * results * problem.element_bytes
    crowding = 0.0 if problem.saves else max(0.0, size - COMFORTABLE_BYTES) * MICROSECONDS_PER_EXTRA_BYTE
    return library_microseconds(problem, device, rows, results, problem.input_size) + crowding


def with_host(problem: Problem, device: Device, microseconds: float, launches: int, fuses_input: bool) -> float:
    """The mean of a persistent scan's time when replayed and when eager, where the host may be the slower."""
    products = 0 if problem.backward or fuses_input else problem.directions
    host = launches * device.costs.host.launch + products * device.costs.host.product
    return (microseconds + max(microseconds, host)) / 2


@dataclass(frozen=True)
class PredictedPlan(Plan):
    @abstractmethod
    def predict(self, problem: Problem, device: Device) -> float:
        """Microseconds, from the device's costs alone, so that those can be fitted to timings."""

    def priced(self, problem: Problem, device: Device) -> Self:
        return self.taking(self.predict(problem, device))
