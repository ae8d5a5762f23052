"""Running a checked call, with autograd."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ostinato.backends.masks import Dropout
from ostinato.compat.internals import autocast_off, current_gpu
from ostinato.engine import phases
from ostinato.engine.autograd import Recurrence
from ostinato.engine.call import Call, OptionalStates
from ostinato.engine.checks import addressable
from ostinato.engine.native import run_native
from ostinato.engine.recomputation import Recomputation
from ostinato.errors import NotResidentError


@contextmanager
def running_on(x: Tensor) -> Iterator[None]:
    """What the phases expect around them."""
    with torch.cuda.device(x.device) if x.is_cuda else nullcontext(), torch.no_grad(), autocast_off():
        yield


def run(call: Call, x: Tensor, initial: OptionalStates, weights: Sequence[Tensor]) -> Sequence[Any]:
    """The output and then the final states."""
    if call.schedule.is_left_to_pytorch and (results := run_native(call, x, initial, weights)):
        return results
    if x.is_cuda and x.get_device() != current_gpu():
        with torch.cuda.device(x.device):
            return run(call, x, initial, weights)
    if not x.numel():
        return run_empty(call, x, initial, weights)
    with autocast_off():
        return run_addressable(call, addressable(x), [*map(addressable, initial)], [*map(addressable, weights)])


def run_addressable(
    call: Call, x: Tensor, initial: OptionalStates, weights: Sequence[Tensor], replay: Any = None
) -> Sequence[Any]:
    """`run`, for addressable tensors on the current device and with autocast off. See `phases.forward_replay`."""
    if call.schedule.is_left_to_pytorch and (results := run_native(call, x, initial, weights)):
        return results
    if call.is_random:
        call = call.seeded(Dropout.draw_seed(x.device))
    if call.schedule.trains:
        return (Recomputation if call.schedule.recomputes else Recurrence).apply(call, x, *initial, *weights)
    try:
        results = replay and replay(call, x, *[state for state in initial if state is not None], *weights)
    except NotResidentError:  # in a smaller CUDA context
        results = None
    y, final, _ = results or phases.forward(call, x, initial, weights)
    return y, *final


def run_empty(call: Call, x: Tensor, initial: OptionalStates, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """Empty results that autograd connects to the inputs, whose gradients are then zeros."""
    nothing = torch.cat([tensor.flatten()[:0] for tensor in (x, *initial, *weights) if tensor is not None])
    return [*map(nothing.reshape, call.schedule.network.result_shapes(x.shape[:-1], call.state_shape))]
