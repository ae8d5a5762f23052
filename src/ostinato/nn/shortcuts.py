"""The shortest way for a repeated call: one check of all the tensors in PyTorch's C++, and then a replay or autograd.

One step of a small layer takes two microseconds, and finding its call in `call_cache` takes ten.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor, get_num_threads, is_grad_enabled, strided

from ostinato.compat.dynamo import untraced
from ostinato.compat.internals import (
    TensorGuards,
    allows_tf32,
    current_gpu,
    dispatch_mode_count,
    is_forward_mode,
    is_jit_tracing,
)
from ostinato.engine import phases
from ostinato.engine.call import Call
from ostinato.engine.choice import current_choice
from ostinato.engine.run import run_addressable
from ostinato.errors import NotResidentError
from ostinato.nn.call_cache import MAX_SIGNATURES
from ostinato.nn.watching import WATCHERS, show

SMALL_INPUT = 2**16  # elements


class Shortcut(NamedTuple):
    weights_among: Callable[..., Any]
    matches: Callable[..., bool]  # types, sizes, strides and dispatch keys, which show autocast and transforms
    run: Callable[..., Any]
    call: Call


SHORTCUTS: dict[Hashable, Shortcut] = {}


def key_of(settings: Hashable, x: Tensor, sizes: Hashable, states: Any) -> Any:
    device = (current_gpu(), allows_tf32("rnn"), allows_tf32("matmul")) if x.is_cuda else get_num_threads()
    return settings, sizes, x.requires_grad, states, current_choice(), is_grad_enabled(), device


def _states(hx: Any) -> Any:
    return () if hx is None else hx if isinstance(hx, (tuple, list)) else (hx,)


@untraced
def compact(x: Tensor) -> Tensor:
    """A small slice, such as one step of a batch-first tensor, is copied at once so that its call can be cached."""
    stays = x.is_contiguous() or is_jit_tracing() or x.numel() > SMALL_INPUT or x.layout != strided
    return x if stays else x.contiguous()


@untraced
def run_shortcut(weights: Any, settings: Hashable, x: Tensor, hx: Any) -> Any:
    """The output and the final states, or None. `weights` is a list or dict; `settings` decide all else."""
    shortcut = SHORTCUTS.get(key_of(settings, x, x.shape, type(hx)))
    if shortcut is None or dispatch_mode_count() or is_forward_mode():
        return None
    try:
        tensors = x, *_states(hx), *shortcut.weights_among(weights)
        is_alike = shortcut.matches(*tensors)
    except (LookupError, TypeError):  # a weight is no longer a parameter, or there are more states
        return None
    try:
        results = shortcut.run(*tensors) if is_alike else None
    except NotResidentError:  # in a smaller CUDA context
        return None
    if WATCHERS and results:
        show(shortcut.call)
    return results


def add_shortcut(settings: Hashable, call: Call, x: Tensor, hx: Any, names: Any, tensors: Sequence[Any]) -> None:
    """For a cached call with these initial states and weights."""
    given = [x, *(tensor for tensor in tensors if tensor is not None)]
    # The check never passes a tensor that comes twice.
    if not TensorGuards or len(names) < 2 or len({*map(id, given)}) != 1 + len(_states(hx)) + len(names):
        return
    needs_replay = not (call.schedule.trains or call.schedule.route.is_native)
    replay: Any = phases.forward_replay(call, x, tensors) if needs_replay else None
    if needs_replay and not replay:
        return
    # A seed must be drawn only once, also if the replay refuses.
    is_bare = replay and not call.is_random
    run = partial(replay, call) if is_bare else partial(_run_in_engine, call, replay, 1 + len(_states(hx)))
    if len(SHORTCUTS) >= MAX_SIGNATURES:
        SHORTCUTS.clear()
    guards = TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    SHORTCUTS[key_of(settings, x, x.shape, type(hx))] = Shortcut(itemgetter(*names), guards.check, run, call)


def _run_in_engine(call: Call, replay: Any, first_weight: int, *tensors: Tensor) -> Any:
    initial = tensors[1:first_weight] or (None,) * call.schedule.network.cell.states
    y, *final = run_addressable(call, tensors[0], initial, tensors[first_weight:], replay)
    return y, final
