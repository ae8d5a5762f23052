"""Showing our products to `FlopCounterMode`, which cannot see a kernel's launch.

The counts are of multiplications for each row, which is one for each entry of each matrix that takes part.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from inspect import signature
from math import prod
from typing import Any, TypeVar, cast

import torch

from ostinato.compat.internals import dispatch_modes_off, is_counting_flops
from ostinato.spec.network import Network

Phase = TypeVar("Phase", bound=Callable[..., Any])


def of_weight_gradients(network: Network, wanted: Sequence[bool]) -> int:
    shapes = zip(network.weight_shapes.values(), wanted, strict=True)
    return sum(prod(shape) for shape, want in shapes if want and len(shape) > 1)


def of_forward(network: Network) -> int:
    return of_weight_gradients(network, [True] * len(network.weight_keys))


def of_data_gradients(network: Network, wants_dx: bool) -> int:
    return of_weight_gradients(network, [wants_dx or key[:2] != ("weight_ih", 0) for key in network.weight_keys])


def counted(count: Callable[..., int], *names: str) -> Callable[[Phase], Phase]:
    """For a phase of (call, *arguments). `count` takes the network, and the arguments of these names."""

    def decorate(phase: Phase) -> Phase:
        @wraps(phase)
        def run(call: Any, *arguments: Any) -> Any:
            if not is_counting_flops():
                return phase(call, *arguments)
            # The counter sees one product of the same cost, in place of whichever parts go through PyTorch.
            given = signature(phase).bind(call, *arguments).arguments
            depth = count(call.schedule.network, *(given[name] for name in names))
            torch.mm(torch.empty(call.sequences.rows, depth, device="meta"), torch.empty(depth, 1, device="meta"))
            with dispatch_modes_off():
                return phase(call, *arguments)

        return cast(Phase, run)

    return decorate
