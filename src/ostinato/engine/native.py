"""PyTorch's own operator, for where the kernels cannot run."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato.choice import Choice
from ostinato.engine.autograd import differentiable_backward
from ostinato.engine.dropout import Dropout
from ostinato.engine.routing import Route
from ostinato.engine.run import Request, call_of, needs_gradients
from ostinato.engine.saving import checking_hooks, forms_of, linked, pinned, readable
from ostinato.frames import untraced
from ostinato.internals import autocast_off, backward_keeps_graph, is_jit_tracing

OPERATORS: dict[str, Any] = {"lstm": torch.lstm, "gru": torch.gru, "tanh": torch.rnn_tanh, "relu": torch.rnn_relu}
CELL_OPERATORS: dict[str, Any] = {
    "lstm": torch.lstm_cell,
    "gru": torch.gru_cell,
    "tanh": torch.rnn_tanh_cell,
    "relu": torch.rnn_relu_cell,
}


@untraced
def run_native(request: Request, is_forced: bool) -> Sequence[Any]:
    """The output and then the final states."""
    if is_forced or not _goes_to_cudnn(request):
        return _run(request, None)
    tensors = (request.x, *request.initial, *request.weights)
    # Checkpointing runs a call without gradients and then with them, so both ways must draw the same masks.
    return TwiceDifferentiable.apply(request, *tensors) if needs_gradients(tensors) else run_with_our_masks(request)


def _goes_to_cudnn(request: Request) -> bool:
    return request.x.is_cuda and request.returns_output and request.x.numel() > 0


def run_with_our_masks(request: Request) -> Sequence[Any]:
    return _run(request, request.masks_from(request.draw_seed()))


def _run(request: Request, dropout: Dropout | None) -> Sequence[Any]:
    x = request.x
    states = [
        x.new_zeros((*request.state_shape, size)) if state is None else state.contiguous()
        for state, size in zip(request.initial, request.network.state_sizes, strict=True)
    ]
    # The tensors are cast already, and cuDNN's own rule would turn bfloat16 into float16.
    with autocast_off(), checking_hooks():
        if not request.returns_output:
            return None, *_run_cell(request, states)
        if x.dim() == 3 or request.batch_sizes is not None:
            return _run_stack(request, x, states, dropout)
        results = _run_stack(request, x.unsqueeze(1), [state.unsqueeze(1) for state in states], dropout)
        return [result.squeeze(1) for result in results]


def _run_cell(request: Request, states: list[Tensor]) -> Sequence[Tensor]:
    x, operator = request.x, CELL_OPERATORS[request.network.cell.name]
    if x.dim() == 1:
        final = _run_cell(request._replace(x=x[None]), [state[None] for state in states])
        return [state.squeeze(0) for state in final]
    return operator(x, states, *request.weights) if len(states) > 1 else [operator(x, *states, *request.weights)]


def _run_stack(request: Request, x: Tensor, states: list[Tensor], dropout: Dropout | None) -> Sequence[Tensor]:
    """Given our dropout, a layer at a time."""
    network, weights = request.network, list(request.weights)
    if dropout is None:
        return _run_layers(request, x, states, weights, network.num_layers, request.dropout)
    count, finals = len(weights) // network.num_layers, []
    for layer, own in enumerate(zip(*(state.split(network.directions) for state in states), strict=True)):
        x = dropout(x.contiguous(), layer - 1, None) if layer else x
        x, *final = _run_layers(request, x, own, weights[layer * count : (layer + 1) * count], 1, 0.0)
        finals.append(final)
    return x, *map(torch.cat, zip(*finals, strict=True))


def _run_layers(
    request: Request, x: Tensor, states: Sequence[Tensor], weights: list[Tensor], layers: int, dropout: float
) -> Sequence[Tensor]:
    network, sizes, hx = request.network, request.batch_sizes, states if len(states) > 1 else states[0]
    has_backward = needs_gradients((x, *states, *weights))
    if has_backward and x.is_cpu and network.cell.name == "lstm" and not is_jit_tracing():
        # oneDNN saves what it is given, and a view stays if a weight's `data` is replaced.
        weights = [weight.view_as(weight) for weight in weights]
    # cuDNN differentiates only in training mode, which differs from evaluation in nothing but dropout.
    trains = dropout > 0 or (has_backward and not x.is_cpu)
    options = (weights, network.bias, layers, dropout, trains, network.bidirectional)
    arguments = (x, hx, *options, request.batch_major) if sizes is None else (x, sizes, hx, *options)
    if x.is_cuda:  # ours are never flattened; `catch_warnings` would race with other threads
        warnings.filterwarnings("ignore", "RNN module weights are not part of", UserWarning, __name__)
    return OPERATORS[network.cell.name](*arguments)


class TwiceDifferentiable(torch.autograd.Function):
    """cuDNN has no double backward. This keeps its first derivative, and takes higher ones through the loop.

    (request, x, *initial states, *weights) -> (y, *final states). The dropout is ours, which the loop can repeat.
    """

    @staticmethod
    def forward(ctx: Any, request: Request, *tensors: Any) -> tuple[Tensor, ...]:
        ctx.call = call_of(request, Route("loop", "higher derivatives"), Choice("loop"), False, request.draw_seed())
        ctx.leaves = [None if t is None else t.detach().requires_grad_(t.requires_grad) for t in tensors]
        x, *rest = ctx.leaves
        count = len(request.initial)
        with torch.enable_grad():
            ctx.results = _run(request._replace(x=x, initial=rest[:count], weights=rest[count:]), ctx.call.dropout)
        ctx.save_for_backward(*pinned(tensors))
        ctx.forms = forms_of((*ctx.results, *tensors))
        return tuple(result.detach() for result in ctx.results)

    @staticmethod
    @untraced
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        wanted, outputs = ctx.needs_input_grad[1:], len(output_gradients)
        tensors = readable(output_gradients + ctx.saved_tensors, ctx.forms)
        given, inputs = tensors[:outputs], tensors[outputs:]
        if torch.is_grad_enabled():
            with autocast_off():
                return None, *differentiable_backward(ctx.call, linked(ctx, inputs), given, wanted)
        leaves = [leaf for leaf, want in zip(ctx.leaves, wanted, strict=True) if want]
        keeps = backward_keeps_graph()
        gradients = iter(torch.autograd.grad(ctx.results, leaves, given, retain_graph=keeps))
        return None, *(next(gradients) if want else None for want in wanted)
