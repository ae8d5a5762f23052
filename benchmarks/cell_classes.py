"""Print the microseconds of an eager step of the Cell classes, beside `torch.nn`'s."""

import torch
from torch import nn

import ostinato
from measuring import DEVICE, OURS, SECONDS, print_table
from ostinato.cli.bench.timing import time_eager

CHAINED_STEPS = 20


def microseconds_a_step(cell: nn.RNNCellBase, batch: int, trains: bool) -> float:
    inputs = torch.randn(CHAINED_STEPS, batch, cell.input_size, device=DEVICE).unbind()

    def call() -> None:
        state = None
        with torch.set_grad_enabled(trains):
            for x in inputs:
                state = cell(x, state)
        if trains:
            output = state[0] if isinstance(state, tuple) else state
            torch.autograd.grad(output.sum(), list(cell.parameters()))

    with ostinato.algorithm(OURS):
        return time_eager(call, 10 * SECONDS) * 1e3 / CHAINED_STEPS


def row(name: str, hidden: int, batch: int) -> list[str]:
    cells = [getattr(library, name)(hidden, hidden, device=DEVICE) for library in (ostinato, nn)]
    times = [microseconds_a_step(cell, batch, trains) for trains in (False, True) for cell in cells]
    return [f"`{name}`", *(f"{time:.0f}" for time in times)]


def main(hidden: int, batch: int) -> None:
    rows = (row(name, hidden, batch) for name in ("LSTMCell", "GRUCell", "RNNCell"))
    print_table(["Class", "Inference", "`torch.nn`", "Training", "`torch.nn`"], rows)


if __name__ == "__main__":
    main(hidden=256, batch=32)
