"""`ostinato.Scan` against the loop around each step of `steps.py`, and an LSTM as a step against `ostinato.LSTM`.

On a GPU the steps have their `SIZES`, TF32 is on, and both sides are replayed from a CUDA graph. The loop runs
`--loop-steps` steps there, and its time is scaled. On a CPU the hidden size is 128 and the batch 8, and both are eager.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

import ostinato
from measuring import DEVICE, print_table
from ostinato.cli.bench.timing import time_eager, time_replayed
from steps import ON_KERNELS, SIZES, STEPS, PlainLSTM, unrolled

CPU_SIZES, LSTM_SIZES = (128, 8), (256, 32, 512) if DEVICE == "cuda" else (128, 8, 512)
LONG = (("MinGRU", (1024, 8, 4096)), ("MinGRU", (256, 2, 32768)), ("HeadedSLSTM", (768, 16, 1024)))
SECONDS = 0.03 if DEVICE == "cuda" else 0.3

timed = time_replayed if DEVICE == "cuda" else time_eager


def calls(run: Callable[..., Any], module: torch.nn.Module, xs: Any, state: Any) -> list[Callable[[], Any]]:
    """Inference, and training with the gradients of the inputs and the parameters."""
    xs = tree_map(lambda x: x.detach().requires_grad_(x.is_floating_point()), xs)
    wanted = [tensor for tensor in (*tree_leaves(xs), *module.parameters()) if tensor.requires_grad]
    infer = torch.no_grad()(lambda: run(xs, state))
    gradients = [torch.randn_like(y) for y in tree_leaves(infer()[0])]
    return [infer, lambda: torch.autograd.grad(tree_leaves(run(xs, state)[0]), wanted, gradients, allow_unused=True)]


def built(kind: type, hidden: int, batch: int, steps: int) -> tuple[Any, Any, Any]:
    torch.manual_seed(0)
    step = kind(hidden).to(DEVICE)
    return step, *tree_map(lambda tensor: tensor.to(DEVICE), step.example(steps, batch))


def race(name: str, sizes: Sequence[int], loop_steps: int) -> tuple[list[str], list[float]]:
    """The cells of a row, and the gains of inference and training."""
    step, xs, state = built(STEPS[name], *sizes)
    scan, short = ostinato.Scan(step), min(loop_steps, sizes[2]) if name in ON_KERNELS else sizes[2]
    loop = calls(partial(unrolled, step), step, tree_map(lambda x: x[:short], xs), state)
    theirs, ours = [timed(call, SECONDS) * sizes[2] / short for call in loop], calls(scan, step, xs, state)
    times = [timed(call, SECONDS) for call in ours]
    gains = [other / own for other, own in zip(theirs, times, strict=True)]
    eager = [pair([time_eager(call, SECONDS) for call in ours])] if DEVICE == "cuda" else []
    return [name, ostinato.explain(scan, xs, state).algorithm, pair(theirs), pair(times), *eager, pair(gains)], gains


def pair(figures: Sequence[float]) -> str:
    return " / ".join(f"{figure:.3g}" for figure in figures)


def lstm_line(sizes: Sequence[int]) -> str:
    step, xs, state = built(PlainLSTM, *sizes)
    layer = ostinato.LSTM(sizes[0], sizes[0], device=DEVICE)
    sides = calls(ostinato.Scan(step), step, xs, state), calls(layer, layer, xs, tuple(own[None] for own in state))
    ways = {"eager": time_eager} | ({"replayed": time_replayed} if DEVICE == "cuda" else {})
    ratios = (
        f"{name} {pair([time(ours, SECONDS) / time(theirs, SECONDS) for ours, theirs in zip(*sides, strict=True)])}"
        for name, time in ways.items()
    )
    return f"An LSTM as a step, in units of ostinato.LSTM's time: {', '.join(ratios)}"


def long_line(name: str, sizes: Sequence[int]) -> str:
    """In the settings of the specialised libraries. Their sLSTM has twelve heads."""
    step, xs, state = built(STEPS[name], *sizes)
    module: torch.nn.Module = ostinato.Scan(step)
    if name == "HeadedSLSTM":
        module, state = (
            ostinato.Recurrent(ostinato.cells.slstm, *sizes[:1] * 2, heads=12),
            tuple(own[None] for own in state),
        )
    module, (xs, state) = module.to(DEVICE, torch.bfloat16), tree_map(torch.Tensor.bfloat16, (xs, state))
    times = [time_eager(call, SECONDS) for call in calls(module, module, xs, state)]
    return f"{name} {sizes[0]}, batch {sizes[1]}, {sizes[2]} steps, bfloat16, eager: {pair(times)} ms"


def main(names: Sequence[str], loop_steps: int = 2**31, sizes: Sequence[int] | None = None) -> None:
    gains: list[list[float]] = []

    def rows() -> Iterator[list[str]]:
        for name in (name for name in names if name != "PlainLSTM"):
            usual = SIZES[STEPS[name]] if DEVICE == "cuda" else (*CPU_SIZES, SIZES[STEPS[name]][2])
            cells, own = race(name, sizes or usual, loop_steps)
            gains.extend([own] * (name in ON_KERNELS))
            yield cells

    eager = ["Scan, eager"] * (DEVICE == "cuda")
    print_table(["Inference / training", "Runs as", "Loop, ms", "Scan, ms", *eager, "Gain"], rows())
    if gains:
        print(f"\nGeometric mean: {pair([*map(geometric_mean, zip(*gains, strict=True))])}")
    for name, own in LONG if DEVICE == "cuda" and not sizes else ():
        if name in names:
            print(long_line(name, own))
    if "PlainLSTM" in names:
        print(lstm_line(sizes or LSTM_SIZES))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="STEP", help="by default, those that reach the kernels")
    parser.add_argument("--loop-steps", type=int, default=32 if DEVICE == "cuda" else 2**31)
    options = parser.parse_args()
    if unknown := set(options.names) - STEPS.keys():
        parser.error(f"there is no step {min(unknown)}")
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    main(options.names or [*ON_KERNELS, "PlainLSTM"], options.loop_steps)
