"""The three phases of a stack of layers: forward, backward data and backward weights. No autograd here.

Every tensor is contiguous and on the current device. Data may have any shape whose rows are as `Sequences` says.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ostinato.backends.ahead import offered_rehearsal, skips_copies
from ostinato.backends.blas import pytorch_would_round
from ostinato.backends.gemm import WEIGHT_GRADIENT, ColumnSum, Gemm
from ostinato.backends.interface import Scan, ScanArgs
from ostinato.backends.loop import LOOP
from ostinato.backends.loop.scan import LoopScan
from ostinato.compat.internals import dispatch_mode_count
from ostinato.engine import counting, wavefront
from ostinato.engine.blanks import QuickBlanks, on_meta_device
from ostinato.engine.call import Call, LayerGradients, OptionalStates, Saved
from ostinato.engine.products import room_for_gradients, weight_gradients, write_input_gradient, write_input_products
from ostinato.errors import NotResidentError
from ostinato.spec.network import Network, Weights
from ostinato.spec.sizes import planned_rows

Phase = TypeVar("Phase", bound=Callable[..., Any])


def _replayed(phase: Phase) -> Phase:
    """Replay a phase, once its call has come a few times."""

    @wraps(phase)
    def run(call: Call, data: Tensor | Saved, *arguments: Any) -> Any:
        schedule = call.schedule
        like, own = (data.records[0], schedule.backward) if isinstance(data, Saved) else (data, schedule.forward)
        # A dispatch mode, such as selective checkpointing, expects the same operations on every run.
        if not own.is_replayed or like.is_meta or dispatch_mode_count():
            return phase(call, data, *arguments)
        key, sequences = (phase, like.get_device(), schedule.backend.context(like)), call.sequences
        results, replays, rows = NotImplemented, schedule.replays[key], sequences.rows
        try:
            if own.resizing is not None and (sequences.host_offsets or not replays.replays):
                results = own.resizing[key, planned_rows(rows)].run(
                    phase, rows, sequences.steps, call, data, *arguments
                )
            if results is NotImplemented:
                kind = sequences.host_offsets and (sequences.host_offsets if own.chunks else rows)
                results = replays.run(phase, call, data, *arguments, kind=kind)
        except NotResidentError:  # in a smaller context; the first scan was refused, so no record is overwritten
            return phase(call, data, *arguments)
        if schedule.backend.context(like) != key[-1]:  # a recording would have that context's plans
            schedule.replays.pop(key, None)
            (own.resizing or {}).clear()
        return results

    return cast(Phase, run)


def _offering_rehearsal(phase: Phase) -> Phase:
    @wraps(phase)
    def run(*arguments: Any) -> Any:
        token = offered_rehearsal.set(partial(rehearse, *arguments))
        try:
            return phase(*arguments)
        finally:
            offered_rehearsal.reset(token)

    return cast(Phase, run)


def rehearse(call: Call, x: Tensor, initial: OptionalStates, weights: Sequence[Tensor]) -> None:
    """Go through the phases on the meta device. That compiles each plan, and drops those that do not fit."""
    wanted = [tensor is not None and tensor.requires_grad for tensor in (x, *initial)] + [True] * len(weights)
    call, x, initial, weights = on_meta_device((call, x, initial, weights))
    with QuickBlanks():
        y, final, saved = forward(call, x, initial, weights)
        if call.schedule.trains:
            given = final if y is None or call.schedule.network.all_states else [None] * len(final)
            backward(call, saved, weights, (y, *given), wanted, True)


def _new_states(call: Call, like: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    sizes = call.schedule.network.state_sizes
    return [like.new_empty(*call.state_shape, size) if want else None for size, want in zip(sizes, wanted, strict=True)]


@_replayed
@counting.counted(counting.of_forward)
@_offering_rehearsal
def forward(
    call: Call, x: Tensor, initial: OptionalStates, weights: Sequence[Tensor]
) -> tuple[Tensor | None, list[Tensor | None], Any]:
    """The output, the final states or their histories, and what backward needs if the call trains."""
    schedule, network, trains = call.schedule, call.schedule.network, call.schedule.trains
    if schedule.forward.chunks:
        return schedule.forward.candidates[0].run(x, wavefront.forward, call, x, initial, weights)
    final: list[Tensor | None] = [
        x.new_empty(*shape) for shape in network.result_shapes(x.shape[:-1], call.state_shape)[1:]
    ]
    inputs, records = [], []
    y: Tensor | None = None
    for index, candidates in enumerate(schedule.forward.candidates):
        if y is not None:
            x = call.dropped(y, index - 1, schedule.backend)
        y, record = candidates.run(
            x, _forward_layer, call, index, x, network.layer_weights(weights, index), initial, final
        )
        if trains and record is not None:
            inputs.append(x)
            records.append(record)
        del record
    return y, final, Saved(inputs, records) if trains else None


def forward_replay(call: Call, x: Tensor, tensors: Sequence[Any]) -> Any:
    """If this call has a replay: that, as a function of the seeded call, x, and the states and weights but None.

    The caller vouches for the shapes. It returns None if it cannot serve.
    """
    if dispatch_mode_count():
        return None
    schedule, sequences, key = call.schedule, call.sequences, (forward.__wrapped__, x.get_device(), None)  # type: ignore[attr-defined]
    call, states = (
        call.seeded(x.new_empty(1, dtype=torch.int64) if call.is_random else None),
        schedule.network.cell.states,
    )
    arguments = call, x, tensors[:states], tensors[states:]
    for replay in schedule.replays[key].replays:
        if replay.kind is None and replay.accepts(*arguments):
            return replay.run_unchecked
    resizing = schedule.forward.resizing
    for replay in () if resizing is None else resizing[key, planned_rows(sequences.rows)].replays[::-1]:
        if replay.accepts(sequences.rows, sequences.steps, *arguments):
            return partial(_at_own_length, replay.run_unchecked)
    return None


def _at_own_length(run: Callable[..., Any], call: Call, *tensors: Tensor) -> Any:
    return run(call.sequences.rows, call.sequences.steps, call, *tensors)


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
    network, layer, saves = call.schedule.network, call.schedule.layers[index], call.schedule.trains
    y = record = None
    mask = call.step_mask(index, call.schedule.backend)
    if layer.is_fed and not saves and x.shape[-1] == layer.directions * layer.record_pitch(saves):
        record = x  # which the scan only reads
    elif saves or not scan.fuses_input:
        record = x.new_empty((call.sequences.rows, layer.directions, layer.record_pitch(saves)))
        if not scan.fuses_input:
            write_input_products(layer, weights, x, record, call.schedule.backend)
            if mask is not None:
                record[..., layer.gate_size :][..., : layer.hidden_size] = mask
    if index and not saves and not scan.fuses_input:
        y = x  # the output of the layer below, which nothing reads again
    elif call.returns_output or index < network.num_layers - 1:
        y = x.new_empty(*x.shape[:-1], network.output_size)
    final, histories = _final_or_histories(network, final, index)
    slot = index * layer.directions
    scan(
        ScanArgs(call.sequences, weights, x, slot, initial, final, y, record, x, saves, histories=histories, mask=mask)
    )
    return y, record


def _final_or_histories(
    network: Network, states: OptionalStates, index: int
) -> tuple[OptionalStates, tuple[Tensor | None, ...] | None]:
    """A call's resulting states, or their gradients, as a layer's scan takes them."""
    if not network.all_states:
        return states, None
    return (None,) * len(states), tuple(None if history is None else history[index] for history in states)


def differentiable_forward(
    call: Call, x: Tensor, initial: OptionalStates, weights: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """`forward` through the loop, in operations that autograd can differentiate any number of times."""
    network, finals = call.schedule.network, []
    for index, layer in enumerate(call.schedule.layers):
        if index:
            x = call.dropped(x, index - 1, LOOP)
        layer_weights, slot = network.layer_weights(weights, index), index * network.directions
        args = ScanArgs(call.sequences, layer_weights, x, slot, initial, x=x, mask=call.step_mask(index, LOOP))
        scan = LoopScan(layer, differentiable=True, in_float64=pytorch_would_round(layer.precision, x))
        y, final, histories = scan.forward(args, network.all_states)
        x = y.reshape(*x.shape[:-1], network.output_size)
        finals += [histories] if network.all_states else final
    pairs = zip(zip(*finals, strict=True), network.result_shapes(x.shape[:-1], call.state_shape)[1:], strict=True)
    return x, *(torch.stack(states).to(x.dtype).reshape(shape) for states, shape in pairs)


@_replayed
@counting.counted(counting.of_data_gradients, "wants_dx")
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
    schedule, network = call.schedule, call.schedule.network
    if schedule.backward.chunks:
        wishes = wants_dx, wants_initial, consumes_saved
        return schedule.backward.candidates[0].run(
            saved.records[0], wavefront.backward, call, saved, weights, dy, final_gradients, *wishes
        )
    initial_gradients = _new_states(call, saved.records[0], wants_initial)
    gradients: list[LayerGradients] = []
    for index in reversed(range(network.num_layers)):
        layer, record, layer_weights = (
            schedule.layers[index],
            saved.records[index],
            network.layer_weights(weights, index),
        )
        slots = room_for_gradients(layer, record, consumes_saved)
        slot = index * network.directions
        final, histories = _final_or_histories(network, final_gradients, index)
        args = ScanArgs(
            call.sequences,
            layer_weights,
            record,
            slot,
            final,
            initial_gradients,
            dy,
            record,
            gradients=slots,
            histories=histories,
        )
        gradients.insert(0, LayerGradients(slots, schedule.backward.candidates[index].run(record, operator.call, args)))
        del args
        dy = None
        if index or wants_dx:
            dy = torch.empty_like(saved.inputs[index])
            write_input_gradient(layer, layer_weights, slots, dy, schedule.backend)
            if index:
                dy = call.dropped(dy, index - 1, schedule.backend)
    return dy, initial_gradients, gradients


@_replayed
def backward(
    call: Call,
    saved: Saved,
    weights: Sequence[Tensor],
    output_gradients: OptionalStates,
    wanted: Sequence[bool],
    consumes_saved: bool,
) -> tuple[Tensor | None, ...]:
    """Both backward phases in one replay: the gradients of (x, *initial states, *weights)."""
    dy, *final_gradients = output_gradients
    count = 1 + len(final_gradients)
    dx, initial_gradients, gradients = backward_data(
        call, saved, weights, dy, final_gradients, wanted[0], wanted[1:count], consumes_saved
    )
    return dx, *initial_gradients, *backward_weights(call, saved, gradients, wanted[count:])


@_replayed
@counting.counted(counting.of_weight_gradients, "wanted")
def backward_weights(
    call: Call, saved: Saved, gradients: Sequence[LayerGradients], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The gradient of each weight that is wanted, in the order of the flat list."""
    network, schedule, wants = call.schedule.network, call.schedule, iter(wanted)
    results: list[Tensor | None] = []
    products: list[Gemm] = []
    column_sums: list[ColumnSum] = []
    for index, layer in enumerate(call.schedule.layers):
        x, record, kinds = input_rows(call, saved, index), saved.records[index], network.weight_kinds[index]
        layer_wants = [[kind for kind in kinds if next(wants)] for _ in range(layer.directions)]
        own = weight_gradients(layer, layer_wants, x, record, gradients[index])
        results += [by_kind.get(kind) for by_kind in own.by_kind for kind in kinds]
        products += own.products
        column_sums += own.column_sums
    schedule.backend.multiply(products, WEIGHT_GRADIENT, schedule.precision, column_sums)
    return results


def input_rows(call: Call, saved: Saved, index: int) -> Tensor:
    """A layer's input as a factor of its weights' gradient."""
    x = saved.inputs[index].view(-1, saved.inputs[index].shape[-1])
    if (
        index == 0
        and not skips_copies(x)
        and call.schedule.layers[0].input_size
        and (active := call.sequences.active_rows(x.device)) is not None
    ):
        return torch.where(active, x, 0)  # padding may hold NaN, which a zero gradient does not cancel
    return x
