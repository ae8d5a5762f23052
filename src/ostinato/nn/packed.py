"""A packed batch as the engine takes it. Its lengths seldom repeat, so its shortcut serves a range of them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ostinato.backends.problem import FEW_STEPS
from ostinato.compat.internals import TensorGuards, dispatch_mode_count, is_forward_mode
from ostinato.engine import phases
from ostinato.engine.call import Call
from ostinato.engine.checks import ArgumentError
from ostinato.engine.run import run_addressable
from ostinato.nn.call_cache import MAX_SIGNATURES
from ostinato.nn.shortcuts import key_of
from ostinato.spec.sequences import Sequences
from ostinato.spec.sizes import next_power_of_two, planned_rows


def sequences_of(input: PackedSequence) -> Sequences:
    sizes, order = input.batch_sizes.tolist(), input.sorted_indices
    if not sizes or sizes[-1] <= 0 or sizes != sorted(sizes, reverse=True) or sum(sizes) != input.data.shape[0]:
        raise ArgumentError("input.batch_sizes must be positive, never rise, and sum to the rows of input.data")
    if order is not None and order.shape != (sizes[0],):
        raise ArgumentError(f"input.sorted_indices must have shape [{sizes[0]}], got {list(order.shape)}")
    return Sequences.packed(sizes, order, input.data.device)


def in_sorted_order(initial: list[Any], sequences: Sequences) -> list[Any]:
    order = sequences.caller_rows
    return [state if state is None or order is None else state.index_select(1, order) for state in initial]


@dataclass
class Shortcut:
    matches: Callable[..., bool]  # as in `shortcuts`, but for any number of rows
    call: Call  # without tensors
    replay: Any = None


SHORTCUTS: dict[Hashable, Shortcut] = {}


def _key(settings: Hashable, input: PackedSequence, initial: list[Any]) -> Hashable:
    """The lengths are rounded as the plans and their replays have them."""
    x, sizes, order = input[:3]
    lengths = planned_rows(x.shape[0]), next_power_of_two(sizes.shape[0]), int(sizes[0]), order is None
    return key_of(settings, x, lengths, tuple([state is None for state in initial]))


def find_shortcut(settings: Hashable, input: PackedSequence, initial: list[Any], weights: list[Any]) -> Any:
    """For a call like an earlier one: the engine's function, the call and its initial states."""
    x, sizes = input.data, input.batch_sizes
    if not SHORTCUTS or dispatch_mode_count() or is_forward_mode() or type(x) is not Tensor or x.dim() != 2:
        return None
    shortcut = SHORTCUTS.get(_key(settings, input, initial)) if sizes.dim() == 1 and sizes.shape[0] else None
    if not (shortcut and shortcut.matches(x, *[state for state in initial if state is not None], *weights)):
        return None
    schedule = shortcut.call.schedule
    if schedule.may_overlap:
        schedule = schedule.changed(steps=sizes.shape[0])
    if schedule.forward.resizing is not shortcut.call.schedule.forward.resizing or sizes.shape[0] <= FEW_STEPS:
        return None
    call = Call(schedule, sequences := sequences_of(input), *shortcut.call[2:])
    initial = in_sorted_order(initial, sequences)
    if not (shortcut.replay or schedule.trains):
        shortcut.replay = phases.forward_replay(call, x, initial + weights)
    return partial(run_addressable, replay=shortcut.replay), call, initial


def add_shortcut(settings: Hashable, call: Call, input: Any, initial: list[Any], weights: Sequence[Tensor]) -> None:
    """For a checked call whose tensors are addressable."""
    schedule, given = call.schedule, [input.data, *(state for state in initial if state is not None), *weights]
    if not TensorGuards or schedule.route.is_native or schedule.recomputes or schedule.forward.resizing is None:
        return
    if len({*map(id, given)}) < len(given):  # the check would never pass
        return
    sizes = [[None, given[0].shape[1]], *(list(own.shape) for own in given[1:])]
    guards = TensorGuards(*given, dynamic_dims_sizes=sizes, dynamic_dims_strides=[list(own.stride()) for own in given])
    if len(SHORTCUTS) >= MAX_SIGNATURES:
        SHORTCUTS.clear()
    bare = call._replace(sequences=Sequences.padded(0, 0, False))
    SHORTCUTS[_key(settings, input, initial)] = Shortcut(guards.check, bare)
