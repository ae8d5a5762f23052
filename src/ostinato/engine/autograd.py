"""Autograd over the three phases."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato.engine import phases
from ostinato.engine.call import Call
from ostinato.engine.saving import forms_for, linked, pinned, readable, saved_from
from ostinato.frames import untraced
from ostinato.internals import autocast_off, backward_keeps_graph


class Recurrence(torch.autograd.Function):
    """(call, x, *initial states, *weights) -> (y, *final states)."""

    @staticmethod
    def forward(ctx: Any, call: Call, x: Tensor, *tensors: Any) -> tuple[Tensor | None, ...]:
        states = call.stack.network.cell.states
        y, final, saved = phases.forward(call, x, tensors[:states], tensors[states:])
        ctx.call = call
        ctx.set_materialize_grads(False)
        # Of the call's own tensors, only the resets are the caller's, who may change them.
        ctx.save_for_backward(*pinned((x, *tensors, call.sequences.resets)), *saved.inputs[1:], *saved.records)
        ctx.forms = forms_for(call.stack.network, x.shape, call.state_shape, x.dtype, x.device)
        return y, *final

    @staticmethod
    @untraced
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call: Call = ctx.call
        wanted, outputs = ctx.needs_input_grad[1:], len(output_gradients)
        tensors, end = readable(output_gradients + ctx.saved_tensors, ctx.forms), outputs + len(wanted)
        given, inputs, resets = tensors[:outputs], tensors[outputs:end], tensors[end]
        if resets is not None:
            call = call._replace(sequences=call.sequences._replace(resets=resets))
        with autocast_off():
            if torch.is_grad_enabled():
                return None, *differentiable_backward(call, linked(ctx, inputs), given, wanted)
            saved = saved_from(inputs[0], tensors[end + 1 :])
            is_last_use = not backward_keeps_graph()
            if is_last_use:  # the records are about to be overwritten, so a retry after an error must be refused
                torch.autograd.graph.increment_version(saved.records)
            return None, *phases.backward(call, saved, inputs[outputs:], given, wanted, is_last_use)


def differentiable_backward(
    call: Call, inputs: list[Any], output_gradients: Sequence[Tensor | None], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """For higher derivatives: run the loop again under autograd, and differentiate that."""
    states = call.stack.network.cell.states
    # Aliases keep the gradients partial where one input was computed from another.
    inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    y, final = phases.differentiable_forward(call, inputs[0], inputs[1 : 1 + states], inputs[1 + states :])
    pairs = zip((y, *final), output_gradients, strict=True)
    given = [(output, gradient) for output, gradient in pairs if gradient is not None and output.requires_grad]
    if not given:
        return [None] * len(inputs)
    outputs, cotangents = zip(*given, strict=True)
    chosen = [tensor for tensor, want in zip(inputs, wanted, strict=True) if want]
    gradients = iter(torch.autograd.grad(outputs, chosen, cotangents, create_graph=True, allow_unused=True))
    return [next(gradients) if want else None for want in wanted]
