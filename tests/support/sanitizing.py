"""Running calls under NVIDIA's compute-sanitizer."""

import os
import re
import shutil
import sys
import tempfile
import time
from collections import Counter
from unittest import mock

import pytest
import torch

from support.cases import Trial
from support.children import run_python
from support.standard import BY_NAME, standard_case, watching_launches

FINISHED = "all calls finished"
PREFIX = "========="


def finish():
    """On a busy machine a child has aborted at exit, probably because PyTorch's backward thread was still at work."""
    print(FINISHED, flush=True)
    time.sleep(1)


def run_calls(names):
    """One training call in each of two styles. Six steps take each double buffer round three times."""
    for name in names:
        for style in ("tf32", "ragged"):
            Trial(standard_case(BY_NAME[name], style, steps=6)).run(BY_NAME[name].choice)
            torch.cuda.synchronize()
        print(f"ran {name}", flush=True)
    finish()


def run_calls_with_every_lane_arriving(names):
    """A warp's one arrival stands for all its lanes, which racecheck cannot follow. Its cache must be its own."""
    import triton.language as tl

    with (
        mock.patch("ostinato.backends.triton.language.ptx.ARRIVING_LANES", tl.constexpr(32)),
        tempfile.TemporaryDirectory() as cache,
    ):
        os.environ["TRITON_CACHE_DIR"] = cache
        mock.patch(
            "ostinato.backends.blas._gemm", lambda is_batched: lambda *arguments: 0
        ).start()  # see docs/evidence.md
        for name in names:
            Trial(standard_case(BY_NAME[name], "tf32", steps=5, batch=2)).run(BY_NAME[name].choice)
            torch.cuda.synchronize()
    finish()


def hazards(child):
    """How often racecheck reports each (kind, role of the first thread, role of the second)."""
    found = re.findall(r"Potential (\w+) hazard.*\n.* Thread \((\d+),.*\n.* Thread \((\d+),", child.stdout)
    return Counter((kind, *("product" if int(own) < 256 else "other" for own in pair)) for kind, *pair in found)


def read_past_a_bias(names):
    """Only the scan reads a bias."""
    variant = BY_NAME[names[0]]
    trial = Trial(standard_case(variant, "tf32", steps=6))
    trial.module.bias_hh_l0.untyped_storage().resize_(16)
    with trial.settings(variant.choice):
        trial.forward()
    torch.cuda.synchronize()


def sanitize(tool, function, names, *options, timeout=110):
    """The finished child. The calls run here first, which compiles their kernels and tells their names."""
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on the PATH")
    kernels = set()
    with watching_launches(lambda kernel, *launch: kernels.add(kernel.function.__name__)):
        run_calls(names)
    command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]  # or all tensors lie in a few large allocations
    command += ["timeout", "--kill-after=5", str(timeout)]  # it also ends the process that the tool has started
    command += ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--print-limit", "100000", *options]
    command += ["--report-api-errors", "no", "--show-backtrace", "no"]
    command += ["--num-cuda-barriers", "4096"] * (tool == "synccheck")  # it cannot count barriers made in inline PTX
    command += [word for name in sorted(kernels) for word in ("--kernel-name", f"kns={name}")]
    command += [sys.executable, "-c", f"from support.sanitizing import *; {function.__name__}({names})"]
    child = run_python(f"import os; os.execvp('env', {command})")
    if "Device not supported" in child.stdout + child.stderr:
        pytest.skip("compute-sanitizer says: Device not supported")
    return child


def summary(child, most=12):
    """The distinct reports with their counts, apart from addresses and threads, and how far the child came."""
    own = [line.removeprefix(PREFIX).strip() for line in child.stdout.splitlines() if line.startswith(PREFIX)]
    own = [line for line in own if line != "COMPUTE-SANITIZER"]
    general = re.sub(r"\+?0x[0-9a-f]+|\(\d+,\d+,\d+\)|\[\d+ hazards\]|is [\d,]+ bytes", "", "\n".join(own))
    reports = Counter("\n    ".join([*dict.fromkeys(report.splitlines())][:6]) for report in general.split("\n\n"))
    progress = [line for line in child.stdout.splitlines() if not line.startswith(PREFIX)]
    lines = [f"{count} x {report}" for report, count in reports.most_common(most)]
    return "\n".join([*lines, *own[-1:], *progress, f"exit status {child.returncode}", child.stderr[-1000:]])
