"""Comparing a job's results with the float64 oracle, by MIOpen's metric and tolerances."""

import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from ostinato.cli.driver.data import Data
from ostinato.cli.driver.flags import Job
from ostinato.phases.flat import flatten_weights, pieces_of
from ostinato.testing import reference

RESULTS = {"forward": ("y", "hy", "cy"), "data": ("dx", "dhx", "dcx"), "weights": ("dw",)}
# What MIOpenDriver prints on success and on failure, spelling included, since scripts search for it.
LABELS = {
    "y": ("Forward RNN", "Forward RNN"),
    "hy": ("final hidden", "final hidden state"),
    "cy": ("final cell", "final cell state"),
    "dx": ("Backward RNN Data", "Backward RNN Data"),
    "dhx": ("initial hidden state", "difference at inital hidden state"),
    "dcx": ("inital cell state", "difference at inital cell state"),
    "dw": ("Backward RNN Weights", "Backward RNN Weights"),
}
# A few large entries set the scale of MIOpen's metric, so at 5e-2 it can pass a result of zeros. That has a relative
# error of 1, and right results of 2,385 random lines reached 0.057 (bfloat16, on a CPU).
GROSS_ERROR = 0.25
HIGHEST_DROPOUT = 0.5  # above it each layer multiplies rounding errors, and right results can have gross ones
FEWEST_UNITS = 8  # with fewer, one weight's gradient can be all cancellation, so dw is judged as a whole
# NumPy's products use every core but its other operations one, so a large batch runs in one part for each core.
MOST_PARTS = 16  # each keeps its own weight gradients
FEWEST_ROWS = 8


class Comparison(NamedTuple):
    name: str
    error: float
    tolerance: float
    worst_tensor: str  # the result itself, or one weight's part of dw
    relative_error: float  # of that tensor
    relative_tolerance: float

    @property
    def passes(self) -> bool:
        return self.error <= self.tolerance and self.relative_error <= self.relative_tolerance

    @property
    def verdict(self) -> str:
        """MIOpen's error, and the reason for a failure that it does not explain."""
        if self.passes or self.error > self.tolerance:
            return f"{self.error:g}"
        reason = f"{self.worst_tensor}: relative L2 error {self.relative_error:.3g} > {self.relative_tolerance}"
        return f"{self.error:g} ({reason})"

    def __str__(self) -> str:
        passed, failed = LABELS[self.name]
        return f"{passed} Verifies on CPU and GPU" if self.passes else f"{failed} FAILED: {self.verdict}"


def rms_range(got: Tensor, want: Tensor) -> float:
    """The root mean square of the difference, over the largest magnitude in either. Infinite for a NaN."""
    if not want.numel():
        return 0.0
    got = got.double()
    largest = max(sys.float_info.min, *(abs(float(bound)) for values in (got, want) for bound in values.aminmax()))
    error = float(torch.dist(got, want)) / math.sqrt(want.numel()) / largest
    return math.inf if math.isnan(error) else error


def relative_l2(got: Tensor, want: Tensor) -> float:
    """The norm of the difference over that of `want`, or over that of values which `got`'s dtype can barely hold."""
    underflow = torch.finfo(got.dtype).smallest_normal * math.sqrt(max(want.numel(), 1))
    return float(torch.dist(got.double(), want)) / max(float(want.norm()), underflow)


def compare(job: Job, results: dict[str, Tensor], expected: dict[str, Tensor]) -> list[Comparison]:
    """Every result of the job's phases. Both sides have y and dx packed, and dw in MIOpen's layout."""
    tolerance = 1e-6 if job.dtype == torch.float32 else 5e-2
    relative_tolerance = GROSS_ERROR if job.description.dropout <= HIGHEST_DROPOUT else math.inf
    by_weight = job.description.hidden_size >= FEWEST_UNITS
    weight_sizes = {piece.name: math.prod(piece.shape) for piece in pieces_of(job.description, "miopen")}

    def comparison(name: str) -> Comparison:
        got, want = results[name], expected[name]
        sizes = weight_sizes if name == "dw" and by_weight else {name: len(want)}
        errors = map(relative_l2, *(side.split(list(sizes.values())) for side in (got, want)))
        worst_error, worst_tensor = max(zip(errors, sizes, strict=True))
        return Comparison(name, rms_range(got, want), tolerance, worst_tensor, worst_error, relative_tolerance)

    return [comparison(name) for phase in job.phases for name in RESULTS[phase] if name in expected]


def part_count(batch: int) -> int:
    parts = min(MOST_PARTS, os.cpu_count() or 1)
    return parts if batch >= FEWEST_ROWS * parts else 1


def expected_results(data: Data) -> dict[str, Tensor]:
    job, description = data.job, data.job.description
    weights = {name: weight.double().numpy() for name, weight in data.weights.items()}
    given = dict(zip(("x", "hx", "cx"), (data.grid(data.x), *data.initial), strict=False))
    if job.runs_backward:
        dy, *final = data.output_gradients
        given |= zip(("dy", "dhy", "dcy"), (data.grid(dy), *final), strict=False)
    size = -(-job.batch // part_count(job.batch))

    def run_part(first_row: int) -> reference.Result:
        rows = slice(first_row, first_row + size)
        arrays: dict[str, Any] = {name: tensor[:, rows].double().numpy() for name, tensor in given.items()}
        dropout: dict[str, Any] = {"dropout": description.dropout, "seed": job.seed, "first_row": first_row}
        return reference.run(description.cell, weights, lengths=data.lengths[rows].numpy(), **dropout, **arrays)

    blas_threads = (os.cpu_count() or 1) // part_count(job.batch)  # more would only wait for each other
    with threadpool_limits(blas_threads, "blas"), ThreadPoolExecutor(MOST_PARTS) as threads:
        parts = list(threads.map(run_part, range(0, job.batch, size)))
    expected = {}
    for name in RESULTS["forward"] + RESULTS["data"]:
        if getattr(parts[0], name) is not None:
            whole = torch.cat([torch.from_numpy(getattr(part, name)) for part in parts], 1)
            expected[name] = data.packed(whole) if name in ("y", "dx") else whole
    if "weights" in job.phases:
        sums = {name: torch.as_tensor(sum(part.dweights[name] for part in parts)) for name in weights}
        expected["dw"] = flatten_weights(description, sums, "miopen")
    return expected
