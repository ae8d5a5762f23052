"""The three phases as two PyTorch operators, which a compiler or an exporter sees as one node each.

Forward returns [y, *final states], and if it saves, [*the inputs of the upper layers, *the records] after them.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ostinato.cells.tracing import trace
from ostinato.compat.importing import when_imported
from ostinato.compat.internals import FLOP_COUNTER
from ostinato.engine import autograd, checks, counting
from ostinato.engine.call import Call, schedule_of
from ostinato.engine.choice import Choice
from ostinato.engine.native import run_native
from ostinato.engine.run import running_on
from ostinato.engine.saving import readable, require_forms, result_shapes
from ostinato.spec.layer import Layer
from ostinato.spec.network import Network
from ostinato.spec.sequences import Sequences
from ostinato.spec.storage import network_from

OBSTACLE = "form that a compiler need not unroll"
CALL = (
    "Tensor x, Tensor[] states, Tensor[] weights, Tensor? lengths, Tensor? resets, Tensor? seed, "
    "str network, bool batch_major, float dropout, str algorithm, bool portable"
)


def checked(
    tensors: Sequence[Any], text: str, batch_major: bool, is_symbolic: bool
) -> tuple[Network, Sequences, tuple[int, ...], list[Any]]:
    """Last come the states' shape and the inputs. Symbolic tensors have no values, and must gain no bound on a size."""
    network, (x, states, weights, lengths, resets) = network_from(text), tensors
    if not is_symbolic:
        (x, lengths, resets), states, weights = map(readable, ((x, lengths, resets), states, weights))
    checks.check_input(x, (2, 3), network, is_symbolic)
    checks.check_weights(weights, x, network)
    initial = _or_zeros(states, network, None)
    sequences, shape = checks.checked_batch(network, x, initial, lengths, resets, batch_major, not is_symbolic)
    return network, sequences, shape, [x, *initial, *weights]


def _or_zeros(of_states: Sequence[Any], network: Network, absent: Any) -> Sequence[Any]:
    """The list of states is empty for zeros."""
    if of_states and len(of_states) != network.cell.states:
        raise checks.ArgumentError(f"states must be none or {network.cell.states} tensors, got {len(of_states)}")
    return of_states or [absent] * network.cell.states


def _call(arguments: Sequence[Any], saves: bool) -> tuple[Call, list[Any]]:
    *tensors, seed, text, batch_major, dropout, algorithm, portable = arguments
    network, sequences, state_shape, inputs = checked(tensors, text, batch_major, False)
    x, initial, _ = autograd.split_inputs(network, inputs)
    # PyTorch's operator saves nothing for our backward, and on a GPU may wait for masks, which a CUDA graph forbids.
    may_be_native = x.is_cpu and algorithm == "auto" and not (saves or network.extension) and seed is None
    obstacle = "" if may_be_native else OBSTACLE
    schedule = schedule_of(network, sequences, x, initial, saves, Choice(algorithm, portable), obstacle)
    (seed,) = readable([seed], [((1,), torch.int64, x.device)])
    return Call(schedule, sequences, state_shape, dropout).seeded(seed), inputs


def _blank_results(network: Network, x: Tensor, state_shape: tuple[int, ...], saves: bool) -> list[Tensor]:
    results, made = result_shapes(network, x.shape[:-1], state_shape, x.dtype)
    return [x.new_empty(shape) for shape in results + made * saves]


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
    call, inputs = _call(arguments[:-1], arguments[-1])
    x, network = inputs[0], call.schedule.network
    if not x.numel():
        return _blank_results(network, x, call.state_shape, arguments[-1])
    with running_on(x):
        if call.schedule.is_left_to_pytorch and (found := run_native(call, *autograd.split_inputs(network, inputs))):
            return [result.contiguous() for result in found]
        results, made = autograd.forward(call, inputs)
        for record in made[network.num_layers - 1 :]:
            _clear_unwritten(record, call.schedule.layers[0], call.sequences.active_rows(x.device))
    return [*results, *made]


@recurrence.register_fake
def _(*arguments: Any) -> list[Tensor]:
    network, _, state_shape, inputs = checked(arguments[:5], arguments[6], arguments[7], True)
    return _blank_results(network, inputs[0], state_shape, arguments[-1])


@torch.library.custom_op(
    "ostinato::recurrence_backward",
    mutates_args=(),
    schema=f"(Tensor?[] given, Tensor[] saved, bool[] wanted, {CALL}) -> Tensor[]",
)
def recurrence_backward(given: Any, saved: list[Tensor], wanted: list[bool], *arguments: Any) -> Any:
    """The wanted ones among the gradients of (x, *states, *weights). The records are left as they are."""
    call, inputs = _call(arguments, True)
    x, network, states = inputs[0], call.schedule.network, len(arguments[1])
    results, made = result_shapes(network, x.shape[:-1], call.state_shape, x.dtype)
    tensors = readable([*given, *saved], [(shape, x.dtype, x.device) for shape in results + made])
    if not x.numel():
        return [blank.zero_() for blank in _blank_gradients(given, saved, wanted, *arguments)]
    wanted = [wanted[0], *_or_zeros(wanted[1 : 1 + states], network, False), *wanted[1 + states :]]
    with running_on(x):
        found = autograd.gradients(call, inputs, tensors[len(results) :], tensors[: len(results)], wanted, False)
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
    ctx.results, ctx.states = 1 + network_from(ctx.options[0]).cell.states, len(states)
    ctx.mark_non_differentiable(*output[ctx.results :])
    autograd.save(ctx, (x, *states, *weights), (lengths, resets, seed), output[ctx.results :], None)


def _differentiate(ctx: Any, output_gradients: list[Tensor | None]) -> tuple[Any, ...]:
    given, (x, *rest), others, saved = autograd.restore(ctx, output_gradients[: ctx.results])
    states = rest[: ctx.states]
    arguments = (x, states, rest[ctx.states :], *others, *ctx.options)
    saved = saved or recurrence(*arguments, True)[ctx.results :]
    wanted = [ctx.needs_input_grad[0], *ctx.needs_input_grad[1], *ctx.needs_input_grad[2]]
    gradients = autograd.in_places(recurrence_backward([*given], [*saved], wanted, *arguments), wanted)
    return gradients[0], gradients[1:][: len(states)], gradients[1 + len(states) :], *[None] * (len(arguments) - 2)


recurrence.register_autograd(_differentiate, setup_context=_save)


def _forward_flops(x: Sequence[int], *arguments: Any, **_: Any) -> int:
    """The counter passes each tensor's shape."""
    return 2 * prod(x[:-1]) * counting.of_forward(network_from(arguments[5]))


def _backward_flops(given: Any, saved: Any, wanted: list[bool], x: Sequence[int], *arguments: Any, **_: Any) -> int:
    network, of_weights = network_from(arguments[5]), wanted[1 + len(arguments[0]) :]
    count = counting.of_data_gradients(network, wanted[0]) + counting.of_weight_gradients(network, of_weights)
    return 2 * prod(x[:-1]) * count


def _register_flops(counter: Any) -> None:
    counter.register_flop_formula(torch.ops.ostinato.recurrence)(_forward_flops)
    counter.register_flop_formula(torch.ops.ostinato.recurrence_backward)(_backward_flops)


when_imported(FLOP_COUNTER, _register_flops)
