"""The user's own loop, with masks. It serves every step, and every tracer and transform."""

from typing import Any

import torch
from torch import Tensor

from ostinato.compat.internals import tree_flatten, version_of
from ostinato.engine.checks import ArgumentError
from ostinato.scan.arguments import Arguments, by_row, with_plain_padding, zeroed
from ostinato.scan.effects import Snapshot
from ostinato.scan.tracing import leaving_no_mark


def run_loop(call: Arguments) -> tuple[Any, Any]:
    """The outputs, time first, and the final state."""
    step, _, input_layout, layout = call.subject
    active, states, outputs = call.active, call.states, []
    restarts, state = call.restarts(active), layout.unflatten(states)
    inputs = call.inputs if active is None else [with_plain_padding(own, active) for own in call.inputs]
    xs = list(zip(*(own.unbind() for own in inputs), strict=True))
    changes = [] if restarts is None else _changes(call, input_layout.unflatten(xs[0]))
    for time in range(call.steps)[:: -1 if call.reverse else 1]:
        if restarts is not None:
            keeps = ~restarts[time]
            state = layout.unflatten(
                [zeroed(own, keeps) if is_changed else own for own, is_changed in zip(states, changes, strict=True)]
            )
        y, state = _pair(step(input_layout.unflatten(xs[time]), state))
        outputs.append(y)
        if active is not None or restarts is not None:
            new = _leaves(state, layout)
            if active is not None:
                new = [
                    old if own is old else torch.where(by_row(active[time], own), own, old)
                    for own, old in zip(new, states, strict=True)
                ]
            states, state = new, layout.unflatten(new)
    flattened = [tree_flatten(y) for y in outputs[:: -1 if call.reverse else 1]]
    ys = [
        None if own[0] is None else torch.stack(own) for own in zip(*(leaves for leaves, _ in flattened), strict=True)
    ]
    ys = ys if active is None else [None if y is None else zeroed(y, active) for y in ys]
    return flattened[0][1].unflatten(ys), state


def _pair(result: Any) -> Any:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"the step must return a pair (y, state), got {type(result).__name__}")
    return result


def _leaves(state: Any, layout: Any) -> list[Any]:
    leaves, own = tree_flatten(state)
    if own != layout:
        raise ArgumentError("with lengths or resets, the step must return a state that is nested like the initial one")
    return leaves


def _changes(call: Arguments, x: Any) -> list[bool]:
    """Which parts of the state the step changes. A reset may come first, so a trial finds out, and is taken back."""
    step, modules, _, layout = call.subject
    snapshot, buffers = Snapshot(modules), [(own, own.clone()) for own in step.buffers()]
    given = [own.clone() if isinstance(own, Tensor) else own for own in call.states]
    with torch.no_grad(), leaving_no_mark(call.inputs[0].device):
        leaves = _leaves(_pair(step(x, layout.unflatten(given)))[1], layout)
        for buffer, before in buffers:
            buffer.data.copy_(before)
    snapshot.restore()
    return [
        isinstance(old, Tensor) and (own is not old or bool(version_of(old)))
        for own, old in zip(leaves, given, strict=True)
    ]
