"""Functions that PyTorch turns into other operations on each device, in one form for all."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ostinato.cells import GRU, LSTM, RNN_RELU, RNN_TANH, Cell


def _cell(cell: Cell, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    state = tuple(hx) if cell.states > 1 else (hx,)
    x, r = functional.linear(input, w_ih, b_ih), functional.linear(state[0], w_hh, b_hh)
    new = cell(x.chunk(cell.gates, -1), r.chunk(cell.gates, -1), state)
    return new if cell.states > 1 else new[0]


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True) -> Tensor:
    if not (training and train and p):
        return input
    factors = torch.ones_like(input).bernoulli_(1 - p) * (1 / (1 - p) if p < 1 else 0.0)
    return input.mul_(factors) if inplace else input * factors


def _rms_norm(input: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Tensor:
    x, axes = input.to(torch.promote_types(input.dtype, torch.float32)), list(range(-len(normalized_shape), 0))
    x = x * torch.rsqrt((x * x).mean(axes, keepdim=True) + (torch.finfo(x.dtype).eps if eps is None else eps))
    return (x if weight is None else x * weight).to(input.dtype)


def _batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training:
        return functional.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    scale = torch.rsqrt(running_var + eps) * (1.0 if weight is None else weight)
    shift, shape = (0.0 if bias is None else bias) - running_mean * scale, (-1, *[1] * (input.dim() - 2))
    return (input * scale.view(shape) + shift.view(shape)).to(input.dtype)


def _glu(input: Tensor, dim: int = -1) -> Tensor:
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()


SPELLINGS: dict[Any, Callable[..., Any]] = {
    torch.lstm_cell: partial(_cell, LSTM),
    torch.gru_cell: partial(_cell, GRU),
    torch.rnn_tanh_cell: partial(_cell, RNN_TANH),
    torch.rnn_relu_cell: partial(_cell, RNN_RELU),
    **dict.fromkeys((functional.dropout, torch.dropout), _dropout),
    **dict.fromkeys((functional.rms_norm, torch.rms_norm), _rms_norm),
    functional.batch_norm: _batch_norm,
    functional.glu: _glu,
}
