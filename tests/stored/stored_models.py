"""The models in the stored files, as a user's code would define them. The files refer to this module by its name.

`python tests/stored/stored_models.py FOLDER` writes the files with the Ostinato that is installed.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import ostinato


@ostinato.cell(gates=2, states=2, vectors={"gain": 1.5, "leak": 0.25})
def leaky(x, r, state, *, gain, leak):
    h, trace = state
    gate = torch.sigmoid(x[0] + r[0])
    trace = leak * trace + functional.elu(functional.layer_norm(x[1] + gate * r[1], h.shape[-1:]) * gain)
    return gate * h + (1 - gate) * torch.tanh(trace), trace


class Doubled(nn.LSTM):
    def forward(self, x):
        y, states = super().forward(x)
        return 2 * y, states


class Masked(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x, lengths):
        return self.rnn(x, lengths=lengths, resets=x[..., 0] > 1)


def modules():
    return {
        "plain": ostinato.GRU(3, 4, 2, dropout=0.5, bidirectional=True, batch_first=True),
        "clipped": ostinato.LSTM(3, 3, bias="input", skip_input=True, cell_clip=(-0.2, float("inf")), clamp_nan=True),
        "projected_heads": ostinato.LSTM(3, 6, 2, proj_size=4, heads=2, reverse=True),
        "regularised": ostinato.RNN(3, 4, nonlinearity="relu", bias="recurrent", zoneout=0.2, recurrent_dropout=0.3),
        "users_cell": ostinato.Recurrent(leaky, 3, 4, 2, bidirectional=True),
        "shipped_cell": ostinato.Recurrent(ostinato.cells.layer_norm_lstm, 3, 4, zoneout=0.1),
        "builtin_cell": ostinato.Recurrent(ostinato.cells.GRU, 3, 4),
        "converted_subclass": ostinato.accelerate(Doubled(3, 4)),
        "cell_class": ostinato.LSTMCell(3, 4, bias="input"),
    }


def results(module, x, *others):
    """Every output, and the gradients of x and of the parameters."""
    x = x.clone().requires_grad_()
    outputs = torch.utils._pytree.tree_leaves(module(x, *others))
    gradients = torch.autograd.grad(sum(output.sin().sum() for output in outputs), [x, *module.parameters()])
    return [tensor.detach() for tensor in (*outputs, *gradients)]


def write(folder):
    torch.manual_seed(0)
    expected, steps, batch = {}, torch.export.Dim("steps"), torch.export.Dim("batch")
    for name, module in modules().items():
        x = torch.randn(2, 3) if name == "cell_class" else torch.randn(5, 5, 3)
        torch.save(module.eval(), folder / f"{name}.pt")
        expected[f"{name}.pt"] = [x], results(module, x)
        if name in ("converted_subclass", "builtin_cell"):
            continue
        arguments, axes = (x,), ({0: batch},)
        if name != "cell_class":
            module, arguments = Masked(module), (x, torch.tensor([5, 0, 2, 3, 1]))
            axes = {int(module.rnn.batch_first): steps, int(not module.rnn.batch_first): batch}, {0: batch}
        program = torch.export.export(module, arguments, dynamic_shapes=axes)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it has the writer's paths
        torch.export.save(program, folder / f"{name}.pt2")
        expected[f"{name}.pt2"] = list(arguments), results(module, *arguments)
    torch.save([leaky, ostinato.cells.slstm, ostinato.cells.LSTM], folder / "cells.pickle")
    torch.save(expected, folder / "expected.pth")


if __name__ == "__main__":
    import stored_models  # so that the files name this module, and not __main__

    stored_models.write(Path(sys.argv[1]))
