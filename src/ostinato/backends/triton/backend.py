"""The back end of GPU kernels."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor

from ostinato.backends import blas
from ostinato.backends.gemm import ColumnSum, Form, Gemm
from ostinato.backends.gpu_rivalry import LEAST_UNTRIED_GAIN, cell_advantage
from ostinato.backends.interface import Backend, CycleScan, Plan, Scan
from ostinato.backends.masks import Dropout
from ostinato.backends.problem import Problem
from ostinato.backends.triton.cycle.launcher import cycle_scan
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.dropout import drop_in_place
from ostinato.backends.triton.families import FAMILIES, ranked_plans
from ostinato.backends.triton.gemm.launcher import multiply_all
from ostinato.backends.triton.overheads import COMPILATION_HANDICAP
from ostinato.backends.triton.overlap import Planned, best_chunks
from ostinato.backends.triton.stepwise.plan import library_plan
from ostinato.spec.cycle import Cycle
from ostinato.spec.layer import Layer, Precision
from ostinato.spec.network import Network
from ostinato.spec.sequences import Rows


@dataclass(frozen=True)
class TritonBackend(Backend):
    runs_fed_layers = True
    replays = resizes_replays = True
    compilation_handicap = COMPILATION_HANDICAP

    device: Device
    _refusing: set[Hashable] = field(default_factory=set, compare=False)

    def precision(self, dtype: torch.dtype, where: torch.device) -> Precision:
        return blas.precision_of(dtype, where.type == "cuda" or self.device.platform != "interpreter")

    def plans(self, problem: Problem) -> list[Plan]:
        return ranked_plans(problem, self.device)

    def scan(self, layer: Layer, problem: Problem, plan: Plan) -> Scan:
        return FAMILIES[type(plan)].scan(layer, problem, plan, self.device)

    def cycle_scan(
        self, cycle: Cycle, batch: int, precision: Precision, matrices: tuple[torch.dtype, ...]
    ) -> CycleScan:
        return cycle_scan(cycle, batch, precision, matrices, self.device)

    def multiply(self, gemms: Sequence[Gemm], form: Form, precision: Precision, sums: Sequence[ColumnSum] = ()) -> None:
        multiply_all(gemms, form, precision, self.device, sums)

    def drop(self, data: Tensor, dropout: Dropout, layer: int, rows: Rows | None = None) -> Tensor:
        drop_in_place(data, rows or Rows(0, dropout.sequences.rows), dropout, layer, self.device)
        return data

    def overlap_chunks(self, alone: Sequence[Planned], stacked: Callable[[], Planned], steps: int, trains: bool) -> int:
        return best_chunks(alone, stacked, steps, trains, self.device)

    def yields_to_native(
        self, network: Network, dtype: torch.dtype, steps: int, batch: int, trains: bool, is_cell: bool
    ) -> str:
        if is_cell:
            weights = network.cell.gates * network.hidden_size * (network.input_size + network.hidden_size)
            return cell_advantage(weights, batch, trains)
        if self.device.has_run or not batch:
            return ""
        precision, inputs = blas.precision_of(dtype, True), network.layer_input_size(network.num_layers - 1)
        layer = Layer(network.step, inputs, network.directions, dtype, precision)
        # A stack may have dropout, whose masks must not depend on whether a call trains.
        has_backward = trains or network.num_layers > 1
        passes = [Problem.of(layer, backward, batch, steps, False, False, False) for backward in {False, has_backward}]
        ours, theirs = map(sum, zip(*(_best_and_library_times(self, problem) for problem in passes), strict=True))
        is_clear = theirs > LEAST_UNTRIED_GAIN * ours
        return "" if is_clear else "the predicted gain is small, and the kernels have not been timed on such a GPU"

    def trusts(self, plan: Plan, directions: int) -> bool:
        """A wait between blocks could hang on an AMD GPU, and none has run there."""
        return self.device.platform != "hip" or plan.waiting_blocks(directions) <= 1

    def context(self, like: Tensor, is_refusing: bool = False) -> Hashable:
        """A stream belongs to one context, and so stands for it."""
        if not (self._refusing or is_refusing):
            return None
        stream = self.device.driver.stream_identity(like.get_device())
        if is_refusing:
            self._refusing.add(stream)
        return stream if stream in self._refusing else None


@lru_cache(maxsize=4096)
def _best_and_library_times(backend: TritonBackend, problem: Problem) -> tuple[float, float]:
    """A library's product and a kernel at every step is also what PyTorch's operator runs."""
    plans = [plan for plan in backend.plans(problem) if backend.trusts(plan, problem.directions)]
    return plans[0].microseconds, library_plan(problem).predict(problem, backend.device)
