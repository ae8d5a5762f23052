"""Autograd over the three phases. Eager calls, PyTorch's operator, compiled graphs and `torch.func` share this wiring.

A call's inputs are (x, *initial states, *weights) and its results (y, *final states). Forward also makes `Saved.made`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato.compat.dynamo import untraced
from ostinato.compat.internals import autocast_off, backward_keeps_graph, is_backward_followed
from ostinato.engine import phases
from ostinato.engine.call import Call, Saved
from ostinato.engine.saving import forms_for, linked, pinned, readable
from ostinato.spec.network import Network

Tensors = Sequence[Any]


def split_inputs(network: Network, inputs: Tensors) -> tuple[Tensor, Tensors, Tensors]:
    first_weight = 1 + network.cell.states
    return inputs[0], inputs[1:first_weight], inputs[first_weight:]


def forward(call: Call, inputs: Tensors) -> tuple[Tensors, Tensors]:
    """The results, and what it made for backward."""
    y, final, saved = phases.forward(call, *split_inputs(call.schedule.network, inputs))
    return (y, *final), saved.made if saved else ()


def gradients(
    call: Call, inputs: Tensors, made: Tensors, given: Tensors, wanted: Tensors, is_last_use: bool
) -> Tensors:
    """Of the inputs, given those of the results."""
    saved = Saved.of(inputs[0], made)
    if is_last_use:  # the records are about to be overwritten, so a retry after an error must be refused
        torch.autograd.graph.increment_version(saved.records)
    return phases.backward(call, saved, inputs[len(given) :], given, wanted, is_last_use)


def save(ctx: Any, inputs: Tensors, others: Tensors, made: Tensors, forms: Tensors | None) -> None:
    """`others` are the caller's tensors without gradients. `forms` are those of the results and of all these."""
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*pinned((*inputs, *others)), *made)
    ctx.counts, ctx.forms = (len(inputs), len(others)), forms


def restore(ctx: Any, given: Tensors) -> tuple[Tensors, Tensors, Tensors, Tensors]:
    """The results' gradients and what `save` took, as forward had them."""
    found, start = [*given, *ctx.saved_tensors], len(given)
    tensors = found if ctx.forms is None else readable(found, ctx.forms)
    middle, end = start + ctx.counts[0], start + sum(ctx.counts)
    inputs = linked(ctx, tensors[start:middle]) if torch.is_grad_enabled() else tensors[start:middle]
    return tensors[:start], inputs, tensors[middle:end], tensors[end:]


def differentiate(ctx: Any, output_gradients: Tensors, first_order: Callable[..., Tensors]) -> tuple[Any, ...]:
    """The backward pass of a function of (call, *inputs) that saved its resets. `first_order` is like `gradients`."""
    is_followed = is_backward_followed()  # then the gradients may have no memory, and a launch would go unseen
    given, inputs, (resets,), made = restore(ctx, [None] * len(output_gradients) if is_followed else output_gradients)
    given = output_gradients if is_followed else given
    call, wanted = ctx.call, ctx.needs_input_grad[1:]
    if resets is not None:
        call = call._replace(sequences=call.sequences._replace(resets=resets))
    with autocast_off():
        if torch.is_grad_enabled():
            return None, *gradients_by_loop(_forward_by_loop, call, inputs, given, wanted)
        if is_followed:
            return None, *pull_back(_forward_by_loop, call, inputs, wanted, given)
        return None, *first_order(call, inputs, made, given, wanted, not backward_keeps_graph())


class Recurrence(torch.autograd.Function):
    """(call, *inputs) -> results."""

    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Any) -> Tensors:
        (results, made), x, ctx.call = forward(call, inputs), inputs[0], call
        forms = forms_for(call.schedule.network, x.shape, call.state_shape, x.dtype, x.device)
        save(ctx, inputs, (call.sequences.resets,), made, forms)
        return results

    @staticmethod
    @untraced
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Any, ...]:
        return differentiate(ctx, output_gradients, gradients)


def _forward_by_loop(call: Call, *inputs: Any) -> Tensors:
    return phases.differentiable_forward(call, *split_inputs(call.schedule.network, inputs))


def gradients_by_loop(loop: Any, call: Any, inputs: Tensors, given: Tensors, wanted: Sequence[bool]) -> Tensors:
    """For higher derivatives: run the loop again under autograd, and differentiate that."""
    # Aliases keep the gradients partial where one input was computed from another.
    inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    return gradients_of(loop(call, *inputs), inputs, given, wanted, create_graph=True)


def gradients_of(results: Tensors, inputs: Tensors, given: Tensors, wanted: Tensors, create_graph: bool) -> Tensors:
    """By autograd. Any of them may be None."""
    pairs = [pair for pair in zip(results, given, strict=True) if pair[1] is not None and pair[0].requires_grad]
    if not pairs:
        return [None] * len(inputs)
    outputs, cotangents = zip(*pairs, strict=True)
    chosen = [tensor for tensor, want in zip(inputs, wanted, strict=True) if want]
    found = torch.autograd.grad(outputs, chosen, cotangents, create_graph=create_graph, allow_unused=True)
    return in_places(found, wanted)


def pull_back(
    function: Callable[..., Any], setup: Any, tensors: Sequence[Any], wanted: Sequence[bool], cotangents: Any
) -> list[Tensor | None]:
    """The wanted gradients of `function(setup, *tensors)`, by `torch.func`. Results and cotangents may be None."""
    chosen = [index for index in range(len(tensors)) if wanted[index]]
    given = [index for index, cotangent in enumerate(cotangents) if cotangent is not None]
    if not given:
        return [torch.zeros_like(tensor) if index in chosen else None for index, tensor in enumerate(tensors)]

    def of_chosen(values: dict[int, Tensor]) -> list[Tensor]:
        results = function(setup, *(values.get(index, tensor) for index, tensor in enumerate(tensors)))
        return [results[index] for index in given]

    pull = torch.func.vjp(of_chosen, {index: tensors[index] for index in chosen})[1]
    (found,) = pull([cotangents[index] for index in given])
    return [found.get(index) for index in range(len(tensors))]


def in_places(found: Tensors, wanted: Sequence[bool]) -> list[Any]:
    """The wanted gradients, with None for each other."""
    each = iter(found)
    return [next(each) if want else None for want in wanted]
