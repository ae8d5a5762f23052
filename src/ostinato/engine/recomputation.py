"""Autograd under `ostinato.recompute`: forward keeps the states that enter each piece, and backward reruns it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ostinato.compat.dynamo import untraced
from ostinato.engine import autograd
from ostinato.engine.autograd import Tensors, split_inputs
from ostinato.engine.call import Call
from ostinato.engine.native import run_native
from ostinato.engine.pieces import Sweep, levels_of, pieces_of
from ostinato.engine.saving import forms_of


class Recomputation(torch.autograd.Function):
    """(call, *inputs) -> results, as `Recurrence`."""

    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Any) -> Tensors:
        (results, kept), resets, ctx.call = _forward(call, inputs), call.sequences.resets, call
        autograd.save(ctx, inputs, (resets,), kept, forms_of((*results, *inputs, resets, *kept)))
        return results

    @staticmethod
    @untraced
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Any, ...]:
        return autograd.differentiate(ctx, output_gradients, _gradients)


def _forward(call: Call, inputs: Tensors) -> tuple[Tensors, Tensors]:
    """The results and what is kept: for each level its input, unless that is x, and then its sweeps' states."""
    network, kept, finals = call.schedule.network, [], []
    x, initial, weights = split_inputs(network, inputs)
    y, initial = _on_grid(call, x), _by_slot(call, initial, x)
    shapes = network.result_shapes(x.shape[:-1], call.state_shape)
    for index, level in enumerate(levels_of(call.schedule)):
        data = call.dropped(y, index - 1, call.schedule.backend) if index else y
        kept += [data] if index else []
        y = _on_grid(call, output := x.new_empty(shapes[0]))
        for sweep in level:
            states = [state[sweep.slots] for state in initial]
            for number, piece in enumerate(pieces_of(call, sweep)):
                kept += states if number else ()
                own, *states = _infer(piece.call, piece.of(data), piece.entered(states), weights[sweep.weights])
                piece.of(y)[..., sweep.columns] = own
                del own
            finals.append(states)
    final = [x.new_empty(shape) for shape in shapes[1:]]  # autograd forbids writing to a view that a function made
    for whole, parts in zip(final, zip(*finals, strict=True), strict=True):
        torch.cat(parts, out=whole.view(-1, *parts[0].shape[1:]))
    return (output if call.returns_output else None, *final), kept


@torch.inference_mode(False)  # in which PyTorch's operator would record nothing
@torch.no_grad()
def _gradients(
    call: Call, inputs: Tensors, kept: Tensors, given: Tensors, wanted: Tensors, is_last_use: bool
) -> Tensors:
    network, backend, remaining = call.schedule.network, call.schedule.backend, iter(kept)
    x, initial, weights = split_inputs(network, inputs)
    wants_dx, wants_initial, wants_weights = split_inputs(network, wanted)
    initial, levels = _by_slot(call, initial, x), []
    for index, level in enumerate(levels_of(call.schedule)):
        data = next(remaining) if index else _on_grid(call, x)
        levels.append((data, [(sweep, _entering(sweep, initial, remaining)) for sweep in level]))

    dy, of_final = _on_grid(call, given[0]), given[1:] if network.all_states else _by_slot(call, given[1:], x)
    of_initial = [torch.empty_like(state) for state in initial]
    of_weights: list[Any] = [None] * len(weights)
    for index, (data, sweeps) in reversed([*enumerate(levels)]):
        dx = torch.zeros_like(data) if index or wants_dx else None
        for sweep, entering in sweeps:
            own_given = dy, *(None if own is None else own[sweep.slots] for own in of_final)
            own_weights = weights[sweep.weights], wants_weights[sweep.weights]
            parts, of_weights[sweep.weights] = _sweep_back(call, sweep, data, entering, *own_weights, own_given, dx)
            for whole, part in zip(of_initial, parts, strict=True):
                whole[sweep.slots] = part
        dy = call.dropped(dx, index - 1, backend) if index and dx is not None else dx
    pairs = zip(of_initial, wants_initial, strict=True)
    of_states = [whole.view(*call.state_shape, -1) if want else None for whole, want in pairs]
    return None if dy is None else dy.view(x.shape), *of_states, *of_weights


