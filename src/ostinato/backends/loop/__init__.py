"""The back end of plain PyTorch operations, for any device and dtype. It also serves higher derivatives."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ostinato.backends import blas
from ostinato.backends.gemm import ColumnSum, Form, Gemm
from ostinato.backends.interface import Backend, Plan, Scan
from ostinato.backends.loop.scan import LoopScan
from ostinato.backends.masks import Dropout, mask_bits, mix
from ostinato.backends.problem import Problem
from ostinato.spec.layer import Layer, Precision
from ostinato.spec.sequences import Rows


class LoopPlan(Plan):
    algorithm = family = "loop"


@dataclass(frozen=True)
class LoopBackend(Backend):
    def precision(self, dtype: torch.dtype, where: torch.device) -> Precision:
        return blas.precision_of(dtype, where.type == "cuda")

    def plans(self, problem: Problem) -> list[Plan]:
        return [LoopPlan()]

    def scan(self, layer: Layer, problem: Problem, plan: Plan) -> Scan:
        return LoopScan(layer)

    def multiply(self, gemms: Sequence[Gemm], form: Form, precision: Precision, sums: Sequence[ColumnSum] = ()) -> None:
        blas.multiply_each(gemms, form, precision, sums)

    def drop(self, data: Tensor, dropout: Dropout, layer: int, rows: Rows | None = None) -> Tensor:
        step, sequence = (coordinate[:, None] for coordinate in dropout.coordinates)
        unit = torch.arange(data.shape[-1], device=data.device)
        keeps = mask_bits(mix, dropout.seed, layer, step, sequence, unit) >= dropout.threshold
        return torch.where(keeps.view(data.shape), data * dropout.scale, 0)


LOOP = LoopBackend()
