"""PyTorch's own operator, for where no back end's kernels run."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ostinato.backends.loop import LOOP
from ostinato.backends.masks import Dropout
from ostinato.compat.dynamo import untraced
from ostinato.compat.internals import autocast_off
from ostinato.engine.autograd import Tensors, differentiate, in_places, save, split_inputs
from ostinato.engine.call import Call
from ostinato.engine.choice import HANDED_BACK, chosen
from ostinato.engine.saving import checking_hooks, forms_of
from ostinato.engine.segments import Segments, needs_segments, segments_of

OPERATORS: dict[str, Any] = {"lstm": torch.lstm, "gru": torch.gru, "tanh": torch.rnn_tanh, "relu": torch.rnn_relu}
CELL_OPERATORS = {name: getattr(torch, f"{operator.__name__}_cell") for name, operator in OPERATORS.items()}


def run_native(call: Call, x: Tensor, initial: Tensors, weights: Tensors) -> Tensors | None:
    """The output and then the final states. None if the call needs segments and cannot have them."""
    network, sequences, segments = call.schedule.network, call.sequences, None
    if needs_segments(network, sequences) and not (segments := segments_of(network, sequences, x.device)):
        return None
    if not (segments or _stands_in_for_kernels(call, x)):
        return _run(call, None, x, initial, weights)
    # Checkpointing runs a call without gradients and then with them, so both ways must draw the same masks.
    call = call.seeded(Dropout.draw_seed(x.device) if call.is_random else None)
    if call.schedule.trains and _stands_in_for_kernels(call, x):
        return TwiceDifferentiable.apply((call, segments), x, *initial, *weights)
    return _run(call, segments, x, initial, weights)


def _stands_in_for_kernels(call: Call, x: Tensor) -> bool:
    return x.is_cuda and call.schedule.choice.name == "auto" and call.returns_output and x.numel() > 0


def _run(call: Call, segments: Segments | None, x: Tensor, initial: Tensors, weights: Tensors) -> Tensors:
    states = [
        x.new_zeros((*call.state_shape, size)) if state is None else state.contiguous()
        for state, size in zip(initial, call.schedule.network.state_sizes, strict=True)
    ]
    run, axis = (partial(_run_stack, segments), 1) if call.returns_output else (_run_cell, 0)
    # The tensors are cast already, and cuDNN's own rule would turn bfloat16 into float16.
    with autocast_off(), checking_hooks(), chosen(HANDED_BACK):
        if len(call.state_shape) > axis:
            return run(call, x, states, list(weights))
        results = run(call, x.unsqueeze(axis), [state.unsqueeze(axis) for state in states], list(weights))
        return [result if result is None else result.squeeze(axis) for result in results]


def _run_cell(call: Call, x: Tensor, states: list[Tensor], weights: list[Tensor]) -> Tensors:
    operator = CELL_OPERATORS[call.schedule.network.cell.name]
    return (None, *operator(x, states, *weights)) if len(states) > 1 else (None, operator(x, *states, *weights))


def _run_stack(
    segments: Segments | None, call: Call, x: Tensor, states: list[Tensor], weights: list[Tensor]
) -> Tensors:
    """With our masks, a layer at a time."""
    network = call.schedule.network
    if call.masks is None:
        return _run_layers(call, segments, x, states, weights, network.num_layers, call.dropout)
    count, finals = len(weights) // network.num_layers, []
    for layer, own in enumerate(zip(*(state.split(network.directions) for state in states), strict=True)):
        x = call.dropped(x.contiguous(), layer - 1, LOOP) if layer else x
        x, *final = _run_layers(call, segments, x, own, weights[layer * count : (layer + 1) * count], 1, 0.0)
        finals.append(final)
    return x, *map(torch.cat, zip(*finals, strict=True))


def _run_layers(
    call: Call,
    segments: Segments | None,
    x: Tensor,
    states: Sequence[Tensor],
    weights: list[Tensor],
    layers: int,
    dropout: float,
) -> Tensors:
    network, sequences, has_backward = call.schedule.network, call.sequences, call.schedule.trains
    if has_backward and (x.is_cuda or network.cell.name == "lstm"):
        # oneDNN and cuDNN save what they are given, and a view stays if a weight's `data` is replaced.
        weights = [weight.view_as(weight) if type(weight) is torch.nn.Parameter else weight for weight in weights]
    # cuDNN differentiates only in training mode, which differs from evaluation in nothing but dropout.
    trains = dropout > 0 or (has_backward and not x.is_cpu)
    options = (weights, network.bias, layers, dropout, trains, network.bidirectional)
    if x.is_cuda:  # ours are never flattened; `catch_warnings` would race with other threads
        warnings.filterwarnings("ignore", "RNN module weights are not part of", UserWarning, __name__)

    def run(data: Tensor, batch_sizes: Tensor | None, initial: Sequence[Tensor]) -> Tensors:
        operator, hx = OPERATORS[network.cell.name], initial if len(initial) > 1 else initial[0]
        if batch_sizes is None:
            return operator(data, hx, *options, sequences.batch_major)
        return operator(data, batch_sizes, hx, *options)

    if segments:
        return segments.run(run, x, states)
    offsets = sequences.host_offsets
    return run(x, torch.frombuffer(offsets, dtype=torch.int64).diff() if offsets else None, states)


class TwiceDifferentiable(torch.autograd.Function):
    """cuDNN has no double backward. This keeps its first derivative, and takes higher ones through the loop."""

    @staticmethod
    def forward(ctx: Any, setup: tuple[Call, Segments | None], *inputs: Any) -> tuple[Tensor, ...]:
        (call, segments), resets = setup, setup[0].sequences.resets
        ctx.call, ctx.leaves = call, [None if t is None else t.detach().requires_grad_(t.requires_grad) for t in inputs]
        with torch.enable_grad():
            ctx.results = _run(call, segments, *split_inputs(call.schedule.network, ctx.leaves))
        save(ctx, inputs, (resets,), (), forms_of((*ctx.results, *inputs, resets)))
        ctx.set_materialize_grads(True)
        return tuple(result.detach() for result in ctx.results)

    @staticmethod
    @untraced
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Any, ...]:
        def by_cudnn(
            call: Call, inputs: Tensors, made: Tensors, given: Tensors, wanted: Tensors, is_last_use: bool
        ) -> Tensors:
            leaves = [leaf for leaf, want in zip(ctx.leaves, wanted, strict=True) if want]
            return in_places(torch.autograd.grad(ctx.results, leaves, given, retain_graph=not is_last_use), wanted)

        return differentiate(ctx, output_gradients, by_cudnn)
