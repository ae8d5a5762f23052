"""The three phases as two PyTorch operators, which a compiler or an exporter sees as one node each.

Forward returns [y, *final states], and if it saves, [*the inputs of the upper layers, *the records] after them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato.cells.tracing import trace
from ostinato.choice import Choice
from ostinato.engine import phases
from ostinato.engine.call import Call
from ostinato.engine.routing import route
from ostinato.engine.run import Request, call_of, running_on
from ostinato.engine.saving import linked, pinned, readable, require_forms, result_shapes, saved_from
from ostinato.layer import Layer
from ostinato.tooling.arguments import network_from, request_from
from ostinato.tooling.onnx import refuse_inexpressible

CALL = (
    "Tensor x, Tensor[] states, Tensor[] weights, Tensor? lengths, Tensor? resets, Tensor? seed, "
    "str network, bool batch_major, float dropout, str algorithm, bool portable"
)


def _request(arguments: Sequence[Any], is_symbolic: bool) -> Request:
    x, states, weights, lengths, resets, _, network, batch_major, dropout, _, _ = arguments
    if not is_symbolic:
        (x, lengths, resets), states, weights = map(readable, ((x, lengths, resets), states, weights))
    return request_from(x, states, weights, lengths, resets, network, batch_major, dropout, is_symbolic)


def _call(request: Request, arguments: Sequence[Any], saves: bool) -> Call:
    seed, _, _, _, algorithm, portable = arguments[5:]
    (seed,) = readable([seed], [((1,), torch.int64, request.x.device)])
    chosen = route(algorithm, request.x.device, request.x.dtype, "form that a compiler need not unroll")
    return call_of(request, chosen, Choice(algorithm, portable), saves, seed)


def _result_shapes(request: Request, saves: bool) -> list[tuple[int, ...]]:
    results, made = result_shapes(request.network, request.x.shape[:-1], request.state_shape, request.x.dtype)
    return results + made * saves


def _blank_results(request: Request, saves: bool) -> list[Tensor]:
    return [request.x.new_empty(shape) for shape in _result_shapes(request, saves)]


def _clear_unwritten(record: Tensor, layer: Layer, active: Tensor | None) -> None:
    """An operator's results must be repeatable, but scans skip padding and the gaps that odd sizes leave."""
    if active is not None:
        record.masked_fill_(~active[:, None], 0)
    layout, hidden = layer.record, layer.hidden_size
    starts = (0, *layout.states, layout.unprojected, layout.statistics, layout.pitch)
    slots = trace(layer.cell).slots * hidden
    widths = (slots, layer.output_size, *[hidden] * (len(layout.states) - 1), hidden, layer.statistics_size)
    for start, width, following in zip(starts, widths, starts[1:], strict=False):
        if start + width < following:
            record[..., start + width : following] = 0


@torch.library.custom_op("ostinato::recurrence", mutates_args=(), schema=f"({CALL}, bool saves) -> Tensor[]")
def recurrence(*arguments: Any) -> list[Tensor]:
    request, saves = _request(arguments[:-1], False), arguments[-1]
    if not request.x.numel():
        return _blank_results(request, saves)
    with running_on(request.x):
        call = _call(request, arguments[:-1], saves)
        y, final, saved = phases.forward(call, request.x, request.initial, request.weights)
        for record in saved.records:
            _clear_unwritten(record, call.stack.layers[0], request.sequences.active_rows(record.device))
    return [tensor for tensor in (y, *final, *saved.inputs[1:], *saved.records) if tensor is not None]


@recurrence.register_fake
def _(*arguments: Any) -> list[Tensor]:
    request = _request(arguments[:-1], True)
    # After a refusal the ONNX exporter tries again with Dynamo, which ends up here and would hide the reason.
    if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
        refuse_inexpressible(request)
    return _blank_results(request, arguments[-1])


@torch.library.custom_op(
    "ostinato::recurrence_backward",
    mutates_args=(),
    schema=f"(Tensor?[] given, Tensor[] saved, bool[] wanted, {CALL}) -> Tensor[]",
)
def recurrence_backward(given: Any, saved: list[Tensor], wanted: list[bool], *arguments: Any) -> Any:
    """The wanted ones among the gradients of (x, *states, *weights). The records are left as they are."""
    request = _request(arguments, False)
    forms = [(shape, request.x.dtype, request.x.device) for shape in _result_shapes(request, True)]
    dy, *tensors = readable([*given, *saved], forms)
    if not request.x.numel():
        return [blank.zero_() for blank in _blank_gradients(given, saved, wanted, *arguments)]
    states = request.network.cell.states
    final, kept = tensors[:states], saved_from(request.x, tensors[states:])
    with running_on(request.x):
        call = _call(request, arguments, True)
        first_weight = len(wanted) - len(request.weights)
        wants_initial = wanted[1:first_weight] or [False] * states
        dx, initial, slots = phases.backward_data(call, kept, request.weights, dy, final, wanted[0], wants_initial)
        found = (dx, *initial, *phases.backward_weights(call, kept, slots, wanted[first_weight:]))
    # The biases' gradients share a buffer, which an operator's results may not.
    return [gradient.clone() if gradient.dim() == 1 else gradient for gradient in found if gradient is not None]


@recurrence_backward.register_fake
def _blank_gradients(given: Any, saved: Any, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    x, states, weights = arguments[:3]
    # One tensor on the meta device is enough to send a real call here.
    require_forms([*saved, *weights], [(tensor.shape, x.dtype, x.device) for tensor in (*saved, *weights)])
    return [x.new_empty(tensor.shape) for tensor, want in zip((x, *states, *weights), wanted, strict=True) if want]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, states, weights, lengths, resets, seed, *ctx.options, _ = inputs
    ctx.results = 1 + network_from(ctx.options[0]).cell.states
    ctx.state_count, ctx.weight_count = len(states), len(weights)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[ctx.results :])
    ctx.save_for_backward(*pinned((x, *states, *weights, lengths, resets, seed)), *output[ctx.results :])


def _differentiate(ctx: Any, output_gradients: list[Tensor | None]) -> tuple[Any, ...]:
    tensors, count = ctx.saved_tensors, 1 + ctx.state_count + ctx.weight_count
    # Unlinked, a second derivative would be zero, where it should be refused.
    x, *rest = linked(ctx, tensors[:count]) if torch.is_grad_enabled() else tensors[:count]
    lengths, resets, seed, *saved = tensors[count:]
    states = rest[: ctx.state_count]
    arguments = (x, states, rest[ctx.state_count :], lengths, resets, seed, *ctx.options)
    saved = saved or recurrence(*arguments, True)[ctx.results :]
    wanted = [ctx.needs_input_grad[0], *ctx.needs_input_grad[1], *ctx.needs_input_grad[2]]
    found = iter(recurrence_backward(output_gradients[: ctx.results], saved, wanted, *arguments))
    gradients = [next(found) if want else None for want in wanted]
    return gradients[0], gradients[1:][: len(states)], gradients[1 + len(states) :], *[None] * (len(arguments) - 2)


recurrence.register_autograd(_differentiate, setup_context=_save)
