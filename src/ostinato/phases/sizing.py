"""The bytes that the three phases allocate, found by running them on the meta device, which costs no memory."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from ostinato.backends.loop import LOOP
from ostinato.compat.forking import DISPATCH_MODE_LOCK
from ostinato.compat.internals import DispatchMode
from ostinato.engine.checks import Lengths, checked_lengths
from ostinato.engine.choice import current_choice
from ostinato.engine.routing import route
from ostinato.engine.run import running_on
from ostinato.phases import calls
from ostinato.phases.batches import DataLayout, dimensions_of, packed_lengths
from ostinato.phases.description import Description, checked_count, require_description

LOOP_STEPS = 8  # rehearsing a step of the loop takes milliseconds
LOOP_LAYERS = 3  # a first, a middle and a last


class Bytes(NamedTuple):
    """A phase's figure is the most that it has allocated at once, its results included and its arguments not."""

    forward: int
    reserve: int  # what outlives forward, apart from y, hy and cy
    backward_data: int
    workspace: int  # what outlives backward_data, apart from dx, dhx and dcx
    backward_weights: int
    peak: int  # over the phases in turn, with every result kept


class _Usage(NamedTuple):
    """One phase's bytes."""

    peak: int = 0
    live: int = 0  # when it returns
    results: int = 0

    def deepened(self, shallower: "_Usage", added_layers: int) -> "_Usage":
        """With more middle layers, each of which keeps what this network keeps beyond one with a layer less."""
        kept, results = self.live - shallower.live, self.results - shallower.results
        return _Usage(*(own + added_layers * each for own, each in zip(self, (kept, kept, results), strict=True)))


class Allocations(DispatchMode):
    """While active, follows every storage that an operation makes on the meta device, until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.live = 0
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        operands = {id(storage) for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if id(storage) not in operands:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _storages(values: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(values, leaves.append)
    return [leaf.untyped_storage() for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_meta]


def bytes_needed(
    description: Description,
    steps: int,
    batch: int,
    *,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    layout: DataLayout = "time_major",
    lengths: Lengths = None,
    training: bool = False,
) -> Bytes:
    """What the phases would allocate under the algorithm of the moment, given contiguous tensors and every state.

    It allocates none of that, but compiles the kernels. For the loop the figures are estimates, which are high for
    packed data and for wide states. No figure counts the scratch space of PyTorch's operations.
    """
    require_description(description)
    steps, batch = checked_count("steps", steps), checked_count("batch", batch)
    like = torch.empty(0, dtype=dtype, device=device)
    rows: tuple[int, ...] = (batch, steps) if layout == "batch_major" else (steps, batch)
    given = lengths
    if lengths is not None:
        lengths = lengths.cpu() if isinstance(lengths, Tensor) else lengths
        lengths = checked_lengths(lengths, steps, (batch,), torch.empty(0, device="cpu"))
    if dimensions_of(layout) == 2:
        # Refused here as in forward, since the loop's stand-in below is not packed.
        lengths = torch.full((batch,), steps, device="cpu") if given is None else packed_lengths(given, steps)
        rows, steps = (int(lengths.sum()),), int(lengths.max())
    is_loop = route(current_choice(), like.device, dtype, calls.OBSTACLE).backend == LOOP
    if is_loop and steps > LOOP_STEPS:
        # The loop's memory goes with steps * batch, so a shorter and wider batch stands in.
        batch = -(-steps * batch // LOOP_STEPS)
        rows, layout = (LOOP_STEPS, batch), "time_major"
        lengths = None if lengths is None else torch.empty(batch, dtype=torch.int64, device="meta")
    rehearse = partial(_rehearse, like=like, rows=rows, batch=batch, layout=layout, lengths=lengths, training=training)
    if (
        is_loop or like.is_cpu
    ) and description.num_layers >= 2 * LOOP_LAYERS:  # the two rehearsals then have fewer layers
        deep, shallow = (rehearse(replace(description, num_layers=count)) for count in (LOOP_LAYERS, LOOP_LAYERS - 1))
        added_layers = description.num_layers - LOOP_LAYERS
        forward, data, last = (own.deepened(other, added_layers) for own, other in zip(deep, shallow, strict=True))
    else:
        forward, data, last = rehearse(description)
    peak = max(forward.peak, forward.live + data.peak, forward.live + data.live + last.peak)
    return Bytes(forward.peak, forward.live - forward.results, data.peak, data.live - data.results, last.peak, peak)


def _rehearse(
    description: Description,
    like: Tensor,
    rows: tuple[int, ...],
    batch: int,
    layout: DataLayout,
    lengths: Lengths,
    training: bool,
) -> tuple[_Usage, _Usage, _Usage]:
    def blank(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=like.dtype, device="meta")

    weights = {name: blank(*shape) for name, shape in description.weight_shapes.items()}
    x, dy = blank(*rows, description.input_size), blank(*rows, description.network.output_size)
    h, c, *_ = [*(blank(*shape) for shape in description.state_shapes(batch)), None]
    with running_on(like), DISPATCH_MODE_LOCK:
        with Allocations() as forward:
            outputs = calls.forward_for(like, description, weights, x, h, c, layout, lengths, 1.0, training, 0)
        if not training:
            return _Usage(forward.peak, forward.live, forward.live), _Usage(), _Usage()
        with Allocations() as data:
            gradients = calls.backward_data(outputs.reserve, dy, h, c)
        with Allocations() as last:
            dw = calls.backward_weights(gradients.workspace)
    return _usage(forward, vars(outputs)), _usage(data, vars(gradients)), _usage(last, dw)


def _usage(allocations: Allocations, results: Mapping[str, object]) -> _Usage:
    size = sum(result.nbytes for result in results.values() if isinstance(result, Tensor))
    return _Usage(allocations.peak, allocations.live, size)
