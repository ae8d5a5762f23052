"""`torch.func` over the three phases.

`vmap` folds its members into the batch, or runs them one by one if their weights differ. First derivatives use the
backward phases. Forward-mode and higher derivatives, and `make_fx`, use the loop, which PyTorch can follow by itself.

The functions here take a `Setup` and then tensors: offsets, seed, lengths, resets, caller rows, x, *initial states,
*weights. `Gradients` also takes those of y and of the final states, and what `Forward` saved. Data is [rows, width].
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ostinato.backends.masks import Dropout
from ostinato.compat.dynamo import untraced
from ostinato.compat.internals import autocast_off, is_forward_mode, is_symbolic
from ostinato.engine import autograd, checks, phases
from ostinato.engine.call import Call, OptionalStates, Saved, schedule_of
from ostinato.engine.choice import Choice
from ostinato.engine.run import run_empty, running_on
from ostinato.engine.saving import forms_of, readable, require_forms
from ostinato.integrations.vmap import fold, member_gradients, unfold
from ostinato.spec.network import Network
from ostinato.spec.sequences import MAX_ROWS, Sequences

OBSTACLE = "rules for torch.func and forward-mode derivatives"
FIXED = 5  # tensors before x, which have no derivatives
Axes = list[int | None]


@dataclass(frozen=True)
class Setup:
    network: Network
    steps: int
    batch: int
    dropout: float
    choice: Choice
    saves: bool
    host_offsets: Sequence[int] | None = None
    members: int = 1  # of the batch, each with weight gradients of its own
    wanted: tuple[bool, ...] = ()  # among the gradients of (x, *initial states, *weights)

    @property
    def data_axes(self) -> Axes:
        """Where x or y, and then each state, counts rows or sequences."""
        return [0, *[1] * self.network.cell.states]

    @property
    def input_axes(self) -> Axes:
        """The same for every input of `Forward`: None for what the members must share."""
        return [None, None, 0, 0, 0, *self.data_axes] + [None] * len(self.network.weight_keys)

    @property
    def saved_axes(self) -> Axes:
        return [0] * (2 * self.network.num_layers - 1) if self.saves else []

    @property
    def gradient_axes(self) -> Axes:
        return self.data_axes + [0] * len(self.network.weight_keys)

    def bind(self, tensors: Sequence[Any]) -> tuple[Call, list[Any]]:
        """The call and its inputs."""
        offsets, seed, lengths, resets, caller_rows, x, *rest = tensors[: len(self.input_axes)]
        network, states = self.network, self.network.cell.states
        stride = self.batch if offsets is None else 0
        masks = lengths, resets, offsets, caller_rows, self.host_offsets
        sequences = Sequences(self.steps, self.batch, len(x), stride, 1, *masks)
        shape = (network.num_layers * network.directions, self.batch)
        schedule = schedule_of(network, sequences, x, rest[:states], self.saves, self.choice, OBSTACLE)
        return Call(schedule, sequences, shape, self.dropout).seeded(seed), [x, *rest]


def run_transformed(call: Call, x: Tensor, initial: OptionalStates, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """The output and then the final states. The call is not batch-major, and its lengths are yet to be bounded."""
    network, sequences = call.schedule.network, call.sequences
    if not sequences.batch:
        return run_empty(call, x, initial, weights)
    seed, caller_rows = None, None
    if call.is_random:
        seed, row_offset = _SharedSeed.apply(Dropout.draw_seed(x.device))
        own_rows = sequences.caller_rows
        caller_rows = (torch.arange(sequences.batch, device=x.device) if own_rows is None else own_rows) + row_offset
    tensors = (
        sequences.offsets,
        seed,
        None if sequences.lengths is None else _BoundedLengths.apply(sequences.lengths, sequences.steps, x.device),
        None if sequences.resets is None else sequences.resets.reshape(-1),
        caller_rows,
        x.reshape(sequences.rows, -1),
        *(None if state is None else state.reshape(-1, sequences.batch, state.shape[-1]) for state in initial),
        *(weight.view_as(weight) for weight in weights),  # a view stays if `data` is replaced
    )
    # A batched tensor hides whether it needs a gradient.
    saves = torch.is_grad_enabled()
    sizes = sequences.steps, sequences.batch
    setup = Setup(network, *sizes, call.dropout, call.schedule.choice, saves, sequences.host_offsets)
    results = (_forward_by_loop if is_forward_mode() or is_symbolic(x) else Forward.apply)(setup, *tensors)
    shapes = network.result_shapes(x.shape[:-1], call.state_shape)
    return [result.reshape(shape) for result, shape in zip(results, shapes, strict=False)]


class _WithoutDerivative(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Integers need nothing saved."""


