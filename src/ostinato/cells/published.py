"""Cells from the literature, for `ostinato.Recurrent`. The gates are in `torch.nn`'s order."""

import torch
from torch import Tensor
from torch.nn import functional

from ostinato.cells.definition import Tensors, cell


@cell(gates=4, states=2, vectors={"peephole_i": 0, "peephole_f": 0, "peephole_o": 0})
def peephole_lstm(
    x: Tensors, r: Tensors, state: Tensors, *, peephole_i: Tensor, peephole_f: Tensor, peephole_o: Tensor
) -> Tensors:
    """Graves (2013), "Generating sequences with recurrent neural networks". The output gate sees the new c."""
    _, c = state
    i, f, g, o = map(torch.add, x, r)
    c = torch.sigmoid(f + peephole_f * c) * c + torch.sigmoid(i + peephole_i * c) * torch.tanh(g)
    return torch.sigmoid(o + peephole_o * c) * torch.tanh(c), c


@cell(gates=3, states=2)
def coupled_lstm(x: Tensors, r: Tensors, state: Tensors) -> Tensors:
    """CIFG in Greff et al. (2017), "LSTM: a search space odyssey", without peepholes. The forget gate is 1 - i."""
    _, c = state
    i, g, o = map(torch.add, x, r)
    i = torch.sigmoid(i)
    c = (1 - i) * c + i * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(c), c


@cell(gates=2, states=1)
def light_gru(x: Tensors, r: Tensors, state: Tensors) -> Tensors:
    """Ravanelli et al. (2018), "Light gated recurrent units", without batch normalisation of the input products."""
    (h,) = state
    z = torch.sigmoid(x[0] + r[0])
    return (z * h + (1 - z) * torch.relu(x[1] + r[1]),)


@cell(gates=4, states=4)
def slstm(x: Tensors, r: Tensors, state: Tensors) -> Tensors:
    """Beck et al. (2024), "xLSTM", with a sigmoid forget gate. n normalises c, and both are scaled by exp(-m)."""
    _, c, n, m = state
    i, f, z, o = map(torch.add, x, r)
    f = functional.logsigmoid(f) + m
    # An empty memory takes the input's scale, or n could underflow to zero.
    m = torch.where(n == 0, i, torch.maximum(f, i))
    i, f = torch.exp(i - m), torch.exp(torch.where(f > m, 0, f - m))  # a clamp would not be smooth where f == i
    c, n = f * c + i * torch.tanh(z), f * n + i
    return torch.sigmoid(o) * c / n, c, n, m


def _gains_and_shifts(names: str) -> dict[str, int]:
    return {f"gain_{k}": 1 for k in names} | {f"shift_{k}": 0 for k in names}


def _normalised(value: Tensor, k: str, vectors: dict[str, Tensor]) -> Tensor:
    return functional.layer_norm(value, value.shape[-1:], vectors[f"gain_{k}"], vectors[f"shift_{k}"])


def _normalised_gates(x: Tensors, r: Tensors, c: Tensor, vectors: dict[str, Tensor]) -> Tensors:
    """The output gate and the new c."""
    i, f, g, o = (_normalised(x[index] + r[index], k, vectors) for index, k in enumerate("ifgo"))
    return torch.sigmoid(o), torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)


@cell(gates=4, states=2, vectors=_gains_and_shifts("ifgoc"))
def layer_norm_lstm(x: Tensors, r: Tensors, state: Tensors, **vectors: Tensor) -> Tensors:
    """Ha et al. (2017), "HyperNetworks": each gate is normalised by itself, and so is c on its way to h."""
    o, c = _normalised_gates(x, r, state[1], vectors)
    return o * torch.tanh(_normalised(c, "c", vectors)), c


@cell(gates=4, states=2, vectors=_gains_and_shifts("ifgo"))
def gate_norm_lstm(x: Tensors, r: Tensors, state: Tensors, **vectors: Tensor) -> Tensors:
    """Lingvo's `LayerNormalizedLSTMCellSimple`: each gate is normalised by itself, and c is not."""
    o, c = _normalised_gates(x, r, state[1], vectors)
    return o * torch.tanh(c), c
