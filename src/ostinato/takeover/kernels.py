"""What the dispatcher calls in place of PyTorch's RNN operators. Whatever is not plain goes back to PyTorch."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ostinato.compat.dynamo import untraced
from ostinato.compat.internals import (
    dispatch_mode_count,
    is_any_autocast_on,
    is_jit_tracing,
    is_transformed,
    pytorchs_own,
)
from ostinato.engine.checks import ArgumentError
from ostinato.engine.choice import HANDED_BACK, current_choice
from ostinato.engine.routing import route
from ostinato.engine.run import run_addressable
from ostinato.errors import UnsupportedError
from ostinato.nn import eager
from ostinato.nn.eager import Settings
from ostinato.nn.serving import PLAIN_WEIGHTS, leaves_step_to_pytorch
from ostinato.nn.shortcuts import add_shortcut, compact, run_shortcut
from ostinato.nn.watching import WATCHERS, Sighting, show, tell
from ostinato.spec.network import CELLS
from ostinato.spec.options import network_for
from ostinato.takeover.autocasting import autocast_dtype

MODES = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "RNN_TANH", "rnn_relu": "RNN_RELU"}


@untraced
def _dense(mode: str, operator: Any, x: Tensor, hx: Any, weights: list[Tensor], *options: Any) -> Any:
    if (results := _run(mode, operator, x, hx, weights, options)) is None:
        return pytorchs_own(operator, x, hx, weights, *options)
    y, states = results[:2]
    if options[-1]:  # PyTorch's strides, also along an axis of one
        batch, steps, width = y.shape
        y = y.view(steps, batch, width).transpose(0, 1) if 1 in (batch, steps) else eager.as_in_torch(y)
    return y, *states


@untraced
def _packed(mode: str, operator: Any, x: Tensor, sizes: Tensor, hx: Any, weights: list[Tensor], *options: Any) -> Any:
    packed, is_plain = PackedSequence._make((x, sizes, None, None)), _is_plain(sizes) and sizes.is_cpu
    if not is_plain or (results := _run(mode, operator, packed, hx, weights, (*options, False))) is None:
        return pytorchs_own(operator, x, sizes, hx, weights, *options)
    return results[0].data, *results[1]


@untraced
def _cell(mode: str, operator: Any, x: Tensor, hx: Any, *weights: Any) -> Any:
    is_left = leaves_step_to_pytorch(x, *weights[:2])
    if is_left or (results := _run(mode, operator, x, hx, [own for own in weights if own is not None], None)) is None:
        return pytorchs_own(operator, x, hx, *weights)
    if mode == "GRU" and x.is_cpu and 0 < hx.stride(0) < hx.stride(1):  # PyTorch's result is laid out like the state
        return torch.empty_like(hx, dtype=results[1][0].dtype).copy_(results[1][0])
    return tuple(results[1]) if mode == "LSTM" else results[1][0]


OPERATORS = {
    getattr(getattr(torch.ops.aten, name + suffix), overload): partial(kernel, mode)
    for name, mode in MODES.items()
    for suffix, overload, kernel in (("", "input", _dense), ("", "data", _packed), ("_cell", "default", _cell))
}


def _run(mode: str, operator: Any, input: Any, hx: Any, weights: list[Tensor], options: Any) -> Any:
    """The output and the final states, or None. A cell has no options."""
    x = input if isinstance(input, Tensor) else input.data
    if (choice := current_choice()) is HANDED_BACK or dispatch_mode_count() or not _is_plain(x) or len(weights) < 2:
        return None
    if x.is_cuda and route(choice, x.device, x.dtype, "").is_native and choice.interval is None and not WATCHERS:
        return None  # no kernel of ours runs there
    initial = hx if mode == "LSTM" else [hx]
    if not PLAIN_WEIGHTS.issuperset(map(type, initial + weights)) or is_jit_tracing():  # a tracer takes cells apart
        return None
    if torch.is_grad_enabled():
        if torch.is_inference_mode_enabled():  # then PyTorch records nothing
            return None
        if options and options[-1] and x.is_cpu and x.is_contiguous():
            x = input = x.clone()  # PyTorch saves a time-major copy, so the caller may change x before backward
    key = mode, options, weights[0].shape, weights[1].shape, len(weights), len(initial)
    if x is input and (results := run_shortcut(weights, key, input := compact(x), hx)):
        return results
    settings, kind = _settings(*key), "cuda" if x.is_cuda else "cpu"
    if settings is None or x.dim() != (3 if options and isinstance(input, Tensor) else 2) or not x.numel():
        return None
    if is_transformed():
        return None
    if is_any_autocast_on() and torch.is_autocast_enabled(kind) and x.dtype != torch.float64:
        if not (dtype := options and autocast_dtype(operator, settings.network, x, initial[0], weights[0])):
            return _declined(settings, input, "under autocast PyTorch mixes dtypes in this call")
        if dtype != torch.get_autocast_dtype(kind):
            with torch.autocast(kind, dtype):
                return _run_checked(settings, input, hx, initial, weights, key)
    return _run_checked(settings, input, hx, initial, weights, key)


def _run_checked(settings: Settings, input: Any, hx: Any, initial: list[Any], weights: list[Any], key: Any) -> Any:
    try:
        runner, found = eager.prepare(settings, input, initial, weights)
    except ArgumentError:
        return None
    if found.call.schedule.is_left_to_pytorch:
        return show(found.call) if WATCHERS else None
    if runner is run_addressable:
        add_shortcut(key, found.call, input, hx, range(len(weights)), initial + weights)
    return eager.finish(settings, input, runner, found)


def _is_plain(x: Tensor) -> bool:
    return type(x) in PLAIN_WEIGHTS and (x.is_cpu or x.is_cuda) and x.layout is torch.strided and not x.is_nested


@lru_cache(maxsize=1024)
def _settings(
    mode: str, options: Any, of_input: torch.Size, recurrent: torch.Size, weights: int, states: int
) -> Settings | None:
    """From the shapes of the first two weights, and the counts. None for a mistake, which PyTorch then names."""
    has_biases, layers, dropout, trains, bidirectional, batch_first = options or (
        weights > 2,
        1,
        0,
        False,
        False,
        False,
    )
    if len(of_input) != 2 or len(recurrent) != 2 or not (1 <= layers <= weights and 0 <= dropout <= 1):
        return None
    hidden, inputs, width = of_input[0] // CELLS[mode].gates, of_input[1], recurrent[1]
    if not (hidden and inputs and width):
        return None
    projection = width if options and mode == "LSTM" and width != hidden else 0
    network = network_for(mode, inputs, hidden, layers, has_biases, bidirectional, projection)
    if (weights, states) != (len(network.weight_keys), network.cell.states):
        return None
    return Settings(network, not options, batch_first, dropout if trains and layers > 1 else 0.0)


def _declined(settings: Settings, input: Any, reason: str) -> None:
    if (name := current_choice().name) not in ("auto", "native"):
        raise UnsupportedError(f'algorithm "{name}" cannot serve this call: {reason}')
    if not WATCHERS:
        return
    if isinstance(input, PackedSequence):
        input, steps, batch = input.data, len(input.batch_sizes), int(input.batch_sizes[0])
    else:
        steps, batch = (1, len(input)) if settings.is_cell else input.shape[:2][:: -1 if settings.batch_first else 1]
    facts = settings.network, settings.is_cell, input.dtype, torch.is_grad_enabled()
    tell(Sighting(*facts, batch, steps, "native", reason))
