"""Plant faults, each in its own copy of the source, and see that the tests catch them. Exits with 1 if one does not."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[2]
PACKAGE = "src/ostinato"
TIMEOUT_SECONDS = 300
UNRUNNABLE = ("CompilationError", "InterpreterError", "NameError", "TypeError", "AttributeError")


class Fault(NamedTuple):
    name: str
    file: str
    old: str
    new: str
    selection: str  # pytest's arguments
    needs: str = ""  # "GPU" or "Hopper GPU"

    @property
    def tests(self):
        return self.selection, bool(self.needs)

    def occurrences(self):
        return (ROOT / PACKAGE / self.file).read_text(encoding="utf-8").count(self.old)


PITFALLS = "tests/engine/test_pitfalls.py::test_{}[persistent]"
EXCHANGE = "tests/backends/test_algorithms.py::test_each_exchange_between_persistent_blocks"
FAMILY = "tests/gpu/test_gpu_behaviour.py::TestEveryFamily::test_results_repeat_bitwise[{}]"
RANGES = "tests/evidence/test_ranges.py::test_every_scaling_on_every_path[tf32-{}]"
PACKING = "tests/gpu/test_gpu_packing.py::test_{}[mma_grid_no_clusters]"
OVERLAP = "tests/engine/test_wavefront.py"
CLUSTER_WAIT = (
    "smem.await_cluster_bytes(operand, block.tile_rows * (GEOMETRY.gathered_bytes // 8), ptx.thread_index() == 0)"
)
AFTER_THE_WAIT = """
        else:
            smem.await_full(operand, GEOMETRY)
        if CONFIG.is_guarded and GEOMETRY.gather != "cluster":  # there the cell reads the scales itself
            product.report_scales(operand.address, inbox.address, inbox.barrier, PRODUCT)
        product.multiply(weights, operand.address, inbox.address, inbox.barrier, block.tile_rows, CONFIG)"""

RECOMPUTED = "tests/engine/test_recomputation.py -k 'oracle and auto'"

FAULTS = [
    Fault(
        "every recomputed piece has the first one's masks",
        "backends/masks.py",
        "torch.full_like(self.seed, step)",
        "torch.full_like(self.seed, 0)",
        RECOMPUTED,
    ),
    Fault(
        "a reset between two reverse pieces is lost",
        "engine/pieces.py",
        "if resets is None or not reverse:",
        "if resets is None or reverse:",
        RECOMPUTED,
    ),
    Fault(
        "a wrong gate",
        "cells/builtin.py",
        "forget_gate * read(c) + input_gate * candidate",
        "input_gate * read(c) + forget_gate * candidate",
        PITFALLS.format("padding_is_never_read_and_results_repeat"),
    ),
    Fault(
        "a length mask off by one",
        "backends/triton/step/places.py",
        "active = exists & (time < end)",
        "active = exists & (time <= end)",
        PITFALLS.format("the_reverse_direction_starts_at_each_rows_end"),
    ),
    Fault(
        "a dropped bias gradient",
        "backends/triton/step/backward.py",
        "mask & continues, 0) + sums[STAGE.summed_slots[index]]",
        "mask & continues, 0)",
        PITFALLS.format("padding_is_never_read_and_results_repeat"),
    ),
    Fault(
        "a reset in the wrong step in reverse",
        "backends/triton/step/places.py",
        "row + lag * args.step_stride + sequence",
        "row + sequence",
        PITFALLS.format("resets_first_last_back_to_back_and_past_the_end"),
    ),
    Fault(
        "backward drops with the wrong layer's mask",
        "engine/phases.py",
        "call.dropped(dy, index - 1,",
        "call.dropped(dy, index,",
        "tests/engine/test_pitfalls.py::test_backward_uses_the_masks_of_forward",
    ),
    Fault(
        "padding reaches the weight gradients",
        "engine/phases.py",
        "return torch.where(active, x, 0)",
        "return x * active",
        PITFALLS.format("padding_is_never_read_and_results_repeat"),
    ),
    Fault(
        "backward hands over the chunk from the wrong end",
        "engine/wavefront.py",
        "Span(sequences.steps - span.first - span.steps, span.steps)",
        "span",
        OVERLAP,
    ),
    Fault(
        "a chunk forgets the bias gradients of those before it",
        "backends/triton/tiles/block.py",
        "span.first + run.first > 0",
        "run.first > 0",
        OVERLAP,
    ),
    Fault(
        "overlapped layers write over the caller's states",
        "engine/wavefront.py",
        "like.new_empty(state.shape, dtype=torch.float32).copy_(state)",
        "state.to(torch.float32)",
        OVERLAP,
    ),
    Fault(
        "a replay replays with stale numbers",
        "backends/replay.py",
        'f"{path} == {self._constant(value)}"',
        '"True"',
        "tests/backends/test_replay.py",
    ),
    Fault(
        "a replay keeps a stale tensor",
        "backends/replay.py",
        "self.is_faithful &= not tensor.numel()",
        "pass",
        "tests/backends/test_replay.py",
    ),
    Fault(
        "the parts of a split product overlap",
        "backends/triton/gemm/kernel.py",
        "tl.minimum(first + share, job.depth)",
        "job.depth",
        "tests/backends/triton_backend/test_gemm.py",
    ),
    Fault(
        "one block's partial sums are added for every block's",
        "backends/triton/persistent/kernel.py",
        "own_columns + sender * (BLOCKS * CONFIG.tile.units)",
        "own_columns",
        EXCHANGE,
    ),
    Fault(
        "a GRU's recurrent gradient takes the input's slots",
        "engine/products.py",
        'if kind.endswith("_ih") else trace',
        "if kind else trace",
        "tests/nn/test_modules.py",
    ),
    Fault(
        "skipped padding is not cleared",
        "backends/triton/step/ragged.py",
        "range(span.steps, args.steps)",
        "range(args.steps, args.steps)",
        FAMILY.format("warp"),
        "GPU",
    ),
    # The next two waits come too late. With none, barriers would skip phases, and the trap would take minutes.
    Fault(
        "a cluster multiplies before it has waited",
        "backends/triton/mma/kernel.py",
        CLUSTER_WAIT + AFTER_THE_WAIT,
        f'pass{AFTER_THE_WAIT}\n        if GEOMETRY.gather == "cluster":\n            {CLUSTER_WAIT}',
        FAMILY.format("mma_cluster_32_units"),
        "Hopper GPU",
    ),
    Fault(
        "an mma grid reads before it has polled",
        "backends/triton/mma/feeder.py",
        "vectors = poll(",
        "vectors = [ptx.load_relaxed(posted + start) for start in starts]; poll(",
        FAMILY.format("mma_grid_in_clusters"),
        "Hopper GPU",
    ),
    Fault(
        "a tag stays in its value",
        "backends/triton/mma/exchange.py",
        "[word & ~TAG for word in vectors[index]]",
        "vectors[index]",
        PACKING.format("a_tag_in_the_last_bit_spares_subnormal_gradients"),
        "Hopper GPU",
    ),
    Fault(
        "the largest float16 is rounded up to make room for a tag",
        "backends/triton/mma/operand.py",
        "gl.abs(value) < (",
        "gl.abs(value) <= (",
        PACKING.format("the_largest_float16_stays_finite_beside_a_tag"),
        "Hopper GPU",
    ),
    Fault(
        "an operand's underflow goes unreported",
        "backends/triton/mma/operand.py",
        "PRODUCT.parts)), SIGN, 0)",
        "PRODUCT.parts)), 0, 0)",
        RANGES.format("mma_cluster_32_units"),
        "Hopper GPU",
    ),
    Fault(
        "weights that underflow count as merely sparse",
        "backends/triton/language/scaling.py",
        "PARTS), -size,",
        "PARTS), size,",
        "tests/backends/triton_backend/test_scaling.py",
    ),
    Fault(
        "a wide scan waits for the step before",
        "backends/triton/wide/kernel.py",
        "(step + 1) * WIDE.blocks",
        "step * WIDE.blocks",
        FAMILY.format("hopper_wide"),
        "Hopper GPU",
    ),
    Fault(
        "plain-Triton blocks do not poll",
        "backends/triton/persistent/exchange.py",
        "_any_stale(words, tag)) != 0:",
        "_any_stale(words, tag)) < 0:",
        EXCHANGE,
        "GPU",
    ),
    Fault(
        "plain-Triton blocks do not wait for the counter",
        "backends/triton/persistent/exchange.py",
        'sem="acquire") - count < 0:',
        'sem="acquire") < 0:',
        EXCHANGE,
        "GPU",
    ),
]


def run_tests(selection, uses_gpu, fault=None):
    """The exit status of pytest on a copy of the project, and the line that says why."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for name in ("src", "tests", "benchmarks"):
            shutil.copytree(ROOT / name, copy / name)
        shutil.copy(ROOT / "pyproject.toml", copy)  # it puts the src beside it first on the path
        environment = os.environ | {"OMP_NUM_THREADS": "1", "TRITON_CACHE_DIR": str(copy / "cache")}
        if not uses_gpu:
            environment["CUDA_VISIBLE_DEVICES"] = ""  # or the tests in Triton's interpreter are skipped
        if fault:
            path = copy / PACKAGE / fault.file
            path.write_text(path.read_text(encoding="utf-8").replace(fault.old, fault.new), encoding="utf-8")
        command = [sys.executable, "-m", "pytest", "-x", "-q", "--tb=short", *shlex.split(selection)]
        try:
            child = subprocess.run(
                command, cwd=copy, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False
            )
        except subprocess.TimeoutExpired:
            return None, f"no result in {TIMEOUT_SECONDS} s"
    lines = (child.stdout + child.stderr).strip().splitlines()
    return child.returncode, next((line[1:].strip() for line in lines if line.startswith("E ")), lines[-1])[:110]


