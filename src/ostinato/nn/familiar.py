"""A short way for a call whose tensors are like those of one that has passed the checks before.

For one step of a small batch, checking and planning take longer than the GPU does.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato import checks
from ostinato.choice import current_choice
from ostinato.engine.call import Call
from ostinato.engine.routing import precision_of
from ostinato.engine.run import call_of, needs_gradients, run_call
from ostinato.frames import untraced
from ostinato.internals import (
    current_gpu,
    dispatch_mode_count,
    is_any_autocast_on,
    is_jit_tracing,
    is_transformed,
    lacks_memory,
)
from ostinato.network import Network
from ostinato.nn.serving import current_weights

MAX_SIGNATURES = 4096
_UNKNOWN: Any = object()

_calls: dict[tuple[Any, ...], Call | None] = {}  # None where the call needs more than the engine does


@untraced
def run_if_familiar(
    module: Any, network: Network, names: Any, layout: Any, x: Any, hx: Any, **masks: Any
) -> Sequence[Any] | None:
    """The output and the final states, or None if the call must take the long way.

    `layout` is whatever else decides how `module._prepare` reads these tensors. `masks` are those of `lengths` and
    `resets` that were given, and are checked on every call.
    """
    choice = current_choice()
    if type(x) is not Tensor or not (x.is_cuda or choice.name != "auto") or is_transformed():
        return None
    # A dispatch mode, such as selective checkpointing, would see that a first call checks its masks twice.
    if is_any_autocast_on() or is_jit_tracing() or (masks and dispatch_mode_count()):
        return None
    if x.is_cuda and x.get_device() != current_gpu():
        return None
    initial, weights = module._unpack_states(hx), current_weights(module, names)
    tensors = (x, *initial, *weights)
    try:
        kinds = [
            t if t is None else (t.shape, t.dtype, t.device, t.requires_grad, t.is_contiguous() and not lacks_memory(t))
            for t in tensors
        ]
    except AttributeError:  # the checks will name it
        return None
    signature = (network, layout, choice, precision_of(x.dtype, x.device), torch.is_grad_enabled(), *masks, *kinds)
    call = _calls.get(signature, _UNKNOWN)
    if call is _UNKNOWN:
        is_addressable = all(kind is None or kind[-1] for kind in kinds)
        call = _plain_call(module, network, x, hx, tensors, masks) if is_addressable else None
        if len(_calls) >= MAX_SIGNATURES:
            _calls.clear()
        _calls[signature] = call
    return call and run_call(_with_masks(call, x, **masks) if masks else call, x, initial, weights)


def _with_masks(call: Call, x: Tensor, lengths: Any = None, resets: Any = None) -> Call:
    lengths, resets = checks.checked_masks(lengths, resets, call.sequences.steps, call.state_shape[1:], x)
    return call._replace(sequences=call.sequences._replace(lengths=lengths, resets=checks.addressable(resets)))


def _plain_call(
    module: Any, network: Network, x: Tensor, hx: Any, tensors: Sequence[Tensor | None], masks: dict[str, Any]
) -> Call | None:
    """It keeps no tensor."""
    if network.runnable is not network or network.cell.noise:
        return None
    request, route, _, is_transposed = module._prepare(x, hx, **masks)
    if route.kind == "native" or is_transposed or not x.numel():
        return None
    return _with_masks(call_of(request, route, current_choice(), needs_gradients(tensors), None), x)
