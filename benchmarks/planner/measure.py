"""Time the leading plans of randomly drawn layers on this GPU, each replayed from a CUDA graph."""

import csv
import multiprocessing
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

import torch

from ostinato.backends.gemm import Gemm
from ostinato.backends.registry import backend_for
from ostinato.backends.triton.backend import TritonBackend
from ostinato.backends.triton.gemm.launcher import launch_group
from ostinato.engine import phases
from ostinato.engine.call import Call, Saved, schedule_of
from ostinato.engine.choice import Choice
from ostinato.errors import UnsupportedError
from ostinato.spec.options import network_for
from ostinato.spec.sequences import Sequences
from planner.timings import FORMS, Job

LAYERS, BATCHES, LEADING, LEAST_HOPELESS = 28, 5, 3, 3.0
MAX_GATE_VALUES = 2**28


def jobs() -> Iterator[Job]:
    draw = random.Random(0)
    for index in range(LAYERS):
        hidden = round(12 * 150 ** (index / (LAYERS - 1)))
        hidden += -hidden % draw.choice([1, 8, 32])
        mode, precision = draw.choice(["LSTM", "LSTM", "GRU", "RNN_TANH"]), ["tf32", "half", "tf32", "exact"][index % 4]
        projected = hidden // 2 if mode == "LSTM" and hidden > 200 and draw.random() < 0.3 else 0
        layer = mode, precision, round(4 * 150 ** draw.random()), hidden, projected, draw.choice([1, 1, 2])
        batches = [round(4096 ** ((part + draw.random()) / BATCHES)) for part in range(BATCHES)]
        for work in ("forward", "backward"):
            lengths = [256 if batch * hidden * 256 * 8 <= MAX_GATE_VALUES else 32 for batch in batches]
            yield from (Job(work, *layer, *size) for size in zip(batches, lengths, strict=True))
            yield Job(work, *layer, batches[2], 1)
        yield from (Job(work, *layer, batches[1], 64) for work in FORMS)


def leading_plans(job: Job, backend: TritonBackend) -> dict[str, Any]:
    """The first few, and the first of each other family that has a chance."""
    plans = job.plans(backend.device)
    if job.work in FORMS:
        return plans
    names, limit = list(plans), LEAST_HOPELESS * next(iter(plans.values())).microseconds
    firsts = {
        plans[name].family: name for name in reversed(names) if plans[name].microseconds < limit and job.steps > 1
    }
    return {name: plans[name] for name in (*names[: LEADING if job.steps > 1 else 2], *firsts.values())}


def prepared(job: Job, plan: Any, backend: TritonBackend, where: str) -> Callable[[], Any]:
    torch.backends.cudnn.rnn.fp32_precision = "tf32" if job.precision == "tf32" else "ieee"
    draw = partial(torch.randn, device=where, dtype=torch.float16 if job.precision == "half" else torch.float32)
    if form := FORMS.get(job.work):
        height, width, depth = job.sizes[0]
        left, right = (height, depth)[:: -1 if form[0] else 1], (depth, width)[:: -1 if form[1] else 1]
        gemms = [Gemm(draw(height, width), (draw(left),), (draw(right),)) for _ in job.sizes]
        return partial(launch_group, gemms, (), form, plan, backend.device)
    network = network_for(job.mode, job.input_size, job.hidden_size, 1, True, job.directions > 1, job.proj_size)
    x, weights = draw(job.steps, job.batch, job.input_size), [*map(draw, network.weight_shapes.values())]
    weights = [weight * (3 * job.hidden_size) ** -0.5 for weight in weights]
    sequences, absent = Sequences.padded(job.steps, job.batch, False), [None] * network.cell.states
    # Without a state, a first step has no product.
    initial = [draw(job.directions, job.batch, size) for size in network.state_sizes] if job.steps == 1 else absent
    choice = Choice(accepts=lambda problem, other: other == plan, backend=backend)
    call = Call(
        schedule_of(network, sequences, x, initial, job.work == "backward", choice, ""),
        sequences,
        (job.directions, job.batch),
    )
    if job.work == "forward":
        return partial(phases.forward, call, x, initial, weights)
    saved = Saved([x], [draw(sequences.rows, job.directions, call.schedule.layers[0].record.pitch)])
    dy = draw(job.steps, job.batch, network.output_size)
    return partial(phases.backward_data, call, saved, weights, dy, absent, False, [False] * len(absent))


def this_gpu() -> TritonBackend:
    return backend_for(torch.device("cuda", 0), torch.float32, "auto")


def compile_for(own_jobs: list[Job], find_backend: Callable[[], TritonBackend] = this_gpu) -> None:
    """On the meta device, which fills Triton's disk cache."""
    backend = find_backend()
    for job in own_jobs:
        for plan in leading_plans(job, backend).values():
            with suppress(UnsupportedError):
                prepared(job, plan, backend, "meta")()


def microseconds(run: Callable[[], Any], repeats: int) -> float:
    run()
    graph, times = torch.cuda.CUDAGraph(), []
    graph.capture_begin()
    for _ in range(repeats):
        run()
    graph.capture_end()
    for _ in range(4):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(100_000)  # so that the host is ahead
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / repeats)
    return min(times)


def main(path: str) -> None:
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.map(compile_for, [list(own) for _, own in groupby(jobs(), lambda job: job[:-2])], chunksize=1)
    backend = this_gpu()
    with open(path, "w", newline="", encoding="utf-8", buffering=1) as file, torch.cuda.stream(torch.cuda.Stream()):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*Job._fields, "plan", "microseconds"])
        for job in jobs():
            for name, plan in leading_plans(job, backend).items():
                with suppress(UnsupportedError):  # once compiled, it does not fit
                    time = microseconds(prepared(job, plan, backend, "cuda"), 8 if job.steps in (1, 64) else 1)
                    writer.writerow([*job, name, f"{time:.1f}"])
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main(sys.argv[1])