def hardware():
    if not torch.cuda.is_available():
        return {""}
    return {"", "GPU", "Hopper GPU"} if torch.cuda.get_device_capability() == (9, 0) else {"", "GPU"}


def verdict(fault, control, planted):
    """A failure counts only if the same tests pass on the sound source."""
    if fault.occurrences() != 1:
        return "STALE", f"its old text stands {fault.occurrences()} times in {fault.file}"
    if planted is None:
        return "skipped", f"it needs a {fault.needs}"
    (sound_status, sound_reason), (status, reason) = control.result(), planted.result()
    if sound_status != 0:
        return "BROKEN", f"without the fault: {sound_reason}"
    if any(error in reason for error in UNRUNNABLE):
        return "BROKEN", f"the planted code does not run: {reason}"
    return "caught" if status == 1 else "MISSED", reason


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu-only", action="store_true", help="only the faults that no CPU test can catch")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="test runs side by side")
    arguments = parser.parse_args()
    faults, present = [fault for fault in FAULTS if fault.needs or not arguments.gpu_only], hardware()
    runnable, outcomes = [fault for fault in faults if fault.needs in present], set()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        controls = {tests: pool.submit(run_tests, *tests) for tests in {fault.tests for fault in runnable}}
        planted = {fault: pool.submit(run_tests, *fault.tests, fault) for fault in runnable}
        for fault in faults:
            outcome, reason = verdict(fault, controls.get(fault.tests), planted.get(fault))
            outcomes.add(outcome)
            print(f"{outcome:8}{fault.name}: {reason}", flush=True)
    return 0 if outcomes <= {"caught", "skipped"} else 1


if __name__ == "__main__":
    sys.exit(main())
