"""The bytes that the three phases allocate, found by running them on the meta device."""

from typing import NamedTuple

import torch
from torch import Tensor

from ostinato.checks import Lengths, checked_lengths
from ostinato.engine.memory import Allocations
from ostinato.engine.run import running_on
from ostinato.internals import DISPATCH_MODE_LOCK
from ostinato.interop import calls
from ostinato.interop.batches import DataLayout, dimensions_of, sequences_of
from ostinato.interop.description import Description, require_count, require_description

LOOP_STEPS = 8  # rehearsing a step of the loop takes milliseconds


class Bytes(NamedTuple):
    """A phase's figure is the most that it has allocated at once, its results included and its arguments not."""

    forward: int
    reserve: int  # what outlives forward, apart from y, hy and cy
    backward_data: int
    workspace: int  # what outlives backward_data, apart from dx, dhx and dcx
    backward_weights: int
    peak: int  # over the phases in turn, with every result kept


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

    It allocates none of that, but compiles the kernels. For the loop the figures are a close upper bound.
    """
    require_description(description)
    require_count("steps", steps)
    require_count("batch", batch)
    like = torch.empty(0, dtype=dtype, device=device)
    rows: tuple[int, ...] = (batch, steps) if layout == "batch_major" else (steps, batch)
    given = lengths
    if lengths is not None:
        lengths = lengths.cpu() if isinstance(lengths, Tensor) else lengths
        lengths = checked_lengths(lengths, steps, (batch,), torch.empty(0, device="cpu"))
    if dimensions_of(layout) == 2:
        lengths = torch.full((batch,), steps, device="cpu") if lengths is None else lengths
        rows = (int(lengths.sum()),)
        if given is not None:  # refuse what forward would, since the loop's stand-in below is not packed
            sequences_of(torch.empty(*rows, description.input_size, device="meta"), layout, given)
    if calls.route_for(like).kind == "loop" and steps > LOOP_STEPS:
        # The loop's memory goes with steps * batch, so a shorter and wider batch stands in.
        batch = -(-steps * batch // LOOP_STEPS)
        rows, layout = (LOOP_STEPS, batch), "time_major"
        lengths = None if lengths is None else torch.full((batch,), LOOP_STEPS, device="cpu")

    def blank(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    weights = {name: blank(*shape) for name, shape in description.weight_shapes.items()}
    x, dy = blank(*rows, description.input_size), blank(*rows, description.network.output_size)
    h, c, *_ = [*(blank(*shape) for shape in description.state_shapes(batch)), None]
    with running_on(like), DISPATCH_MODE_LOCK:
        with Allocations() as forward:
            outputs = calls.forward_for(like, description, weights, x, h, c, layout, lengths, 1.0, training, 0)
        if not training:
            return Bytes(forward.peak, 0, 0, 0, 0, forward.peak)
        with Allocations() as data:
            gradients = calls.backward_data(outputs.reserve, dy, h, c)
        with Allocations() as last:
            calls.backward_weights(gradients.workspace)
    peak = max(forward.peak, forward.live + data.peak, forward.live + data.live + last.peak)
    return Bytes(forward.peak, forward.live - _size(outputs), data.peak, data.live - _size(gradients), last.peak, peak)


def _size(results: object) -> int:
    return sum(result.nbytes for result in vars(results).values() if isinstance(result, Tensor))
