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


def _layers(original: Callable[..., Any], cell: Cell, *arguments: Any) -> Any:
    """A `torch.nn` stack that is called for one step."""
    input, hx, weights, has_biases, count, dropout, training, is_bidirectional, batch_first = arguments
    if isinstance(has_biases, list | tuple):  # packed input, whose arguments lie one later
        return original(*arguments)
    each, time = 4 if has_biases else 2, int(batch_first)
    if is_bidirectional or input.shape[time] != 1 or len(weights) != each * count:
        return original(*arguments)
    x, finals = input.squeeze(time), []
    for layer in range(count):
        x = _dropout(x, dropout, training) if layer else x
        state = [own[layer] for own in hx] if cell.states > 1 else hx[layer]
        new = _cell(cell, x, state, *weights[layer * each : (layer + 1) * each])
        finals.append(new if cell.states > 1 else (new,))
        x = finals[-1][0]
    return x.unsqueeze(time), *(torch.stack(own) for own in zip(*finals, strict=True))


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


def _group_norm(input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    if input.dim() != 2:
        return functional.group_norm(input, num_groups, weight, bias, eps)
    groups = input.unflatten(1, (num_groups, -1))
    x = functional.layer_norm(groups, groups.shape[2:], eps=eps).flatten(1)
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def _gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    soft = ((logits - torch.ones_like(logits).exponential_().log()) / tau).softmax(dim)
    if not hard:
        return soft
    places = torch.arange(soft.shape[dim], device=soft.device).view(-1, *[1] * (soft.dim() - 1 - dim % soft.dim()))
    return (places == soft.argmax(dim, keepdim=True)).to(soft.dtype) - soft.detach() + soft


def _glu(input: Tensor, dim: int = -1) -> Tensor:
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()


SPELLINGS: dict[Any, Callable[..., Any]] = {
    torch.lstm_cell: partial(_cell, LSTM),
    torch.gru_cell: partial(_cell, GRU),
    torch.rnn_tanh_cell: partial(_cell, RNN_TANH),
    torch.rnn_relu_cell: partial(_cell, RNN_RELU),
    torch.lstm: partial(_layers, torch.lstm, LSTM),
    torch.gru: partial(_layers, torch.gru, GRU),
    torch.rnn_tanh: partial(_layers, torch.rnn_tanh, RNN_TANH),
    torch.rnn_relu: partial(_layers, torch.rnn_relu, RNN_RELU),
    **dict.fromkeys((functional.dropout, torch.dropout), _dropout),
    **dict.fromkeys((functional.rms_norm, torch.rms_norm), _rms_norm),
    functional.batch_norm: _batch_norm,
    functional.group_norm: _group_norm,
    functional.gumbel_softmax: _gumbel_softmax,
    functional.glu: _glu,
}
