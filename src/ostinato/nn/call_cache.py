"""Calls that have passed the checks, found again by what their tensors are like.

For one step of a small batch, checking and planning take longer than the kernel does.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato.compat.internals import (
    allows_tf32,
    current_gpu,
    is_any_autocast_on,
    is_counting_flops,
    is_transformed,
    lacks_memory,
)
from ostinato.engine import checks
from ostinato.engine.call import Call
from ostinato.engine.choice import current_choice

MAX_SIGNATURES = 4096

CALLS: dict[Hashable, Call] = {}


def signature_of(settings: Hashable, x: Any, others: Sequence[Any]) -> tuple[Any, ...] | None:
    """`settings` are whatever else decides the call. None if the tensors need more than `run_addressable` does."""
    if type(x) is not Tensor or is_transformed() or is_any_autocast_on() or is_counting_flops():
        return None
    if x.is_cuda and x.get_device() != current_gpu():
        return None
    try:
        kinds = [
            t
            if t is None
            else (
                t.shape,
                t.dtype,
                t.device,
                t.requires_grad,
                t.is_contiguous() and not (lacks_memory(t) or t.is_neg()),
            )
            for t in (x, *others)
        ]
    except (AttributeError, RuntimeError):  # the checks will name it, or it is a subclass that refuses these questions
        return None
    return (
        settings,
        current_choice(),
        (allows_tf32("rnn"), allows_tf32("matmul")) if x.is_cuda else torch.get_num_threads(),
        torch.is_grad_enabled(),
        *kinds,
    )


def can_remember(signature: tuple[Any, ...] | None, call: Call) -> bool:
    """Whether `run_addressable` can take the call's tensors as they are."""
    return bool(signature and call.sequences.rows and all(kind is None or kind[-1] for kind in signature[4:]))


def remember(signature: Hashable, call: Call) -> None:
    """It keeps no tensor."""
    if len(CALLS) >= MAX_SIGNATURES:
        CALLS.clear()
    CALLS[signature] = call._replace(sequences=call.sequences._replace(lengths=None, resets=None))


def with_masks(call: Call, x: Tensor, lengths: Any, resets: Any) -> Call:
    """Their values differ from call to call, so they are checked each time."""
    lengths, resets = checks.checked_masks(lengths, resets, call.sequences.steps, call.state_shape[1:], x)
    return call._replace(sequences=call.sequences._replace(lengths=lengths, resets=resets))
