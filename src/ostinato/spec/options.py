"""The options of a network, and what each makes of its step. This is the only list of them."""

from dataclasses import replace
from functools import cache
from math import copysign, inf
from numbers import Real
from operator import index
from typing import Any

import torch

from ostinato import cells
from ostinato.cells.builtin import ClippedLSTM
from ostinato.cells.freezing import thaw
from ostinato.cells.regularisers import with_recurrent_dropout, with_zoneout
from ostinato.spec.network import BIAS_KINDS, CELLS, Bias, Network
from ostinato.spec.step import Mask, Step

FLOAT32_MAX = torch.finfo(torch.float32).max


@cache
def network_for(
    mode: str,
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    bias: Bias = True,
    bidirectional: bool = False,
    proj_size: int = 0,
    training: bool = True,
    all_states: bool = False,
    *,
    skip_input: bool = False,
    cell_clip: tuple[float, float] | None = None,
    clamp_nan: bool = False,
    reverse: bool = False,
    heads: int = 1,
    recurrent_dropout: float = 0.0,
    zoneout: float = 0.0,
) -> Network:
    """`mode` is `torch.nn`'s name for the cell, or a frozen cell. `torch.nn` lacks the options after the star."""
    cell, masks = CELLS.get(mode) or thaw(mode), []
    if skip_input and input_size != hidden_size:
        raise ValueError(f"skip_input needs input_size equal to hidden_size, got {input_size} and {hidden_size}")
    if cell_clip is not None:
        if cell is not cells.LSTM:
            raise ValueError(f"cell_clip needs an LSTM, but the cell is {cell.name!r}")
        cell = replace(cell, name="lstm with cell_clip", function=ClippedLSTM(*cell_clip, clamp_nan))
    elif clamp_nan:
        raise ValueError("clamp_nan needs cell_clip")
    if reverse and bidirectional:
        raise ValueError("reverse cannot be combined with bidirectional")
    if heads < 1 or hidden_size % heads:
        raise ValueError(f"heads must be a positive divisor of hidden_size {hidden_size}, got {heads}")
    if proj_size % heads:
        raise ValueError(f"heads must be a divisor of proj_size {proj_size}, got {heads}")
    if proj_size and (recurrent_dropout or zoneout):
        raise ValueError("proj_size cannot be combined with recurrent_dropout or zoneout")
    if zoneout:
        cell, masks = with_zoneout(cell, zoneout, training), [Mask(zoneout, "step")] * bool(training)
    if recurrent_dropout and training:
        cell, masks = with_recurrent_dropout(cell, recurrent_dropout), [*masks, Mask(recurrent_dropout, "call")]
    # The cache takes numpy.int64(5) for 5 and 1 for True, so only plain values may be kept.
    step = Step.usual(cell, int(hidden_size), int(proj_size), heads, tuple(masks))
    layers = int(input_size), int(num_layers), checked_bias(bias), bool(bidirectional)
    return Network(step, *layers, skip_input, reverse, bool(all_states))


OWN_OPTIONS: dict[str, Any] = network_for.__wrapped__.__kwdefaults__  # type: ignore[assignment]


def own_options(given: dict[str, Any]) -> dict[str, Any]:
    """Those that are given and differ from their defaults, as plain values."""
    found = {name: _plain(name, given[name]) for name in OWN_OPTIONS if name in given}
    return {name: value for name, value in found.items() if value != OWN_OPTIONS[name]}


def _plain(name: str, value: Any) -> Any:
    """Its default's type says what an option is: a switch, a count, a probability, or bounds."""
    match OWN_OPTIONS[name]:
        case bool():
            return bool(value)
        case int():
            return index(value)
        case float() if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
            raise ValueError(f"{name} must be a number from 0 to 1, got {value!r}")
        case float():
            return float(value)
    return None if value is None else clip_bounds(value)


def checked_bias(bias: Any) -> Bias:
    if bias not in BIAS_KINDS:
        raise ValueError(f"bias must be True, False, 'input' or 'recurrent', got {bias!r}")
    return next(kind for kind in BIAS_KINDS if kind == bias)


def clip_bounds(cell_clip: Any) -> tuple[float, float]:
    """`cell_clip` as a hashable pair. A bound past float32's range, such as C's DBL_MAX, means none."""
    is_pair = isinstance(cell_clip, tuple | list) and len(cell_clip) == 2
    if not (is_pair and all(isinstance(bound, Real) for bound in cell_clip) and cell_clip[0] <= cell_clip[1]):
        raise ValueError(f"cell_clip must be two numbers (low, high) with low <= high, got {cell_clip!r}")
    low, high = (copysign(inf, bound) if abs(bound) > FLOAT32_MAX else float(bound) for bound in cell_clip)
    return low, high
