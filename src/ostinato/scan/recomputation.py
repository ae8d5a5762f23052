"""A compiled step under `ostinato.recompute`: its program runs a piece of time at a time, each as a checkpoint."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ostinato.engine.pieces import lengths_in, restarts_before, spans_for
from ostinato.scan.arguments import Arguments, zeroed
from ostinato.scan.graph import VIEWS, Scope, ordered
from ostinato.scan.program import Program
from ostinato.spec.sequences import Span


def run_in_pieces(
    program: Program, call: Arguments, outside: list[Tensor], interval: int
) -> tuple[list[Tensor], list[Tensor]]:
    """As `Program.run`, which has no effect but on the random generators."""
    graph, states, outputs = program.graph, call.states, []
    values = ordered([*graph.outputs, *graph.leaving])
    saved = sum(own.size * own.dtype.itemsize for own in values if own.scope != Scope.CALL and own.op not in VIEWS)
    held = call.steps * sum(own.size * own.dtype.itemsize for own in graph.outputs) + sum(own.nbytes for own in outside)
    spans = spans_for(_longest(call), interval, program.backend, saved, held)
    spans[-1] = Span(spans[-1].first, call.steps - spans[-1].first)
    changed, is_random = {own.args[0] for own in graph.entering}, any(own.op == "random" for own in values)
    first_state, first_outside = len(call.inputs), len(call.inputs) + len(states)

    def run(span: Span, lengths: Tensor | None, resets: Tensor | None, *tensors: Tensor) -> tuple:
        inputs, entering = [*tensors[:first_state]], [*tensors[first_state:first_outside]]
        piece = call._replace(inputs=inputs, states=entering, steps=span.steps, lengths=lengths, resets=resets)
        return program.run(piece, [*tensors[first_outside:]])

    by_span = zip(*(own.split([span.steps for span in spans]) for own in call.inputs), strict=True)
    pieces = [*zip(spans, by_span, restarts_before(spans, call.resets, call.lengths, call.reverse), strict=True)]
    order = slice(None, None, -1 if call.reverse else 1)
    for span, inputs, restarts in pieces[order]:
        if restarts is not None:
            states = [zeroed(own, ~restarts) if at in changed else own for at, own in enumerate(states)]
        masks = lengths_in(span, call.lengths), None if call.resets is None else call.resets.narrow(0, *span)
        tensors = *masks, *inputs, *states, *outside
        ys, states = checkpoint(run, span, *tensors, use_reentrant=False, preserve_rng_state=is_random)
        outputs.append(ys)
    return [torch.cat(parts) for parts in zip(*outputs[order], strict=True)], states


def _longest(call: Arguments) -> int:
    """A piece of padding alone would have no step to stand in for it: see `with_plain_padding`."""
    if call.lengths is None:
        return call.steps
    return 1 if call.lengths.is_cuda and torch.cuda.is_current_stream_capturing() else max(int(call.lengths.max()), 1)
