"""Gradients of a batch whose lengths are all 0.

Padding repeats a step that counts, so that its slopes are finite. Here there is none, and the slopes may be NaN. They
must reach neither the parameters nor the initial state.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedParameter

from ostinato.compat.internals import is_jit_tracing, parameters_replaced, tree_flatten
from ostinato.scan.arguments import Arguments
from ostinato.scan.nesting import leaves_in, nested_like

Loop = Callable[[Arguments], tuple[Any, Any]]
Run = Callable[[Arguments, list[Tensor]], tuple[Any, list[Any]]]  # takes the weights too, and gives a flat state


def needs_guard(call: Arguments) -> bool:
    # `jit.trace` checks that a second run, without gradients, records the same.
    return call.may_be_empty and (torch.is_grad_enabled() or is_jit_tracing()) and not torch.onnx.is_in_onnx_export()


def run_guarded(
    run: Run, call: Arguments, weights: list[Tensor], exempt: list[Tensor], guards_all: bool = False
) -> tuple[Any, list[Any]]:
    """This reads no lengths on the host. `guards_all` is for tensors whose `requires_grad` may not be the last word.

    A weight must be `exempt` if the step writes to it, or if its gradient is sparse, which `where` cannot take.
    """
    assert call.lengths is not None
    has_steps = call.lengths.any()

    def guarded(own: Any) -> Any:
        if not isinstance(own, Tensor) or own.layout != torch.strided or any(own is each for each in exempt):
            return own
        if own.requires_grad or (guards_all and own.is_floating_point()):
            return torch.where(has_steps.to(own.device), own, own.detach())
        return own

    entering = [*map(guarded, call.states)]
    ys, final = run(call._replace(states=entering), [*map(guarded, weights)])
    states = zip(final, entering, call.states, strict=True)
    return ys, [old if new is entered else torch.where(has_steps, new, old) for new, entered, old in states]


def run_recorded(loop: Loop, call: Arguments) -> tuple[Any, Any]:
    """Under a tracer, a transform or a capture, where the lengths cannot be read."""
    if not needs_guard(call):
        return loop(call)
    step, layout, nesting = call.subject.step, call.subject.state_layout, None
    parameters = {name: own for name, own in step.named_parameters() if not isinstance(own, UninitializedParameter)}

    def run(call: Arguments, weights: list[Tensor]) -> tuple[Any, Any]:
        nonlocal nesting
        with parameters_replaced(step, dict(zip(parameters, weights, strict=True)), tie_weights=True):
            ys, nesting = loop(call)
        return ys, leaves_in(layout, nesting)

    tables = [own for own in call.subject.modules if isinstance(own, (nn.Embedding, nn.EmbeddingBag))]
    exempt = [own.weight for own in tables if own.sparse or own.max_norm is not None]
    ys, states = run_guarded(run, call, [*parameters.values()], exempt, guards_all=True)
    return ys, nested_like(layout.unflatten(states), nesting)


def run_eagerly(loop: Loop, call: Arguments) -> tuple[Any, Any]:
    """This leaves the step's parameters in place, because another thread may be running it."""
    if call.lengths is None or not needs_guard(call):
        return loop(call)
    if call.lengths.is_cuda and torch.cuda.is_current_stream_capturing():
        return run_recorded(loop, call)
    if call.lengths.any():
        return loop(call)
    ys, state = loop(call)
    sources = [own for own in (*call.inputs, *call.subject.step.parameters()) if own.requires_grad]
    zeros = [own.flatten()[:0].sum().real for own in sources]  # DDP waits for a gradient of each
    leaves, layout = tree_flatten(ys)
    leaves = [y if y is None or not y.requires_grad else sum((own.to(y) for own in zeros), y.detach()) for y in leaves]
    return layout.unflatten(leaves), nested_like(call.subject.state_of(call.states), state)
