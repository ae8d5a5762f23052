"""Check and measure one workload."""

import os
import platform
import re
import traceback
from importlib import metadata
from pathlib import Path

import torch

import ostinato
from ostinato.backends.cards import EMULATION_VARIABLE
from ostinato.cli.bench.check import check_accuracy
from ostinato.cli.bench.contenders import build_contenders, draw_inputs, precision
from ostinato.cli.bench.floor import floor_of, measure_ceilings, measure_cpu_ceilings
from ostinato.cli.bench.peers import installed_peers, time_peers
from ostinato.cli.bench.results import Race, Row, Setup
from ostinato.cli.bench.timing import Call, peak_memory, time_eager, time_replayed
from ostinato.cli.bench.workloads import Workload


def survey(device: torch.device, algorithm: str, portable: bool, seed: int, seconds: float) -> Setup:
    """Record the machine and the settings of a run."""
    software = f"torch {torch.__version__}"
    if device.type == "cpu":
        software += "".join(f", {name} {metadata.version(package)}" for name, package in installed_peers().items())
        return Setup(
            _cpu_name(),
            software,
            "torch.nn",
            algorithm,
            portable,
            seed,
            seconds,
            measure_cpu_ceilings(),
            torch.get_num_threads(),
        )
    baseline = "MIOpen" if torch.version.hip else "cuDNN"
    software += f", {baseline} {torch.backends.cudnn.version()}"
    software += "".join(f", Triton {found.version}" for found in metadata.distributions(name="triton"))
    name = torch.cuda.get_device_name(device)
    name += f", emulating {card}" if (card := os.environ.get(EMULATION_VARIABLE)) else ""
    return Setup(name, software, baseline, algorithm, portable, seed, seconds, measure_ceilings())


def _cpu_name() -> str:
    described = Path("/proc/cpuinfo").read_text(errors="replace") if Path("/proc/cpuinfo").exists() else ""
    model = re.search(r"model name\s*: (.*)", described)
    return f"CPU ({model[1] if model else platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"


def race(workload: Workload, device: torch.device, setup: Setup) -> Row:
    """Accuracy first, then both passes. An exception becomes part of the row, so that later rows still run."""
    row = Row(workload)
    try:
        with precision(workload):
            _fill(row, device, setup)
    except Exception as error:
        row.exception, row.traceback = f"{type(error).__name__}: {error}", traceback.format_exc()
    return row


def _fill(row: Row, device: torch.device, setup: Setup) -> None:
    workload = row.workload
    inputs = draw_inputs(workload, device, setup.seed)
    ours, baseline = build_contenders(workload, inputs, setup.seed)

    with ostinato.algorithm(setup.algorithm, portable=setup.portable):
        # Masks reach PyTorch's operator by packing, which waits for the GPU. In a CUDA graph the loop runs instead.
        packs = device.type == "cuda" and ours.options and ours.explain(training=True).algorithm == "native"

    def measure(call: Call) -> dict[str, float]:
        figures = {"eager_ms": time_eager(call, setup.seconds), "peak_mb": peak_memory(call, device)}
        return figures | {"replayed_ms": time_replayed(call, setup.seconds)} if device.type == "cuda" else figures

    with ostinato.algorithm("loop" if packs else setup.algorithm, portable=setup.portable):
        row.errors = check_accuracy(workload, ours.module, inputs)
        for phase, our_call, baseline_call in (
            ("inference", ours.bound_for_inference(), baseline.bound_for_inference()),
            ("training", ours.train, baseline.train),
        ):
            training = phase == "training"
            floor = floor_of(workload, setup.ceilings, training=training) if setup.ceilings else None
            plan = ours.explain(training=training).summary
            with torch.set_grad_enabled(training):
                figures = measure(our_call), measure(baseline_call)
            peers = {} if training or device.type != "cpu" else time_peers(workload, ours.module, inputs, setup.seconds)
            row.races[phase] = Race(plan, *figures, floor, peers)
