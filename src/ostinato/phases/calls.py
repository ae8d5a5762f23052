"""The engine's three phases behind checked arguments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral, Real

import torch
from torch import Tensor

from ostinato.backends.masks import Dropout
from ostinato.compat.internals import add_each, copy_each, version_of
from ostinato.engine import checks, phases
from ostinato.engine.call import Call, LayerGradients, OptionalStates, Saved, schedule_of
from ostinato.engine.checks import ArgumentError, Lengths
from ostinato.engine.choice import current_choice
from ostinato.engine.explanation import Explanation, explain_schedule
from ostinato.engine.run import running_on
from ostinato.engine.saving import readable
from ostinato.phases.batches import DataLayout, dimensions_of, sequences_of
from ostinato.phases.description import Description, listed_weights, require_description

OBSTACLE = "separate phases"


@dataclass(frozen=True, eq=False, repr=False)
class Reserve:
    """What a training `forward` leaves for `backward_data`. It refers to x and the weights, and a backward call
    refuses one that it reads and that has been changed in place.
    """

    _call: Call
    _saved: Saved
    _weights: Sequence[Tensor]
    _padding_value: float
    _versions: Sequence[int | None]  # of x and the weights


@dataclass(frozen=True, eq=False, repr=False)
class Workspace:
    """What `backward_data` leaves for `backward_weights`."""

    _reserve: Reserve
    _gradients: Sequence[LayerGradients]


@dataclass(frozen=True, eq=False)
class Outputs:
    y: Tensor
    hy: Tensor
    cy: Tensor | None  # an LSTM's only
    reserve: Reserve | None  # in training only
    explain: Callable[[], Explanation] = field(repr=False)  # what ran, and why


@dataclass(frozen=True, eq=False)
class DataGradients:
    dx: Tensor
    dhx: Tensor
    dcx: Tensor | None  # an LSTM's only
    workspace: Workspace


def forward(
    description: Description,
    weights: Mapping[str, Tensor],
    x: Tensor,
    hx: Tensor | None = None,
    cx: Tensor | None = None,
    *,
    layout: DataLayout = "time_major",
    lengths: Lengths = None,
    padding_value: float = 0.0,
    training: bool = False,
    seed: int | None = None,
) -> Outputs:
    """Run a network. An absent state means zeros.

    weights: by `state_dict` name.
    layout: "time_major" [steps, batch, width], "batch_major" [batch, steps, width] or "packed" [rows, width].
    lengths: of each sequence, in any order. Packed data needs them, on the CPU and never rising.
    padding_value: what y, and later dx, hold past a sequence's end.
    training: apply dropout, and return what the backward phases need.
    seed: 64 bits that decide the dropout masks. By default they come from PyTorch's generator.
    """
    return forward_for(x, description, weights, x, hx, cx, layout, lengths, padding_value, training, seed)


def forward_for(
    like: Tensor,
    description: Description,
    weights: Mapping[str, Tensor],
    x: Tensor,
    hx: Tensor | None,
    cx: Tensor | None,
    layout: DataLayout,
    lengths: Lengths,
    padding_value: float,
    training: bool,
    seed: int | None,
) -> Outputs:
    """`forward` with the plans of `like`'s device, which in a rehearsal is not that of x."""
    require_description(description)
    network = description.network
    checks.check_input(x, (dimensions_of(layout),), network)
    listed = listed_weights("weights", weights, network)
    checks.check_weights(listed, x, network)
    if not isinstance(padding_value, Real):
        raise TypeError(f"padding_value must be a number, got {type(padding_value).__name__}")
    if torch.finfo(x.dtype).max < abs(padding_value) < torch.inf:
        raise ArgumentError(f"padding_value {padding_value} is out of the range of {x.dtype}")
    if seed is not None and not (isinstance(seed, Integral) and -(2**63) <= int(seed) < 2**64):
        raise ArgumentError(f"seed must be an integer of at most 64 bits, got {seed!r}")
    with running_on(like):
        sequences = sequences_of(x, layout, lengths)
        state_shape = (network.num_layers * network.directions, sequences.batch)
        initial = _checked_states({"hx": hx, "cx": cx}, state_shape, network.state_sizes, x)
        schedule = schedule_of(network, sequences, like, initial, bool(training), current_choice(), OBSTACLE)
        call = Call(schedule, sequences, state_shape, description.dropout if training and network.num_layers > 1 else 0)
        call = call.seeded(_seed_tensor(seed, x.device) if call.is_random else None)
        x, *listed = readable((x, *listed))
        if training:  # an alias stays if `data` is replaced
            x, *listed = (tensor.detach() for tensor in (x, *listed))
        y, final, saved = phases.forward(call, x, initial, listed)
        reserve = Reserve(call, saved, listed, padding_value, [*map(version_of, (x, *listed))]) if training else None
        explain = partial(explain_schedule, schedule, like.new_empty(0))
        return Outputs(_padded(y, call, padding_value), *_h_and_c(final), reserve, explain)


