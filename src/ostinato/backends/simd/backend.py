"""The back end of CPU kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm
import torch
from torch import Tensor

from ostinato.backends import blas
from ostinato.backends.gemm import ColumnSum, Form, Gemm
from ostinato.backends.interface import Backend, CycleScan, Plan, Scan
from ostinato.backends.masks import Dropout
from ostinato.backends.problem import Problem
from ostinato.backends.simd import peak
from ostinato.backends.simd.compiler import source_digest
from ostinato.backends.simd.cpu import Cpu, this_cpu
from ostinato.backends.simd.cycle_launcher import simd_cycle
from ostinato.backends.simd.dropout import drop_in_place
from ostinato.backends.simd.gemm import multiply
from ostinato.backends.simd.launcher import SimdScan
from ostinato.backends.simd.plan import simd_plans
from ostinato.backends.simd.rivalry import native_advantage
from ostinato.backends.simd.threads import usable_cores
from ostinato.cells import LSTM
from ostinato.cells.tracing import trace
from ostinato.spec.cycle import Cycle
from ostinato.spec.layer import Layer, Precision
from ostinato.spec.network import Network
from ostinato.spec.sequences import Rows


@dataclass(frozen=True)
class SimdBackend(Backend):
    outruns_library = True
    replays = True
    least_piece_bytes = 2**22

    cpu: Cpu
    threads: int

    def precision(self, dtype: torch.dtype, where: torch.device) -> Precision:
        return "double" if dtype == torch.float64 else blas.precision_of(dtype, False)

    def plans(self, problem: Problem) -> list[Plan]:
        return sorted(simd_plans(problem, self.cpu, self.threads), key=lambda plan: plan.microseconds)

    def scan(self, layer: Layer, problem: Problem, plan: Any) -> Scan:
        return SimdScan(layer, problem, plan, self.cpu, self.threads)

    def cycle_scan(
        self, cycle: Cycle, batch: int, precision: Precision, matrices: tuple[torch.dtype, ...]
    ) -> CycleScan:
        return simd_cycle(cycle, batch, self.cpu, self.threads)

    def multiply(self, gemms: Sequence[Gemm], form: Form, precision: Precision, sums: Sequence[ColumnSum] = ()) -> None:
        for gemm in gemms:
            multiply(gemm, form, self.cpu, self.threads)
        blas.multiply_each((), form, precision, sums)

    def drop(self, data: Tensor, dropout: Dropout, layer: int, rows: Rows | None = None) -> Tensor:
        drop_in_place(data, dropout, layer, self.cpu, self.threads)
        return data

    def yields_to_native(
        self, network: Network, dtype: torch.dtype, steps: int, batch: int, trains: bool, is_cell: bool
    ) -> str:
        return native_advantage(network, dtype, steps, batch, trains, is_cell, self.cpu)

    def peak_call(self) -> tuple[Callable[[], Any], int]:
        return peak.peak_call(self.cpu, self.threads)


def backends_of_this_cpu() -> Callable[[torch.dtype, int], Backend | str]:
    """A function of the dtype and of PyTorch's number of threads."""
    llvm.check_jit_execution()
    source_digest()
    trace(LSTM)  # so that whatever is missing raises here, and not in the middle of a call
    cpu, cores = this_cpu(), usable_cores()
    return lambda dtype, threads: SimdBackend(cpu, min(threads, cores))
