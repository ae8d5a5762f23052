"""The cells of ``torch.nn``, with its gate order."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ostinato.cells.definition import Cell, Tensors


def lstm(x: Tensors, r: Tensors, state: Tensors, read: Callable[[Tensor], Tensor] = lambda c: c) -> Tensors:
    _, c = state
    input_gate = torch.sigmoid(x[0] + r[0])
    forget_gate = torch.sigmoid(x[1] + r[1])
    candidate = torch.tanh(x[2] + r[2])
    output_gate = torch.sigmoid(x[3] + r[3])
    c = forget_gate * read(c) + input_gate * candidate
    return output_gate * torch.tanh(read(c)), c


@dataclass(frozen=True)
class ClippedLSTM:
    """cuDNN's clipping: c is clipped where it is read, never where it is stored. Equal bounds make equal cells."""

    low: float
    high: float
    clamp_nan: bool

    def __call__(self, x: Tensors, r: Tensors, state: Tensors) -> Tensors:
        return lstm(x, r, state, self._clip)

    def _clip(self, c: Tensor) -> Tensor:
        # Not torch.clamp, whose slope at a bound depends on the release.
        c = torch.where(c == c, c, self.low if self.clamp_nan else c.detach())
        return torch.where(c < self.low, self.low, torch.where(c > self.high, self.high, c))


def gru(x: Tensors, r: Tensors, state: Tensors) -> Tensors:
    (h,) = state
    reset_gate = torch.sigmoid(x[0] + r[0])
    update_gate = torch.sigmoid(x[1] + r[1])
    candidate = torch.tanh(x[2] + reset_gate * r[2])
    return ((1 - update_gate) * candidate + update_gate * h,)


def rnn_tanh(x: Tensors, r: Tensors, state: Tensors) -> Tensors:
    return (torch.tanh(x[0] + r[0]),)


def rnn_relu(x: Tensors, r: Tensors, state: Tensors) -> Tensors:
    return (torch.relu(x[0] + r[0]),)


LSTM = Cell("lstm", gates=4, states=2, function=lstm)
GRU = Cell("gru", gates=3, states=1, function=gru)
RNN_TANH = Cell("tanh", gates=1, states=1, function=rnn_tanh)
RNN_RELU = Cell("relu", gates=1, states=1, function=rnn_relu)
