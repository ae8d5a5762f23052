"""The buffers that both plain-Triton scans need from the host."""

from functools import cache

import torch
from torch import Tensor

from ostinato.backends.interface import ScanArgs
from ostinato.backends.triton.step.stage import Stage
from ostinato.backends.triton.tiles.config import StageConfig
from ostinato.backends.triton.tiles.product import TF32_LIFT


@cache
def placeholder(dtype: torch.dtype, where: torch.device) -> Tensor:
    """Stands for a buffer that a call never touches, so that it runs the same compiled kernel."""
    return torch.empty(0, dtype=dtype, device=where)


def new_parked_states(stage: Stage, args: ScanArgs, is_needed: bool) -> Tensor:
    """Room for the states between launches, [directions, batch, states, width]."""
    unused = placeholder(torch.float32, args.like.device)
    size = stage.directions * args.sequences.batch * stage.cell.states * stage.width
    return unused.new_empty(size) if is_needed else unused


def initial_output(stage: Stage, args: ScanArgs) -> Tensor | None:
    """[directions, batch, depth], if this stage multiplies one."""
    if not stage.opens or stage.backward or args.entering[0] is None:
        return None
    by_slot = args.entering[0].view(-1, args.sequences.batch, stage.shape.depth)
    return by_slot.narrow(0, args.first_slot, stage.directions)


def write_first_operand(config: StageConfig, initial: Tensor | None, buffer: Tensor) -> None:
    """Put any `initial_output` in a buffer of zeros [directions, batch, pitch]."""
    if initial is not None:
        torch.mul(initial, TF32_LIFT.value if config.rounds_published else 1.0, out=buffer[..., : initial.shape[-1]])