class _BoundedLengths(_WithoutDerivative):
    """The check reads values, which only the inside of a function can do under `vmap`."""

    @staticmethod
    def forward(lengths: Tensor, steps: int, where: torch.device) -> Tensor:
        return checks.bounded_lengths(lengths, steps, where)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> tuple[Tensor, int]:
        return _BoundedLengths.apply(*arguments), in_dims[0]


class _SharedSeed(_WithoutDerivative):
    """seed -> (a seed for all members, each member's offset to the row numbers that decide its masks)."""

    @staticmethod
    def forward(seed: Tensor) -> tuple[Tensor, Tensor]:
        return seed.clone(), torch.zeros_like(seed)

    @staticmethod
    def vmap(info: Any, in_dims: Any, seeds: Tensor) -> tuple[Any, Any]:
        shared, _ = _SharedSeed.apply(seeds.select(in_dims[0], 0))
        return (shared, seeds), (None, in_dims[0])


class Forward(torch.autograd.Function):
    """-> (y, *final states, *the inputs of the upper layers, *the records)."""

    @staticmethod
    def forward(setup: Setup, *tensors: Any) -> tuple[Any, ...]:
        with running_on(tensors[FIXED]):
            results, made = autograd.forward(*setup.bind([*map(checks.addressable, tensors)]))
        return *results, *made

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.setup, *tensors = inputs
        saved = output[len(ctx.setup.data_axes) :]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*saved)
        ctx.save_for_backward(*tensors, *saved)
        ctx.forms = forms_of((*output, *tensors, *saved))

    @staticmethod
    @untraced
    def backward(ctx: Any, *output_gradients: Any) -> tuple[Any, ...]:
        setup, tensors = replace(ctx.setup, members=1, wanted=ctx.needs_input_grad[1 + FIXED :]), ctx.saved_tensors
        require_forms((*output_gradients, *tensors), ctx.forms)
        count, data = len(setup.input_axes), len(setup.data_axes)
        given = (*tensors[:count], *output_gradients[:data])
        if is_forward_mode():
            found = _gradients_by_loop(setup, *given)
        else:
            found = Gradients.apply(setup, *given, *tensors[count:])
        return *[None] * (1 + FIXED), *found[:data], *(None if own is None else own.squeeze(0) for own in found[data:])

    @staticmethod
    def vmap(info: Any, in_dims: Any, setup: Setup, *tensors: Any) -> tuple[Any, Any]:
        axes = setup.input_axes, setup.data_axes + setup.saved_axes
        return _vmapped(Forward.apply, setup, tensors, in_dims[1:], info.batch_size, *axes)


