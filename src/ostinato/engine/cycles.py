"""Running a `Cycle` on a back end: its buffers, and autograd over it and its adjoint."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ostinato.backends.gemm import WEIGHT_GRADIENT, Gemm
from ostinato.backends.interface import Backend, CycleArgs
from ostinato.backends.loop.cycle import differentiable_cycle
from ostinato.compat.dynamo import untraced
from ostinato.compat.internals import autocast_off, is_backward_followed
from ostinato.engine.autograd import gradients_by_loop, pull_back
from ostinato.engine.saving import forms_of, linked, pinned, readable
from ostinato.spec.adjoint import Part, adjoint_of
from ostinato.spec.cycle import Carry, Cycle
from ostinato.spec.layer import Precision

Tensors = Sequence[Any]


class CycleCall(NamedTuple):
    """Its tensors are (*inputs, *initial states, *matrices), and its results (*outputs, *final states)."""

    cycle: Cycle
    inputs: tuple[int, ...]  # their buffers
    outputs: tuple[int, ...]
    steps: int
    batch: int
    reverse: bool
    backend: Backend
    precision: Precision

    def split(self, tensors: Tensors) -> tuple[dict[int, Tensor], Tensors, Tensors]:
        first, last = len(self.inputs), len(self.inputs) + len(self.cycle.carries)
        return dict(zip(self.inputs, tensors, strict=False)), tensors[first:last], tensors[last:]

    def forward_cycle(self, trains: bool) -> Cycle:
        return self.cycle.keeping(self.cycle.read.union(self.outputs) if trains else frozenset(self.outputs))


def run_cycle(call: CycleCall, tensors: Tensors) -> Tensors:
    """The inputs and matrices are contiguous, and autocast is off."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Cycle.apply(call, *tensors)
    return _forward(call, call.forward_cycle(trains=False), tensors)[0]


def _forward(call: CycleCall, cycle: Cycle, tensors: Tensors) -> tuple[Tensors, Tensors]:
    given, initial, matrices = call.split(tensors)
    buffers = _scanned(call, cycle, given, initial, matrices, call.reverse, initial[0])
    finals = [_last(call, cycle, buffers, carry, call.reverse).clone() for carry in cycle.carries]
    return (*(buffers[output].detach() for output in call.outputs), *finals), buffers


def _scanned(
    call: CycleCall,
    cycle: Cycle,
    given: Mapping[int, Tensor],
    initial: Tensors,
    matrices: Tensors,
    reverse: bool,
    like: Tensor,
) -> list[Any]:
    """Every buffer that the cycle uses, after its last step. Without `initial` states, they start at zero."""
    buffers: list[Any] = [given.get(number) if number in cycle.read else None for number in range(len(cycle.buffers))]
    for place, (before, after) in enumerate(cycle.carries):
        own = cycle.buffers[after]
        shape = (call.steps + 1 if own.timing == "step" else 2, call.batch, own.width)
        buffers[before] = buffers[after] = room = (like.new_empty if initial else like.new_zeros)(
            shape, dtype=own.dtype
        )
        if own.timing == "step":
            buffers[before], buffers[after] = (room[:-1], room[1:])[:: -1 if reverse else 1]
        if initial:
            room[-1 if reverse and own.timing == "step" else 0] = initial[place]
    for number in cycle.written:
        if buffers[number] is None:
            own = cycle.buffers[number]
            shape = (call.steps if own.timing == "step" else 1, call.batch, own.width)
            buffers[number] = (like.new_zeros if own.starts_zeroed else like.new_empty)(shape, dtype=own.dtype)
    scan = call.backend.cycle_scan(cycle, call.batch, call.precision, tuple(own.dtype for own in matrices))
    scan(CycleArgs(buffers, matrices, like, call.steps, reverse))
    return buffers


def _last(call: CycleCall, cycle: Cycle, buffers: Tensors, carry: Carry, reverse: bool) -> Tensor:
    is_kept = cycle.buffers[carry.after].timing == "step"
    return buffers[carry.after][(0 if reverse else -1) if is_kept else call.steps % 2]


