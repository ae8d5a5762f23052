"""Running a job."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ostinato import phases
from ostinato.cli.driver.data import Data
from ostinato.cli.driver.flags import Job
from ostinato.cli.driver.memory import require_room
from ostinato.cli.driver.timing import Result, Timing, timed
from ostinato.cli.driver.verification import Comparison, compare, expected_results
from ostinato.cli.usage import UsageError, writing
from ostinato.engine.choice import algorithm

PADDING_VALUE = -1.0  # MIOpenDriver's
ORACLE_DUMPS = {"forward": ("y", "fwd_out"), "data": ("dx", "bwd_din"), "weights": ("dw", "bwd_dwei")}


@dataclass
class Outcome:
    device: str
    algorithm: str = ""
    timings: dict[str, Timing] = field(default_factory=dict)
    comparisons: list[Comparison] = field(default_factory=list)

    @property
    def passes(self) -> bool:
        return all(comparison.passes for comparison in self.comparisons)


def execute(job: Job, on_accepted: Callable[[], None] = lambda: None) -> Outcome:
    """On the GPU if there is one. Raises `UsageError` if the job does not fit."""
    on_gpu = torch.cuda.is_available()
    where = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    outcome = Outcome(torch.cuda.get_device_name(where) if on_gpu else "CPU")
    with algorithm(job.algorithm), _without_tf32():
        require_room(job, where)
        on_accepted()
        data = Data(job)
        if job.dumps:
            _dump("in", data.repacked(data.x))
            _dump("wei", phases.flatten_weights(job.description, data.weights, "miopen"))
        try:
            results = _run_phases(data, where, outcome)
        except torch.OutOfMemoryError as error:
            raise UsageError("the GPU's memory ran out: reduce -n, -k, -W, -H or -l") from error
    if job.verifies:
        expected = expected_results(data)
        outcome.comparisons = compare(job, _comparable(data, results), expected)
        for name, stem in (ORACLE_DUMPS[phase] for phase in job.phases if job.dumps):
            _dump(f"{stem}_cpu", expected[name])
    return outcome


def _run_phases(data: Data, where: torch.device, outcome: Outcome) -> dict[str, Any]:
    job = data.job

    def run(phase: str, call: Callable[[], Result]) -> Result:
        if phase not in job.phases:
            return call()
        if job.times:
            result, outcome.timings[phase] = timed(call, job, where.type == "cuda")
            return result
        for _ in range(job.repetitions - 1):
            call()
        return call()

    weights = {name: weight.to(where) for name, weight in data.weights.items()}
    inputs = [tensor.to(where) for tensor in (data.x, *data.initial)]
    options: dict[str, Any] = {"layout": job.layout, "lengths": data.lengths, "training": job.training}
    options |= {"padding_value": PADDING_VALUE, "seed": job.seed}
    outputs = run("forward", lambda: phases.forward(job.description, weights, *inputs, **options))
    results = dict(vars(outputs))
    if job.runs_backward:
        given = [tensor.to(where) for tensor in data.output_gradients]
        gradients = run("data", lambda: phases.backward_data(outputs.reserve, *given))
        results |= vars(gradients)
        if "weights" in job.phases:
            results["dw"] = run("weights", lambda: phases.backward_weights(gradients.workspace))
    outcome.algorithm = outputs.explain().summary
    return results


def _comparable(data: Data, results: dict[str, Any]) -> dict[str, Tensor]:
    tensors = {name: result.cpu() for name, result in results.items() if isinstance(result, Tensor)}
    tensors |= {name: data.repacked(tensors[name]) for name in ("y", "dx") if name in tensors}
    if "dw" in results:
        gradients = {name: gradient.cpu() for name, gradient in results["dw"].items()}
        tensors["dw"] = phases.flatten_weights(data.job.description, gradients, "miopen")
    return tensors


def _dump(stem: str, values: Tensor) -> None:
    path = Path(f"dump_{stem}.bin")
    with writing("-o 1", path):
        values.view(torch.uint8).numpy().tofile(path)


@contextmanager
def _without_tf32() -> Iterator[None]:
    switch: Any = torch.backends.cudnn.rnn
    before, switch.fp32_precision = switch.fp32_precision, "ieee"
    try:
        yield
    finally:
        switch.fp32_precision = before
