"""Errors of both sides against float64, for the outputs and every gradient."""

from dataclasses import dataclass, replace
from types import ModuleType

import torch
from torch import Tensor

import ostinato
from ostinato.cli.bench.contenders import Contender, Inputs, build_module
from ostinato.cli.bench.workloads import Workload
from ostinato.testing.accuracy import is_accurate, relative_error

# Hidden values that the float64 run may hold, about 5 GB with cuDNN's reserve. Most workloads fit whole.
CHECKED_VALUES = 2**26


@dataclass(frozen=True)
class TensorError:
    ours: float
    baseline: float
    accurate: bool


def check_accuracy(workload: Workload, ours: torch.nn.RNNBase, inputs: Inputs) -> dict[str, dict[str, TensorError]]:
    """Errors by pass ("inference", "training") and tensor. Call it under `precision(workload)`.

    Both sides run the whole batch. On a large workload dy is zero outside a spread of rows, so float64 needs to run
    only those rows to know every weight gradient.
    """
    count = min(workload.batch, max(2, CHECKED_VALUES // (workload.steps * workload.scans * workload.hidden)))
    device = inputs.x.device
    rows = torch.linspace(0, workload.batch - 1, count, dtype=torch.float64, device=device).round().long()
    inputs = replace(inputs, dy=torch.zeros_like(inputs.dy).index_copy_(1, rows, inputs.dy[:, rows]))

    def rerun(given: Inputs, kept: Tensor | slice) -> dict[str, dict[str, Tensor]]:
        # torch.nn has no resets, so there our loop stands in for it.
        library: ModuleType = torch.nn if given.resets is None else ostinato
        module = build_module(library, workload, given.x)
        module.load_state_dict(ours.state_dict())
        with ostinato.algorithm("loop"):
            return _results(Contender(module, given.for_torch() if library is torch.nn else given), kept)

    got = _results(Contender(ours, inputs), rows)
    baseline = rerun(inputs, rows)
    exact = rerun(_rows_in_float64(inputs, rows), slice(None))

    def judge(phase: str, name: str) -> TensorError:
        error, baseline_error = (relative_error(side[phase][name], exact[phase][name]) for side in (got, baseline))
        accurate = is_accurate(error, baseline_error, inputs.x.dtype, tf32=workload.tf32)
        return TensorError(error, baseline_error, accurate)

    return {phase: {name: judge(phase, name) for name in tensors} for phase, tensors in exact.items()}


def _rows_in_float64(inputs: Inputs, rows: Tensor) -> Inputs:
    return replace(
        inputs,
        x=inputs.x[:, rows].double(),
        dy=inputs.dy[:, rows].double(),
        states=tuple(state[:, rows].double() for state in inputs.states),
        lengths=None if inputs.lengths is None else inputs.lengths[rows],
        resets=None if inputs.resets is None else inputs.resets[:, rows],
    )


def _results(contender: Contender, rows: Tensor | slice) -> dict[str, dict[str, Tensor]]:
    """Everything that each pass returns, by name, cut down to `rows` where it has a batch axis."""

    def cut(name: str, tensor: Tensor) -> Tensor:
        tensor = contender.padded(tensor) if name in ("y", "dx") else tensor
        return tensor[:, rows] if tensor.ndim == 3 else tensor

    def named(outputs: list[Tensor]) -> dict[str, Tensor]:
        return {name: cut(name, output) for name, output in zip(("y", "hy", "cy"), outputs, strict=False)}

    inference = named(contender.infer())
    outputs, gradients = contender.train()
    by_leaf = zip(contender.leaves, gradients, strict=True)
    training = named(outputs) | {f"d{name}": cut(f"d{name}", gradient) for name, gradient in by_leaf}
    return {"inference": inference, "training": training}
