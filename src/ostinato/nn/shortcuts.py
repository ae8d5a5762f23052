"""The shortest way for inference on a CPU: one check of all the tensors in PyTorch's C++, and then a replay.

One step of a small layer takes two microseconds, and finding its call in `call_cache` takes ten.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor, get_num_threads, is_grad_enabled, strided

from ostinato.compat.dynamo import untraced
from ostinato.compat.internals import TensorGuards, dispatch_mode_count, is_forward_mode
from ostinato.engine import phases
from ostinato.engine.call import Call
from ostinato.engine.choice import current_choice
from ostinato.nn.call_cache import MAX_SIGNATURES
from ostinato.nn.watching import WATCHERS, show

SMALL_INPUT = 2**16  # elements


class Shortcut(NamedTuple):
    weights_among: Callable[..., Any]
    matches: Callable[..., bool]  # types, sizes, strides and dispatch keys, which show autocast and transforms
    replay: Callable[..., Any]
    call: Call


SHORTCUTS: dict[Hashable, Shortcut] = {}


def _key(settings: Hashable, x: Tensor, hx: Any) -> Any:
    return settings, x.shape, type(hx), current_choice(), is_grad_enabled(), get_num_threads()


def _states(hx: Any) -> Any:
    return () if hx is None else hx if isinstance(hx, (tuple, list)) else (hx,)


@untraced
def compact(x: Tensor) -> Tensor:
    """A small slice, such as one step of a batch-first tensor, is copied at once so that its call can be cached."""
    return x if x.is_contiguous() or x.numel() > SMALL_INPUT or x.layout != strided else x.contiguous()


@untraced
def run_shortcut(weights: Any, settings: Hashable, x: Tensor, hx: Any) -> Any:
    """What the forward phase returns, or None. `weights` is a list or dict; `settings` decide all else."""
    if (shortcut := SHORTCUTS.get(_key(settings, x, hx))) is None or dispatch_mode_count() or is_forward_mode():
        return None
    try:
        tensors = x, *_states(hx), *shortcut.weights_among(weights)
        is_alike = shortcut.matches(*tensors)
    except (LookupError, TypeError):  # a weight is no longer a parameter, or there are more states
        return None
    results = shortcut.replay(*tensors) if is_alike else None
    if WATCHERS and results:
        show(shortcut.call)
    return results


def add_shortcut(settings: Hashable, call: Call, x: Tensor, hx: Any, names: Any, tensors: Sequence[Any]) -> None:
    """For a cached call that has just run with these initial states and weights."""
    if call.schedule.trains or call.is_random or not TensorGuards or len(names) < 2:
        return
    given = [x, *(tensor for tensor in tensors if tensor is not None)]
    if len(given) == 1 + len(_states(hx)) + len(names) and (replay := phases.forward_replay(call, x, tensors)):
        if len(SHORTCUTS) >= MAX_SIGNATURES:
            SHORTCUTS.clear()
        guards = TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        SHORTCUTS[_key(settings, x, hx)] = Shortcut(itemgetter(*names), guards.check, replay, call)
