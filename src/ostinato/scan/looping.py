"""The user's own loop, with masks. It serves every step, and every tracer and transform."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from ostinato.compat.internals import forward_hooks_of, is_exporting, tree_flatten, version_of
from ostinato.engine.checks import ArgumentError
from ostinato.scan.arguments import Arguments, by_row, zeroed
from ostinato.scan.effects import Snapshot
from ostinato.scan.nesting import leaves_in, nested_like
from ostinato.scan.surroundings import Surroundings
from ostinato.scan.tracing import Subject, leaving_no_mark

CONSTANTS = (int, float, str, type(None))  # any other object might hide a state that changes


def run_loop(call: Arguments) -> tuple[Any, Any]:
    """The outputs, time first, and the final state."""
    subject, active, outputs = call.subject, call.active, []
    restarts, state = call.restarts, subject.state_of(call.states)
    inputs = call.filled_inputs(active)
    by_step, order = [own.unbind() for own in inputs], slice(None, None, -1 if call.reverse else 1)
    layout = subject.input_layout
    xs = by_step[0] if layout.is_leaf() else [*map(layout.unflatten, zip(*by_step, strict=True))]
    if active is None and restarts is None:
        for x in xs[order]:
            y, state = _pair(subject.step(x, state))
            outputs.append(y)
        return _stacked(outputs[order], None), state
    changes = [] if restarts is None else _changes(call, xs[0])
    if restarts is None and not is_exporting():  # a restart makes copies anyway
        subject = subject._replace(step=_on_copies(subject))
    for time in range(call.steps)[order]:
        masks = (None if own is None else own[time] for own in (active, restarts))
        y, state = masked_step(subject, changes, xs[time], state, *masks)
        outputs.append(y)
    return _stacked(outputs[order], active), state


def _stacked(outputs: list[Any], active: Tensor | None) -> Any:
    layout = tree_flatten(outputs[0])[1]
    by_leaf = [outputs] if layout.is_leaf() else zip(*map(layout.flatten_up_to, outputs), strict=True)
    ys = [None if own[0] is None else torch.stack(own) for own in by_leaf]
    return layout.unflatten(ys if active is None else [None if y is None else zeroed(y, active) for y in ys])


def masked_step(
    subject: Subject, changes: list[bool], x: Any, state: Any, is_active: Tensor | None, restarts: Tensor | None
) -> tuple[Any, Any]:
    """`changes` says which leaves of the state a restart zeroes."""
    layout = subject.state_layout
    before = _leaves(state, layout)
    if restarts is not None:
        cleared = [
            zeroed(own, ~restarts) if is_changed else own for own, is_changed in zip(before, changes, strict=True)
        ]
        state = nested_like(layout.unflatten(cleared), state)
    y, state = _pair(subject.step(x, state))
    pairs = list(zip(_leaves(state, layout), before, strict=True))
    for new, old in pairs:
        if not (isinstance(old, Tensor) or (new is old and isinstance(old, CONSTANTS))):
            raise ArgumentError(
                "with lengths or resets, each part of the state that may change must be a tensor from the start, "
                f"got {type(old).__name__}"
            )
    if is_active is not None:
        kept = [old if new is old else by_row(is_active, new, old) for new, old in pairs]
        state = nested_like(layout.unflatten(kept), state)
    return y, state


def _on_copies(subject: Subject) -> Any:
    """The step, sparing a state that must outlast it. After the first time, only what it wrote in place is copied."""
    layout = subject.state_layout
    written = set(range(layout.num_leaves))

    def step(x: Any, state: Any) -> Any:
        if not written:
            return subject.step(x, state)
        before = _leaves(state, layout)
        given = [_copy(own) if at in written else own for at, own in enumerate(before)]
        y, state = _pair(subject.step(x, nested_like(layout.unflatten(given), state)))
        written.intersection_update(at for at, own in enumerate(given) if isinstance(own, Tensor) and version_of(own))
        leaves = enumerate(_leaves(state, layout))
        after = [before[at] if own is given[at] and at not in written else own for at, own in leaves]
        return y, nested_like(layout.unflatten(after), state)

    return step


def _copy(leaf: Any) -> Any:
    """One that counts its changes in place, even in inference mode."""
    if not isinstance(leaf, Tensor):
        return leaf
    has_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
        return (leaf.clone() if leaf.is_inference() else leaf).clone()  # the first copy counts as changed


def _pair(result: Any) -> Any:
    if not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TypeError(f"the step must return a pair (y, state), got {type(result).__name__}")
    return result


def _leaves(state: Any, layout: Any) -> list[Any]:
    if (leaves := leaves_in(layout, state)) is None:
        raise ArgumentError("with lengths or resets, the step must return a state that is nested like the initial one")
    return leaves


def _changes(call: Arguments, x: Any) -> list[bool]:
    """Which parts of the state the step changes. A reset may come first, so a trial finds out, and is taken back."""
    step, modules, _, layout, _ = call.subject
    # A lazy module's initialisation cannot be taken back.
    snapshot = Snapshot([own for own in modules if not isinstance(own, LazyModuleMixin)])
    hooks = Surroundings([("hook", own) for module in modules for own in forward_hooks_of(module)], is_thorough=True)
    buffers = [(own, own.clone()) for own in step.buffers() if not is_lazy(own)]
    given = [*map(_copy, call.states)]
    with torch.no_grad(), leaving_no_mark(call.inputs[0].device):
        leaves = _leaves(_pair(step(x, layout.unflatten(given)))[1], layout)
        for buffer, before in buffers:
            buffer.data.copy_(before)
    hooks.restore()
    snapshot.restore()
    return changed_states(given, leaves)


def changed_states(given: list[Any], leaves: list[Any]) -> list[bool]:
    """`given` were fresh copies."""
    return [
        isinstance(old, Tensor) and (own is not old or bool(version_of(old)))
        for own, old in zip(leaves, given, strict=True)
    ]
