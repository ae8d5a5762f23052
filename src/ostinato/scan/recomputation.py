"""A compiled step under `ostinato.recompute`: its program runs a piece of time at a time, each as a checkpoint."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ostinato.engine.pieces import lengths_in, restarts_before, spans_for
from ostinato.scan.arguments import Arguments, zeroed
from ostinato.scan.graph import VIEWS, Scope, ordered
from ostinato.scan.program import Program
from ostinato.spec.sequences import Span


def spans_of(program: Program, call: Arguments, outside: list[Tensor], interval: int) -> list[Span]:
    graph = program.graph
    values = ordered([*graph.outputs, *graph.leaving])
    saved = sum(own.size * own.dtype.itemsize for own in values if own.scope != Scope.CALL and own.op not in VIEWS)
    held = call.steps * sum(own.size * own.dtype.itemsize for own in graph.outputs) + sum(own.nbytes for own in outside)
    # About half the values are saved, and joining the outputs doubles them, so smaller pieces would gain nothing.
    return spans_for(call.steps, interval, program.backend, saved // 4, held)


def run_in_pieces(
    program: Program, call: Arguments, outside: list[Tensor], spans: list[Span]
) -> tuple[list[Tensor], list[Tensor]]:
    """As `Program.run`. The random values are drawn for all steps at once, so that they are the same as there."""
    states, outputs = [*call.states], []
    changed = [own.args[0] for own in program.graph.entering]

    def run(piece: Arguments, drawn: list[Tensor], *tensors: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        groups = piece.inputs, piece.states, outside
        given = iter(tensors)
        inputs, entering, own_outside = ([next(given) for _ in group] for group in groups)
        return program.run(piece._replace(inputs=inputs, states=entering), own_outside, drawn)

    over_time, first_drawn = [*call.inputs, *program.draw(call)], len(call.inputs)
    by_span = zip(*(own.split([span.steps for span in spans]) for own in over_time), strict=True)
    pieces = [*zip(spans, by_span, restarts_before(spans, call.resets, call.lengths, call.reverse), strict=True)]
    order = slice(None, None, -1 if call.reverse else 1)
    for span, parts, restarts in pieces[order]:
        if restarts is not None:
            states = [zeroed(own, ~restarts) if at in changed else own for at, own in enumerate(states)]
        lengths = lengths_in(span, call.lengths)
        resets = None if call.resets is None else call.resets.narrow(0, *span).clone()
        piece = call._replace(steps=span.steps, lengths=lengths, resets=resets, may_be_empty=lengths is not None)
        tensors = map(_as_now, (*parts[:first_drawn], *states, *outside))
        ys, final = checkpoint(
            run, piece, [*parts[first_drawn:]], *tensors, use_reentrant=False, preserve_rng_state=False
        )
        for at in changed:
            states[at] = final[at]
        outputs.append(ys)
    return [torch.cat(parts) for parts in zip(*outputs[order], strict=True)], states


def _as_now(tensor: Tensor) -> Tensor:
    """An alias, which the rerun finds unchanged if the tensor's `data` or `requires_grad` has been assigned."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()
