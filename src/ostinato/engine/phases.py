"""The three phases of a stack of layers: forward, backward data and backward weights. No autograd here.

Every tensor is contiguous and on the current device. Data may have any shape whose rows are as `Sequences` says.
"""

import operator
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ostinato.engine import wavefront
from ostinato.engine.call import Call, LayerGradients, OptionalStates, Saved
from ostinato.engine.loop import LoopScan
from ostinato.engine.multiplying import multiply_all
from ostinato.engine.products import room_for_gradients, weight_gradients, write_input_gradient, write_input_products
from ostinato.errors import NotResidentError
from ostinato.internals import dispatch_mode_count
from ostinato.layer import Scan, Sweep
from ostinato.matmul import pytorch_would_round
from ostinato.network import Network, Weights
from ostinato.plan import Device
from ostinato.product_group import WEIGHT_GRADIENT, Product, Summing

Phase = TypeVar("Phase", bound=Callable[..., Any])


def _taped(phase: Phase) -> Phase:
    """Replay a phase on the kernels from a tape, once its call has come a few times."""

    @wraps(phase)
    def run(call: Call, data: Tensor | Saved, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(data, Saved):
            like, fits = data.records[0], call.stack.backward_fits_a_tape
        else:
            like, fits = data, call.stack.forward_fits_a_tape
        # A dispatch mode, such as selective checkpointing, expects the same operations on every run.
        if not fits or like.is_meta or keywords or not call.stack.program.device or dispatch_mode_count():
            return phase(call, data, *arguments, **keywords)
        try:
            tapes = call.stack.tapes[phase, like.get_device()]
            return tapes.run(phase, call, data, *arguments, kind=call.sequences.host_offsets)
        except NotResidentError:  # a replay in a smaller context
            call.stack.tapes.clear()
            if isinstance(data, Saved) and not call.stack.backward_has_one_plan:
                raise  # an upper layer may have overwritten its record
            return phase(call, data, *arguments)

    return cast(Phase, run)


def _new_states(call: Call, like: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    sizes = call.stack.network.state_sizes
    return [like.new_empty(*call.state_shape, size) if want else None for size, want in zip(sizes, wanted, strict=True)]


@_taped
def forward(
    call: Call, x: Tensor, initial: OptionalStates, weights: Sequence[Tensor]
) -> tuple[Tensor | None, list[Tensor | None], Saved]:
    """The output, the final states or their histories, and what backward needs if the call trains."""
    stack, network, trains = call.stack, call.stack.network, call.stack.program.trains
    if stack.forward.chunks:
        return stack.forward.candidates[0].run(wavefront.forward, call, x, initial, weights)
    final: list[Tensor | None] = [
        x.new_empty(*shape) for shape in network.state_result_shapes(x.shape[:-1], call.state_shape)
    ]
    inputs, records = [], []
    y: Tensor | None = None
    for index, candidates in enumerate(stack.forward.candidates):
        if y is not None:
            x = call.dropout(y, index - 1, stack.program.device) if call.dropout else y
        y, record = candidates.run(
            _forward_layer, call, index, x, network.layer_weights(weights, index), initial, final
        )
        if trains and record is not None:
            inputs.append(x)
            records.append(record)
        del record
    return y, final, Saved(inputs, records)


def _forward_layer(
    scan: Scan,
    call: Call,
    index: int,
    x: Tensor,
    weights: Sequence[Weights],
    initial: OptionalStates,
    final: OptionalStates,
) -> tuple[Tensor | None, Tensor | None]:
    """The layer's output and record."""
    network, layer, saves = call.stack.network, call.stack.layers[index], call.stack.program.trains
    y = record = None
    mask = _mask(call, index, call.stack.program.device)
    if saves or not scan.fuses_input:
        record = x.new_empty((call.sequences.rows, layer.directions, layer.record_pitch(saves)))
        if not scan.fuses_input:
            write_input_products(layer, weights, x, record, call.stack.program.device)
            if mask is not None:
                record[..., layer.gate_size :][..., : layer.hidden_size] = mask
    if index and not saves and not scan.fuses_input:
        y = x  # the output of the layer below, which nothing reads again
    elif call.returns_output or index < network.num_layers - 1:
        y = x.new_empty(*x.shape[:-1], network.output_size)
    final, histories = _final_or_histories(network, final, index)
    slot = index * layer.directions
    scan(Sweep(call.sequences, weights, slot, initial, final, y, record, x, saves, histories=histories, mask=mask))
    return y, record


def _mask(call: Call, index: int, device: Device | None) -> Tensor | None:
    layer = call.stack.layers[index]
    return call.dropout.noise(index, layer, device) if call.dropout and layer.cell.noise else None


def _final_or_histories(
    network: Network, states: OptionalStates, index: int
) -> tuple[OptionalStates, tuple[Tensor | None, ...] | None]:
    """A call's resulting states, or their gradients, as a layer's sweep takes them."""
    if not network.all_states:
        return states, None
    return (None,) * len(states), tuple(None if history is None else history[index] for history in states)


def differentiable_forward(
    call: Call, x: Tensor, initial: OptionalStates, weights: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """`forward` through the loop, in operations that autograd can differentiate any number of times."""
    network, finals = call.stack.network, []
    for index, layer in enumerate(call.stack.layers):
        if index and call.dropout:
            x = call.dropout(x, index - 1, None)
        layer_weights, slot = network.layer_weights(weights, index), index * network.directions
        sweep = Sweep(call.sequences, layer_weights, slot, initial, x=x, mask=_mask(call, index, None))
        scan = LoopScan(layer, differentiable=True, in_float64=pytorch_would_round(layer.precision, x))
        y, final, histories = scan.forward(sweep, network.all_states)
        x = y.reshape(*x.shape[:-1], network.output_size)
        finals += [histories] if network.all_states else final
    pairs = zip(zip(*finals, strict=True), network.state_result_shapes(x.shape[:-1], call.state_shape), strict=True)
    return x, [torch.stack(states).to(x.dtype).reshape(shape) for states, shape in pairs]


@_taped
def backward_data(
    call: Call,
    saved: Saved,
    weights: Sequence[Tensor],
    dy: Tensor | None,
    final_gradients: OptionalStates,
    wants_dx: bool,
    wants_initial: Sequence[bool],
    consumes_saved: bool = False,
) -> tuple[Tensor | None, list[Tensor | None], list[LayerGradients]]:
    """The gradients of x and of the initial states. `consumes_saved` saves memory, but forbids a second call."""
    stack, network = call.stack, call.stack.network
    if stack.backward.chunks:
        wishes = wants_dx, wants_initial, consumes_saved
        return stack.backward.candidates[0].run(wavefront.backward, call, saved, weights, dy, final_gradients, *wishes)
    initial_gradients = _new_states(call, saved.records[0], wants_initial)
    gradients: list[LayerGradients] = []
    for index in reversed(range(network.num_layers)):
        layer, record, layer_weights = stack.layers[index], saved.records[index], network.layer_weights(weights, index)
        slots = room_for_gradients(layer, record, consumes_saved)
        slot = index * network.directions
        final, histories = _final_or_histories(network, final_gradients, index)
        sweep = Sweep(
            call.sequences,
            layer_weights,
            slot,
            final,
            initial_gradients,
            dy,
            record,
            gradients=slots,
            histories=histories,
        )
        gradients.insert(0, LayerGradients(slots, stack.backward.candidates[index].run(operator.call, sweep)))
        del sweep
        dy = None
        if index or wants_dx:
            dy = torch.empty_like(saved.inputs[index])
            write_input_gradient(layer, layer_weights, slots, dy, stack.program.device)
            if index and call.dropout:
                dy = call.dropout(dy, index - 1, stack.program.device)
    return dy, initial_gradients, gradients


@_taped
def backward(
    call: Call,
    saved: Saved,
    weights: Sequence[Tensor],
    output_gradients: OptionalStates,
    wanted: Sequence[bool],
    consumes_saved: bool,
) -> tuple[Tensor | None, ...]:
    """Both backward phases on one tape: the gradients of (x, *initial states, *weights)."""
    dy, *final_gradients = output_gradients
    count = 1 + len(final_gradients)
    dx, initial_gradients, gradients = backward_data(
        call, saved, weights, dy, final_gradients, wanted[0], wanted[1:count], consumes_saved
    )
    return dx, *initial_gradients, *backward_weights(call, saved, gradients, wanted[count:])


@_taped
def backward_weights(
    call: Call, saved: Saved, gradients: Sequence[LayerGradients], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The gradient of each weight that is wanted, in the order of the flat list."""
    network, program, wants = call.stack.network, call.stack.program, iter(wanted)
    results: list[Tensor | None] = []
    products: list[Product] = []
    summings: list[Summing] = []
    for index, layer in enumerate(call.stack.layers):
        x, record, kinds = input_rows(call, saved, index), saved.records[index], network.weight_kinds[index]
        layer_wants = [[kind for kind in kinds if next(wants)] for _ in range(layer.directions)]
        own = weight_gradients(layer, layer_wants, x, record, gradients[index])
        results += [by_kind.get(kind) for by_kind in own.by_kind for kind in kinds]
        products += own.products
        summings += own.summings
    multiply_all(products, WEIGHT_GRADIENT, program.precision, program.device, summings)
    return results


def input_rows(call: Call, saved: Saved, index: int) -> Tensor:
    """A layer's input as a factor of its weights' gradient."""
    x = saved.inputs[index].view(-1, saved.inputs[index].shape[-1])
    if index == 0 and call.stack.layers[0].input_size and (active := call.sequences.active_rows(x.device)) is not None:
        return torch.where(active, x, 0)  # padding may hold NaN, which a zero gradient does not cancel
    return x