class _Cycle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: CycleCall, *tensors: Tensor) -> Tensors:
        results, buffers = _forward(call, cycle := call.forward_cycle(trains=True), tensors)
        made = [buffers[number] for number in sorted(cycle.read.difference(call.inputs))]
        # Like those of a loop, the outputs may be changed in place.
        saved = {own.untyped_storage() for own in made}
        results = tuple(own.clone() if own.untyped_storage() in saved else own for own in results)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*pinned(tensors), *made)
        ctx.call, ctx.forms = call, forms_of((*results, *tensors, *made))
        return results

    @staticmethod
    @untraced
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        call, wanted, count = ctx.call, ctx.needs_input_grad[1:], len(gradients)
        is_followed = is_backward_followed()
        saved = readable(ctx.saved_tensors, ctx.forms[count:])
        tensors, made = saved[: len(wanted)], saved[len(wanted) :]
        with autocast_off():
            if torch.is_grad_enabled():
                return None, *gradients_by_loop(_forward_by_loop, call, linked(ctx, tensors), gradients, wanted)
            if is_followed:
                return None, *pull_back(_forward_by_loop, call, tensors, wanted, gradients)
            return None, *_gradients(call, tensors, made, readable(gradients, ctx.forms[:count]), wanted)


def _forward_by_loop(call: CycleCall, *tensors: Tensor) -> Tensors:
    return differentiable_cycle(call.cycle, *call.split(tensors), call.outputs, call.steps, call.reverse)


def _gradients(call: CycleCall, tensors: Tensors, made: Tensors, gradients: Tensors, wanted: Sequence[bool]) -> Tensors:
    cycle, (inputs, initial, matrices) = call.forward_cycle(trains=True), call.split(tensors)
    saved = inputs | dict(zip(sorted(cycle.read.difference(call.inputs)), made, strict=True))
    given = {output: own for output, own in zip(call.outputs, gradients, strict=False) if own is not None}
    for (_, after), final in zip(cycle.carries, gradients[len(call.outputs) :], strict=True):
        if final is not None:  # it joins that of the last step's state
            given[after] = given[after].clone() if after in given else final.new_zeros(call.steps, *final.shape)
            given[after][0 if call.reverse else -1] += final
    wants_inputs, wants_initial, wants_matrices = call.split(wanted)
    adjoint = adjoint_of(cycle, frozenset(given), frozenset(number for number, want in wants_inputs.items() if want))
    saved |= {adjoint.given[output]: own for output, own in given.items()}
    turned = [matrix.mT.contiguous() for matrix in matrices]
    buffers = _scanned(call, adjoint.cycle, saved, (), turned, not call.reverse, initial[0])
    carried = {carry.after: carry for carry in adjoint.cycle.carries}

    def total(owner: int, like: Tensor) -> Tensor | None:
        found = None
        for part in adjoint.parts.get(owner, ()):
            own = buffers[part.buffer]
            if part.buffer in carried:
                own = _last(call, adjoint.cycle, buffers, carried[part.buffer], not call.reverse)
            own = _in_columns_of(like, own, part)
            found = own if found is None else found + own
        return None if found is None else found.to(like.dtype)

    results = [total(number, own) if wants_inputs[number] else None for number, own in inputs.items()]
    results += [
        total(carry.before, own) if want else None
        for carry, own, want in zip(cycle.carries, initial, wants_initial, strict=True)
    ]
    pairs = ((buffers[adjoint.results[own.matrix]], saved[own.operand]) for own in cycle.products)
    return results + _matrix_gradients(call, list(pairs), matrices, wants_matrices)


def _in_columns_of(like: Tensor, gradient: Tensor, part: Part) -> Tensor:
    if part.repeated is None:
        return gradient[..., : like.shape[-1]].sum_to_size(like.shape[-gradient.dim() :]).view_as(like)
    (_, column, *strides), *sizes = part.repeated
    shape = (*like.shape[:-1], *(size if stride else 1 for size, stride in zip(sizes, strides, strict=True)))
    result, summed = (
        gradient.new_zeros(like.shape),
        gradient.unflatten(-1, sizes).sum_to_size(shape[-gradient.dim() - 1 :]),
    )
    result.as_strided(shape, (*result.stride()[:-1], *strides), column).copy_(summed)
    return result


def _matrix_gradients(call: CycleCall, factors: Tensors, matrices: Tensors, wanted: Sequence[bool]) -> list[Any]:
    """One product over all steps for each block, from the gradients of its results and its operands."""
    gradients, gemms = [], []
    for pair, matrix, want in zip(factors, matrices, wanted, strict=True):
        gradients.append(gradient := pair[1].new_empty(matrix.shape) if want else None)
        if gradient is not None:
            lefts, rights = (own.flatten(0, 1).split(size, 1) for own, size in zip(pair, matrix.shape[1:], strict=True))
            gemms += [Gemm(out, (left,), (right,)) for out, left, right in zip(gradient, lefts, rights, strict=False)]
    if gemms:
        call.backend.multiply(
            gemms, WEIGHT_GRADIENT, "tf32" if all(own.itemsize == 2 for own in matrices) else call.precision
        )
    return [None if own is None else own.to(matrix.dtype) for own, matrix in zip(gradients, matrices, strict=True)]
