"""`ostinato.Scan` against the loop around each step of `steps.py`, and an LSTM as a step against `ostinato.LSTM`.

On a GPU the steps have their `SIZES`, TF32 is on, and both sides are replayed from a CUDA graph. The loop runs
`--loop-steps` steps there, and its time is scaled. On a CPU the hidden size is 128 and the batch 8, and both are eager.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

import ostinato
from measuring import DEVICE, print_table
from ostinato.cli.bench.timing import time_eager, time_replayed
from steps import ON_KERNELS, SIZES, STEPS, PlainLSTM, unrolled
from turns import Call, in_turns

CPU_SIZES, LSTM_SIZES = (128, 8), (256, 32, 512) if DEVICE == "cuda" else (128, 8, 512)
LONG = (("MinGRU", (1024, 8, 4096)), ("MinGRU", (256, 2, 32768)), ("HeadedSLSTM", (768, 16, 1024)))
SECONDS = 0.03 if DEVICE == "cuda" else 0.3

TIMERS = {"eager": time_eager} | ({"replayed": time_replayed} if DEVICE == "cuda" else {})
timed = TIMERS.get("replayed", time_eager)


def calls(run: Callable[..., Any], module: torch.nn.Module, xs: Any, state: Any) -> list[Call]:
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


class Result(NamedTuple):
    """A row of the table with its gains, or a line below it."""

    cells: list[str]
    gains: Sequence[float] = ()


def race(name: str, sizes: Sequence[int], loop_steps: int) -> tuple[list[Call], Call]:
    step, xs, state = built(STEPS[name], *sizes)
    scan, short = ostinato.Scan(step), min(loop_steps, sizes[2]) if name in ON_KERNELS else sizes[2]
    loop = calls(partial(unrolled, step), step, tree_map(lambda x: x[:short], xs), state)
    ours, algorithm = calls(scan, step, xs, state), ostinato.explain(scan, xs, state).algorithm

    def measure() -> Result:
        theirs = [timed(call, SECONDS) * sizes[2] / short for call in loop]
        times = [timed(call, SECONDS) for call in ours]
        gains = [other / own for other, own in zip(theirs, times, strict=True)]
        eager = [pair([time_eager(call, SECONDS) for call in ours])] if DEVICE == "cuda" else []
        return Result([name, algorithm, pair(theirs), pair(times), *eager, pair(gains)], gains)

    return [*loop, *ours], measure


def pair(figures: Sequence[float]) -> str:
    return " / ".join(f"{figure:.3g}" for figure in figures)


def lstm_race(sizes: Sequence[int]) -> tuple[list[Call], Call]:
    step, xs, state = built(PlainLSTM, *sizes)
    layer = ostinato.LSTM(sizes[0], sizes[0], device=DEVICE)
    ours, theirs = (
        calls(ostinato.Scan(step), step, xs, state),
        calls(layer, layer, xs, tuple(own[None] for own in state)),
    )

    def ratios(time: Callable[..., float]) -> str:
        return pair([time(own, SECONDS) / time(other, SECONDS) for own, other in zip(ours, theirs, strict=True)])

    def measure() -> Result:
        found = ", ".join(f"{name} {ratios(time)}" for name, time in TIMERS.items())
        return Result([f"An LSTM as a step, in units of ostinato.LSTM's time: {found}"])

    return [*ours, *theirs], measure


def long_race(name: str, sizes: Sequence[int]) -> tuple[list[Call], Call]:
    """In the settings of the specialised libraries. Their sLSTM has twelve heads."""
    step, xs, state = built(STEPS[name], *sizes)
    module: torch.nn.Module = ostinato.Scan(step)
    if name == "HeadedSLSTM":
        module = ostinato.Recurrent(ostinato.cells.slstm, sizes[0], sizes[0], heads=12)
        state = tuple(own[None] for own in state)
    module, (xs, state) = module.to(DEVICE, torch.bfloat16), tree_map(torch.Tensor.bfloat16, (xs, state))
    ours = calls(module, module, xs, state)

    def measure() -> Result:
        found = ", ".join(f"{way} {pair([time(call, SECONDS) for call in ours])}" for way, time in TIMERS.items())
        return Result([f"{name} {sizes[0]}, batch {sizes[1]}, {sizes[2]} steps, bfloat16, ms: {found}"])

    return ours, measure


def usual_sizes(name: str) -> Sequence[int]:
    return SIZES[STEPS[name]] if DEVICE == "cuda" else (*CPU_SIZES, SIZES[STEPS[name]][2])


def main(names: Sequence[str], loop_steps: int = 2**31, sizes: Sequence[int] | None = None) -> None:
    jobs = [partial(race, name, sizes or usual_sizes(name), loop_steps) for name in names if name != "PlainLSTM"]
    jobs += [partial(lstm_race, sizes or LSTM_SIZES)] * ("PlainLSTM" in names)
    jobs += [partial(long_race, name, sizes or own) for name, own in LONG if name in names and DEVICE == "cuda"]
    print_table(
        ["Inference / training", "Runs as", "Loop, ms", "Scan, ms", *["Scan, eager"] * (DEVICE == "cuda"), "Gain"], []
    )
    gains = []
    for cells, own in in_turns(jobs):
        print(f"| {' | '.join(cells)} |" if own else f"\n{cells[0]}", flush=True)
        gains += [own] * (cells[0] in ON_KERNELS)
    if gains:
        print(f"\nGeometric mean: {pair([*map(geometric_mean, zip(*gains, strict=True))])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="STEP", help="by default, those that reach the kernels")
    parser.add_argument("--loop-steps", type=int, default=32 if DEVICE == "cuda" else 2**31)
    options = parser.parse_args()
    if unknown := set(options.names) - STEPS.keys():
        parser.error(f"there is no step {min(unknown)}")
    main(options.names or [*ON_KERNELS, "PlainLSTM"], options.loop_steps)
