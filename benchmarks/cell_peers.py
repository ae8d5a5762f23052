"""Print the microseconds of an inference step of the Cell classes on a CPU, beside other engines' RNN nodes."""

from collections.abc import Sequence

import torch

import ostinato
from measuring import SECONDS, print_table
from ostinato.cli.bench.contenders import build_module, draw_inputs
from ostinato.cli.bench.peers import installed_peers, time_peers
from ostinato.cli.bench.timing import time_eager
from ostinato.cli.bench.workloads import Workload

CLASSES = {"lstm": ostinato.LSTMCell, "gru": ostinato.GRUCell, "tanh": ostinato.RNNCell}


def row(workload: Workload) -> list[str]:
    inputs = draw_inputs(workload, "cpu")
    layer, cell = build_module(ostinato, workload, inputs.x), CLASSES[workload.cell](workload.input, workload.hidden)
    cell.load_state_dict({name.removesuffix("_l0"): own for name, own in layer.state_dict().items()})
    x, states = inputs.x[0], tuple(own[0] for own in inputs.states)
    state = states if len(states) > 1 else states[0]
    with torch.no_grad():
        ours = time_eager(lambda: cell(x, state), 10 * SECONDS)
    times = [ours, *time_peers(workload, layer, inputs, 10 * SECONDS).values()]
    return [f"`{type(cell).__name__}`", f"{workload.hidden}, {workload.batch}", *(f"{own * 1e3:.0f}" for own in times)]


def main(sizes: Sequence[tuple[int, int]]) -> None:
    workloads = (
        Workload(cell=cell, input=hidden, hidden=hidden, batch=batch, steps=1)
        for hidden, batch in sizes
        for cell in CLASSES
    )
    print_table(["Class", "Units, batch", "Ostinato", *installed_peers()], map(row, workloads))


if __name__ == "__main__":
    main([(64, 1), (256, 1), (256, 32)])