def _sweep_back(
    call: Call,
    sweep: Sweep,
    x: Tensor,
    entering: list[list[Tensor]],
    weights: Tensors,
    wants_weights: Tensors,
    given: Tensors,
    dx: Tensor | None,
) -> tuple[Tensors, Tensors]:
    """The gradients of the sweep's initial states and of its weights. That of x is added to any `dx`."""
    dy, *carried = given
    wanted = dx is not None, *[True] * len(carried), *wants_weights
    sums: list[Any] = []
    for piece, states in reversed([*zip(pieces_of(call, sweep), entering, strict=True)]):
        inputs = piece.of(x).contiguous(), *piece.entered(states), *weights
        own_dy = None if dy is None else piece.of(dy)[..., sweep.columns].contiguous()
        own_dx, of_states, found = split_inputs(sweep.network, _rerun(piece.call, inputs, (own_dy, *carried), wanted))
        if dx is not None:
            piece.of(dx).add_(own_dx)
        carried, sums = piece.entered([*of_states]), _added(sums, found)
        del inputs, own_dy, own_dx, found  # before the next piece allocates
    return carried, [None if total is None else total.to(x.dtype) for total in sums]


def _on_grid(call: Call, data: Any) -> Any:
    return None if data is None else data.view(*call.sequences.grid, data.shape[-1])


def _by_slot(call: Call, states: Tensors, like: Tensor) -> list[Tensor]:
    """[layers * directions, batch, width], with zeros for None so that all pieces run the same kernels."""
    network = call.schedule.network
    shapes = ((network.num_layers * network.directions, call.sequences.batch, size) for size in network.state_sizes)
    return [
        like.new_zeros(shape) if own is None else own.view(shape) for own, shape in zip(states, shapes, strict=True)
    ]


def _entering(sweep: Sweep, initial: Tensors, kept: Iterator[Tensor]) -> list[list[Tensor]]:
    return [[state[sweep.slots] for state in initial], *([next(kept) for _ in initial] for _ in sweep.spans[1:])]


def _added(sums: list[Any], found: Tensors) -> list[Any]:
    """In at least float32, so that the error does not grow with the number of pieces."""
    if not sums:
        return [*found]
    return [
        None if total is None else total.to(torch.promote_types(total.dtype, torch.float32)).add_(own)
        for total, own in zip(sums, found, strict=True)
    ]


def _infer(call: Call, x: Tensor, states: Tensors, weights: Tensors) -> Tensors:
    if call.schedule.choice.name != "auto" and not call.schedule.route.is_native:
        call.schedule.forward  # noqa: B018 (a forced algorithm refuses now, and not in backward)
    call, inputs = call._replace(schedule=call.schedule.changed(trains=False)), (x.contiguous(), *states, *weights)
    if call.schedule.route.is_native and (results := run_native(call, inputs[0], states, weights)):
        return [result.contiguous() for result in results]
    return autograd.forward(call, inputs)[0]


def _rerun(call: Call, inputs: Tensors, given: Tensors, wanted: Tensors) -> Tensors:
    """A piece's gradients."""
    if call.schedule.route.is_native:
        leaves = [tensor.detach().requires_grad_(want) for tensor, want in zip(inputs, wanted, strict=True)]
        with torch.enable_grad():
            results = run_native(call, *split_inputs(call.schedule.network, leaves))
        if results:
            found = autograd.gradients_of(results, leaves, given, wanted, create_graph=False)
            # Copies, since PyTorch may give both biases one tensor.
            return [None if own is None else own.clone(memory_format=torch.contiguous_format) for own in found]
    return autograd.gradients(call, inputs, autograd.forward(call, inputs)[1], given, wanted, True)