class Gradients(torch.autograd.Function):
    """-> the gradients of (x, *initial states, *weights), or None. Those of the weights are [members, ...]."""

    @staticmethod
    def forward(setup: Setup, *arguments: Any) -> tuple[Any, ...]:
        tensors = readable(arguments)
        count, data = len(setup.input_axes), len(setup.data_axes)
        given, made, wanted = tensors[count : count + data], tensors[count + data :], setup.wanted
        with running_on(tensors[FIXED]):
            call, inputs = setup.bind(tensors)
            if setup.members == 1:
                found = autograd.gradients(call, inputs, made, given, wanted, False)
                return *found[:data], *(None if own is None else own[None].detach() for own in found[data:])
            saved, wishes = Saved.of(inputs[0], made), (wanted[0], wanted[1:data])
            dx, initial, slots = phases.backward_data(call, saved, inputs[data:], given[0], given[1:], *wishes)
            return dx, *initial, *member_gradients(call, saved, slots, wanted[data:], setup.members)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.setup, *tensors = inputs
        ctx.save_for_backward(*tensors[: len(ctx.setup.input_axes + ctx.setup.data_axes)])

    @staticmethod
    @untraced
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        wanted = ctx.needs_input_grad[1:]
        found = autograd.pull_back(_gradients_by_loop, ctx.setup, ctx.saved_tensors, wanted, cotangents)
        return None, *found, *[None] * len(ctx.setup.saved_axes)

    @staticmethod
    def vmap(info: Any, in_dims: Any, setup: Setup, *tensors: Any) -> tuple[Any, Any]:
        axes = setup.input_axes + setup.data_axes + setup.saved_axes, setup.gradient_axes
        return _vmapped(Gradients.apply, setup, tensors, in_dims[1:], info.batch_size, *axes)


def _vmapped(
    apply: Callable[..., Any], setup: Setup, tensors: Any, dims: Any, members: int, axes: Axes, result_axes: Any
) -> tuple[tuple[Any, ...], tuple[int | None, ...]]:
    can_fold = all(dim is None or axis is not None for dim, axis in zip(dims, axes, strict=True))
    can_fold &= not (setup.wanted and setup.network.cell.vectors)  # a scan sums their gradients over the whole batch
    if can_fold and setup.steps * setup.batch * members <= MAX_ROWS:
        offsets, *rest = (
            tensor if axis is None else fold(tensor, dim, axis, members)
            for tensor, dim, axis in zip(tensors, dims, axes, strict=True)
        )
        host_offsets = setup.host_offsets and array("q", (offset * members for offset in setup.host_offsets))
        wider = replace(setup, batch=setup.batch * members, members=setup.members * members, host_offsets=host_offsets)
        folded = apply(wider, None if offsets is None else offsets * members, *rest)
        results = [unfold(result, axis, members) for result, axis in zip(folded, result_axes, strict=True)]
    else:
        each = [
            apply(setup, *(t if dim is None else t.select(dim, member) for t, dim in zip(tensors, dims, strict=True)))
            for member in range(members)
        ]
        results = [None if own[0] is None else torch.stack(own) for own in zip(*each, strict=True)]
    return tuple(results), tuple(None if result is None else 0 for result in results)


def _forward_by_loop(setup: Setup, *tensors: Any) -> Sequence[Tensor]:
    with autocast_off():
        call, inputs = replace(setup, saves=False).bind(tensors)
        return phases.differentiable_forward(call, *autograd.split_inputs(setup.network, inputs))


def _gradients_by_loop(setup: Setup, *tensors: Any) -> Sequence[Any]:
    """What `Gradients` gives, from its arguments without the saved tensors."""
    count, data, members = len(setup.input_axes), len(setup.data_axes), setup.members
    if members == 1:
        wanted = (False,) * FIXED + setup.wanted
        found = autograd.pull_back(_forward_by_loop, setup, tensors[:count], wanted, tensors[count:])[FIXED:]
        return *found[:data], *(None if own is None else own[None] for own in found[data:])

    def of_member(offsets: Tensor | None, *rest: Any) -> list[Tensor]:
        alone = replace(setup, batch=setup.batch // members, members=1)
        found = _gradients_by_loop(alone, None if offsets is None else offsets // members, *rest)
        return [gradient for gradient in found if gradient is not None]

    pairs = list(zip(tensors, setup.input_axes + setup.data_axes, strict=True))
    dims = tuple(None if tensor is None or axis is None else 0 for tensor, axis in pairs)
    each = iter(torch.vmap(of_member, dims)(*(t if axis is None else unfold(t, axis, members) for t, axis in pairs)))
    axes: Any = setup.gradient_axes
    return [fold(next(each), 0, axis, members) if want else None for want, axis in zip(setup.wanted, axes, strict=True)]
