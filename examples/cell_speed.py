"""Time cells written in PyTorch against the built-in LSTM, and against their own loops.

On a GPU all are replayed from a CUDA graph.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

import ostinato
from ostinato import cells
from ostinato.cli.bench.timing import time_eager, time_replayed

NORMALISED = [cells.gate_norm_lstm, cells.layer_norm_lstm]
SHIPPED = [cells.peephole_lstm, cells.coupled_lstm, cells.light_gru, cells.slstm, *NORMALISED]
SECONDS = {"cuda": 0.03, "cpu": 0.3}  # for each timing
SIZES = {
    "cuda": {"hidden": [128, 256, 512], "batch": 32, "steps": 512},
    "cpu": {"hidden": [128], "batch": 8, "steps": 64},
}
LEAST_GAINS = {"cuda": 10, "cpu": 5}  # over a loop


@ostinato.cell(gates=4, states=2)
def my_lstm(x: tuple[Tensor, ...], r: tuple[Tensor, ...], state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    i, f, g, o = map(torch.add, x, r)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def loop(cell: cells.Cell, layer: nn.Module, x: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    """As one would write it, with the input products outside the loop."""
    vectors = {name: getattr(layer, f"{name}_l0") for name in cell.vectors}
    state, outputs = (x.new_zeros(x.shape[1], layer.hidden_size),) * cell.states, []
    for products in functional.linear(x, layer.weight_ih_l0, layer.bias_ih_l0):
        recurrent = functional.linear(state[0], layer.weight_hh_l0, layer.bias_hh_l0)
        state = cell(products.chunk(cell.gates, 1), recurrent.chunk(cell.gates, 1), state, **vectors)
        outputs.append(state[0])
    return torch.stack(outputs), state


def milliseconds(forward: Callable, layer: nn.Module, x: Tensor, trains: bool) -> float:
    dy = x.new_ones(*x.shape[:2], layer.hidden_size)

    def call() -> None:
        with torch.set_grad_enabled(trains):
            y, _ = forward(x)
        if trains:
            torch.autograd.grad(y, [x, *layer.parameters()], dy)

    return (time_replayed if x.is_cuda else time_eager)(call, SECONDS[x.device.type])


def compare(options: argparse.Namespace, hidden: int, trains: bool) -> bool:
    """Print a line for each cell, and return whether all meet their targets."""
    place = {"device": options.device, "dtype": getattr(torch, options.dtype)}
    x = torch.randn(options.steps, options.batch, hidden, requires_grad=True, **place)
    lstm = ostinato.LSTM(hidden, hidden, **place)
    built_in, all_met = milliseconds(lstm, lstm, x, trains), True
    print(f"hidden {hidden}, {'training' if trains else 'inference'}: the built-in LSTM takes {built_in:.3f} ms")
    for cell in (my_lstm, *SHIPPED):
        layer = ostinato.Recurrent(cell, hidden, hidden, **place)
        own = milliseconds(layer, layer, x, trains)
        line = f"  {cell.name:16} {own:8.3f} ms {own / built_in:5.2f}x the LSTM's time"
        is_met = x.is_cpu or own / built_in <= (
            1.05 if cell is my_lstm else 2.0 if cell in NORMALISED else float("inf")
        )
        if cell is not my_lstm:
            steps = min(options.steps, options.loop_steps)
            short = x.detach()[:steps].requires_grad_()
            looped = milliseconds(partial(loop, cell, layer), layer, short, trains) * options.steps / steps
            line += f" {looped / own:6.1f}x faster than its loop"
            is_met &= looped / own >= LEAST_GAINS[x.device.type]
        with torch.set_grad_enabled(trains):
            print(f"{line:86} {ostinato.explain(layer, x).summary}{'' if is_met else '  MISSED'}", flush=True)
        all_met &= is_met
    return all_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Exits 1 if a cell misses its target.")
    parser.add_argument("--hidden", type=int, nargs="+")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--loop-steps", type=int, default=64, help="the loops run this many, and are scaled to --steps")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.set_defaults(**SIZES["cpu" if parser.parse_args().device == "cpu" else "cuda"])
    options = parser.parse_args()
    if min(*options.hidden, options.batch, options.steps, options.loop_steps) < 1:
        parser.error("sizes must be positive")
    if options.device != "cpu":
        torch.backends.cuda.matmul.allow_tf32 = True  # for the loops, as recurrent layers have it
    results = [compare(options, hidden, trains) for hidden in options.hidden for trains in (False, True)]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