def backward_data(
    reserve: Reserve | None, dy: Tensor, dhy: Tensor | None = None, dcy: Tensor | None = None
) -> DataGradients:
    """The gradients of x and of the initial states. An absent state gradient means zeros. It may be repeated."""
    if not isinstance(reserve, Reserve):
        raise TypeError(f"reserve must come from forward(..., training=True), got {type(reserve).__name__}")
    call, saved = reserve._call, reserve._saved
    network, x = call.schedule.network, saved.inputs[0]
    checks.require_like_input("dy", dy, (*x.shape[:-1], network.output_size), x)
    _require_unchanged("a weight", reserve._weights, reserve._versions[1:])
    with running_on(x):
        final = _checked_states({"dhy": dhy, "dcy": dcy}, call.state_shape, network.state_sizes, x)
        (dy,), wanted = readable([dy]), [True] * len(final)
        dx, initial, gradients = phases.backward_data(call, saved, reserve._weights, dy, final, True, wanted)
        dx = _padded(dx, call, reserve._padding_value)
    return DataGradients(dx, *_h_and_c(initial), Workspace(reserve, gradients))


def backward_weights(
    workspace: Workspace, out: Mapping[str, Tensor] | None = None, *, accumulate: bool = False
) -> dict[str, Tensor]:
    """Each weight's gradient by name: in new tensors, or written over `out`, or added to it. It may be repeated."""
    if not isinstance(workspace, Workspace):
        raise TypeError(f"workspace must come from backward_data, got {type(workspace).__name__}")
    call, saved = workspace._reserve._call, workspace._reserve._saved
    network, x = call.schedule.network, saved.inputs[0]
    if accumulate and out is None:
        raise ArgumentError("accumulate=True needs out, the gradients to add to")
    targets = [] if out is None else listed_weights("out", out, network)
    if targets:
        checks.check_weights(targets, x, network)
    _require_unchanged("x", [x], workspace._reserve._versions[:1])
    with running_on(x):
        found = phases.backward_weights(call, saved, workspace._gradients, [True] * len(network.weight_keys))
        gradients = [gradient for gradient in found if gradient is not None]
        if targets:
            (add_each if accumulate else copy_each)(targets, gradients)
    return dict(zip(network.weight_shapes, targets or gradients, strict=True))


def _require_unchanged(name: str, tensors: Sequence[Tensor], versions: Sequence[int | None]) -> None:
    if [*map(version_of, readable(tensors))] != versions:
        raise ArgumentError(f"{name} has been changed in place since forward")


def _checked_states(
    given: dict[str, Tensor | None], shape: tuple[int, ...], sizes: tuple[int, ...], x: Tensor
) -> list[Tensor | None]:
    for index, (name, state) in enumerate(given.items()):
        if state is not None and index == len(sizes):
            raise ArgumentError(f"{name} was given, but only an LSTM has a cell state")
        if state is not None:
            checks.require_like_input(name, state, (*shape, sizes[index]), x)
    return readable([*given.values()])[: len(sizes)]


def _h_and_c(states: OptionalStates) -> tuple[Tensor, Tensor | None]:
    assert states[0] is not None
    return states[0], states[1] if len(states) > 1 else None


def _seed_tensor(seed: int | None, where: torch.device) -> Tensor:
    if seed is None:
        return Dropout.draw_seed(where)
    return torch.full((1,), (int(seed) + 2**63) % 2**64 - 2**63, dtype=torch.int64, device=where)


def _padded(data: Tensor | None, call: Call, value: float) -> Tensor:
    """The engine leaves zeros in the padding."""
    assert data is not None
    if value != 0 and (active := call.sequences.active_rows(data.device)) is not None:
        data.view(len(active), -1).masked_fill_(~active, value)
    return data
