"""The buffers that both plain-Triton scans need from the host."""

from functools import cache

import torch
from torch import Tensor

from ostinato.kernels.portable.parts import Part
from ostinato.kernels.portable.product import TF32_LIFT
from ostinato.kernels.sweeps.stage import Stage
from ostinato.layer import Sweep


@cache
def placeholder(dtype: torch.dtype, where: torch.device) -> Tensor:
    """Stands for a buffer that a call never touches, so that it runs the same compiled kernel."""
    return torch.empty(0, dtype=dtype, device=where)


def parked_states(stage: Stage, sweep: Sweep, is_needed: bool) -> Tensor:
    """Room for the states between launches, [directions, batch, states, width]."""
    unused = placeholder(torch.float32, sweep.weights[0].weight_hh.device)
    size = stage.directions * sweep.sequences.batch * stage.cell.states * stage.width
    return unused.new_empty(size) if is_needed else unused


def write_first_operand(part: Part, sweep: Sweep, buffer: Tensor) -> None:
    """Put the initial output, if this stage reads one, in a buffer of zeros [directions, batch, pitch]."""
    stage, depth = part.stage, part.stage.shape.depth
    if stage.opens and not stage.backward and sweep.entering[0] is not None:
        initial = sweep.entering[0].view(-1, sweep.sequences.batch, depth).narrow(0, sweep.first_slot, stage.directions)
        torch.mul(initial, TF32_LIFT.value if part.rounds_published else 1.0, out=buffer[..., :depth])
