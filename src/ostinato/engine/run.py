"""Running a checked call on our own algorithms, with autograd."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ostinato.checks import addressable, refuse_jit_tracing
from ostinato.choice import Choice, current_choice
from ostinato.engine import phases
from ostinato.engine.autograd import Recurrence
from ostinato.engine.call import Call, OptionalStates
from ostinato.engine.dropout import Dropout
from ostinato.engine.routing import Route, precision_of
from ostinato.engine.selection import Program, Stack, stack_for
from ostinato.frames import untraced
from ostinato.internals import autocast_off, current_gpu
from ostinato.network import Network
from ostinato.sequences import Sequences


class Request(NamedTuple):
    """A call whose tensors have been checked, and agree in dtype and device."""

    network: Network
    sequences: Sequences
    x: Tensor  # its rows, once contiguous, are as `sequences` says
    initial: OptionalStates
    weights: Sequence[Tensor]
    state_shape: tuple[int, ...]
    dropout: float = 0.0  # 0 unless there is a layer above the first
    returns_output: bool = True  # false for a cell
    batch_major: bool = False
    batch_sizes: Tensor | None = None  # of packed data

    def draw_seed(self) -> Tensor | None:
        """For the call's masks, if it has any."""
        return Dropout.draw_seed(self.x.device) if self.dropout or self.network.cell.noise else None

    def masks_from(self, seed: Tensor | None) -> Dropout | None:
        return None if seed is None else Dropout.over(self.sequences, self.dropout, seed)

    def call_on(self, stack: Stack, seed: Tensor | None) -> Call:
        return Call(stack, self.sequences, self.masks_from(seed), self.state_shape, self.returns_output)

    def addressable_tensors(self) -> tuple[Tensor, OptionalStates, Sequence[Tensor]]:
        """x, the initial states and the weights, as the phases take them."""
        return addressable(self.x), [*map(addressable, self.initial)], [*map(addressable, self.weights)]


@contextmanager
def running_on(x: Tensor) -> Iterator[None]:
    """What the phases expect around them."""
    with torch.cuda.device(x.device) if x.is_cuda else nullcontext(), torch.no_grad(), autocast_off():
        yield


def needs_gradients(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def program_of(request: Request, route: Route) -> Program:
    network, sequences, x, initial, weights, *_ = request
    variant = (sequences.resets is None, initial[0] is None)
    trains = needs_gradients((*weights, x, *initial))
    precision = precision_of(x.dtype, x.device)
    sizes = sequences.steps, sequences.batch
    return Program(
        network, x.dtype, precision, *sizes, sequences.layout, trains, route.device, current_choice(), variant
    )


def call_of(request: Request, route: Route, choice: Choice, saves: bool, seed: Tensor | None) -> Call:
    """For a call whose algorithm and dropout masks were settled earlier."""
    return request.call_on(stack_for(program_of(request, route)._replace(trains=saves, choice=choice)), seed)


@untraced
def run(request: Request, route: Route) -> Sequence[Any]:
    """The output and then the final states."""
    where = request.x.device
    if where.type == "cuda" and where.index != current_gpu():
        with torch.cuda.device(where):
            return run(request, route)
    refuse_jit_tracing("algorithms")
    if not request.x.numel():
        return run_empty(request)
    call = request.call_on(stack_for(program_of(request, route)), request.draw_seed())
    with autocast_off():
        return run_call(call, *request.addressable_tensors())


def run_call(call: Call, x: Tensor, initial: OptionalStates, weights: Sequence[Tensor]) -> Sequence[Any]:
    """`run`, for addressable tensors on the current device and with autocast off."""
    if call.stack.program.trains:
        return Recurrence.apply(call, x, *initial, *weights)
    y, final, _ = phases.forward(call, x, initial, weights)
    return y, *final


def run_empty(request: Request) -> Sequence[Tensor]:
    """Empty results that autograd connects to the inputs, whose gradients are then zeros."""
    tensors = [tensor for tensor in (request.x, *request.initial, *request.weights) if tensor is not None]
    nothing = torch.cat([tensor.flatten()[:0] for tensor in tensors])
    output = nothing.reshape(*request.x.shape[:-1], request.network.output_size)
    return output, *map(nothing.reshape, request.network.state_result_shapes(request.x.shape[:-1], request.state_shape))
