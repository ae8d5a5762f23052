"""A `Cycle` as PyTorch operations that autograd can differentiate any number of times."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ostinato.spec.cycle import Cycle, Multiply, Pointwise


def differentiable_cycle(
    cycle: Cycle,
    given: Mapping[int, Tensor],
    initial: Sequence[Tensor],
    matrices: Sequence[Tensor],
    outputs: Sequence[int],
    steps: int,
    reverse: bool,
) -> list[Tensor]:
    """The outputs at every step, and then the final states."""
    states, batch, history = [state.to(cycle.dtype) for state in initial], len(initial[0]), []
    by_step = {number: own.to(cycle.dtype).expand(steps, batch, -1).unbind() for number, own in given.items()}
    for step in range(steps)[:: -1 if reverse else 1]:
        rows = {number: own[step] for number, own in by_step.items()}
        rows |= {carry.before: state for carry, state in zip(cycle.carries, states, strict=True)}
        for stage in cycle.stages:
            if isinstance(stage, Multiply):
                operand, matrix = rows[stage.operand].unflatten(1, (stage.blocks, -1)), matrices[stage.matrix]
                rows[stage.result] = torch.einsum("bgd,gwd->bgw", operand, matrix.to(cycle.dtype)).flatten(1)
            else:
                _run_pointwise(cycle, stage, rows, states[0])
        states = [rows[carry.after] for carry in cycle.carries]
        history.append([rows[output].to(cycle.buffers[output].dtype) for output in outputs])
    return [*(torch.stack(own) for own in zip(*history[:: -1 if reverse else 1], strict=True)), *states]


def _run_pointwise(cycle: Cycle, stage: Pointwise, rows: dict[int, Tensor], like: Tensor) -> None:
    shape = len(like), stage.groups, stage.size
    columns = [torch.from_numpy(own.columns(*shape[1:])).to(like.device) for own in (*stage.reads, *stage.writes)]
    read = [rows[own.buffer][:, at].reshape(shape) for own, at in zip(stage.reads, columns, strict=False)]
    for own, at, result in zip(stage.writes, columns[len(read) :], stage.program(read), strict=True):
        result = result.expand(shape) if isinstance(result, Tensor) else like.new_full(shape, result)
        kept = slice(None, None, 1 if own.unit_stride else stage.size)
        row = rows[own.buffer] if own.buffer in rows else like.new_zeros(len(like), cycle.buffers[own.buffer].width)
        rows[own.buffer] = row.index_copy(1, at[kept], result.flatten(1)[:, kept])
