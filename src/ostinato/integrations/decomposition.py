"""The forward operator in PyTorch's own, with batch and length left symbolic. Every export is derived from this.

A step is the loop back end's.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ostinato.backends.loop import LOOP
from ostinato.backends.loop.scan import LoopScan, States
from ostinato.compat.internals import assert_on_device, tensors_in
from ostinato.engine.autograd import split_inputs
from ostinato.engine.call import Call
from ostinato.engine.choice import AUTOMATIC
from ostinato.engine.routing import Route
from ostinato.engine.schedule import Schedule
from ostinato.errors import UnsupportedError
from ostinato.integrations.operators import checked
from ostinato.integrations.time_loop import over_time
from ostinato.spec.network import Weights
from ostinato.spec.sequences import Sequences, restarts_of

# (call, layer, x, initial states, weights) -> [y, *final states or histories]. The data is [steps, batch, width], and
# a state is [directions, batch, width].
LayerForm = Callable[[Call, int, Tensor, list[Tensor], list[Weights]], list[Tensor]]


class _TimeMajor(Sequences):
    def coordinates(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Without a remainder by a symbolic size, which the ONNX exporter cannot translate."""
        step, sequence = torch.arange(self.steps, device=device), torch.arange(self.batch, device=device)
        step, sequence = torch.broadcast_tensors(step[:, None], sequence)
        return step.flatten(), sequence.flatten()


def decomposed(run_layer: LayerForm, *arguments: Any) -> list[Tensor]:
    """What the operator returns for these arguments."""
    *tensors, seed, text, batch_major, dropout, _, _, saves = arguments
    if saves:
        raise UnsupportedError("a graph that saves for backward cannot be decomposed: use torch.export.export")
    network, given, state_shape, inputs = checked(tensors, text, batch_major, True)
    x, initial, weights = split_inputs(network, inputs)
    is_batched, steps, batch, directions = x.dim() == 3, given.steps, given.batch, network.directions

    def time_major(data: Tensor) -> Tensor:
        return data.transpose(0, 1) if batch_major else data if is_batched else data.unsqueeze(1)

    def as_given(data: Tensor) -> Tensor:
        return data.transpose(0, 1) if batch_major else data if is_batched else data.squeeze(1)

    resets = None if given.resets is None else time_major(given.resets)
    sequences = _TimeMajor.padded(steps, batch, False, given.lengths, resets)
    schedule = Schedule(network, x.dtype, "exact", steps, batch, sequences.layout, False, Route(LOOP, ""), AUTOMATIC, 0)
    call, x, finals = Call(schedule, sequences, state_shape, dropout).seeded(seed), time_major(x), []
    if sequences.lengths is not None and not torch.onnx.is_in_onnx_export():
        is_bounded = sequences.lengths.clamp(0, steps) == sequences.lengths
        assert_on_device(is_bounded.all(), "lengths must lie between 0 and the input's number of steps")
        x = without_padding(x, sequences)  # a NaN there would reach the weights' gradients
    initial = [
        x.new_zeros(state_shape[0], batch, size) if state is None else state if is_batched else state.unsqueeze(1)
        for state, size in zip(initial, network.state_sizes, strict=True)
    ]
    for index in range(network.num_layers):
        x = call.dropped(x, index - 1, LOOP) if index else x
        states = [state[index * directions : (index + 1) * directions] for state in initial]
        x, *final = run_layer(call, index, x, states, network.layer_weights(weights, index))
        finals.append(final)
    if network.all_states:
        states = [torch.stack([*map(as_given, own)]) for own in zip(*finals, strict=True)]
    else:
        states = [torch.cat(own) if is_batched else torch.cat(own).squeeze(1) for own in zip(*finals, strict=True)]
    return [as_given(x).contiguous(), *states]


def without_padding(data: Tensor, sequences: Sequences) -> Tensor:
    return data if sequences.lengths is None else torch.where(_is_active(sequences, data.device), data, 0)


def _is_active(sequences: Sequences, where: torch.device) -> Tensor:
    assert sequences.lengths is not None
    return torch.arange(sequences.steps, device=where)[:, None, None] < sequences.lengths[:, None]


def looped_layer(
    call: Call, index: int, x: Tensor, states: list[Tensor], weights: list[Weights], unroll: bool = False
) -> list[Tensor]:
    """A `LayerForm` for any step."""
    network, sequences, layer = call.schedule.network, call.sequences, call.schedule.layers[index]
    loop, mask, passes = LoopScan(layer, differentiable=True), call.step_mask(index, LOOP), []
    kept = range(layer.cell.states) if network.all_states else [layer.cell.output]
    narrow, with_weights = tensors_in(weights)
    for direction, own in enumerate(with_weights(weight.to(loop.dtype) for weight in narrow)):
        is_reversed = bool(direction or layer.reverse)
        products = loop.input_products(x.to(loop.dtype).flatten(0, 1), own)
        if mask is not None:
            products = torch.cat([products, mask[:, direction].to(loop.dtype)], 1)
        active = None if sequences.lengths is None else _is_active(sequences, x.device)
        resets = sequences.resets
        restarts = None if resets is None else restarts_of(resets, sequences.lengths, is_reversed)[..., None]
        by_step = products.unflatten(0, x.shape[:2]), active, restarts
        entering = tuple(state[direction].to(loop.dtype) for state in states)
        own = own._replace(input_matrix=None, input_bias=None)
        passes.append(over_time(partial(_step, loop, kept), entering, by_step, own, is_reversed, unroll))
    finals, histories = (zip(*parts, strict=True) for parts in zip(*passes, strict=True))
    outputs = [without_padding(torch.cat(own, 2), sequences).to(x.dtype) for own in histories]
    if network.all_states:
        return [outputs[layer.cell.output], *outputs]
    return [*outputs, *(torch.stack(own).to(x.dtype) for own in finals)]


def _step(loop: LoopScan, kept: Sequence[int], states: States, given: Any, weights: Weights) -> tuple[States, States]:
    """The new states, and those of them that are kept for every step."""
    (products, is_active, restarts), before = given, states
    if restarts is not None:
        spared = loop.layer.cell.kept_state
        before = tuple(state if at == spared else torch.where(restarts, 0, state) for at, state in enumerate(states))
    slots = loop.slots(products, before, weights)
    _, new = loop.advance((*slots, *(vector.expand_as(slots[0]) for vector in weights.vectors)), before, weights)
    if is_active is not None:
        new = tuple(torch.where(is_active, *pair) for pair in zip(new, states, strict=True))
    return new, tuple(new[at] for at in kept)
