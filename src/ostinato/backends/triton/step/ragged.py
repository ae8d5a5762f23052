"""Ending early: sequences that scan together run only the steps of the longest among them."""

import triton
import triton.language as tl

from ostinato.backends.triton.language import Fields, Value, Values
from ostinato.backends.triton.step.places import Place, time_falls, zeros_over
from ostinato.spec.sequences import Span


@triton.jit
def length_of(args: Fields, sequence: Value) -> Value:
    """0 past the batch."""
    if args.offsets is None:
        length = tl.load(args.lengths + sequence, sequence < args.batch, 0).to(tl.int32)
    else:
        length, stride = sequence * 0, args.steps
        while stride > 0:  # a binary search of the batch sizes, which never rise
            probe = length + tl.minimum(stride, args.steps - length)
            rows = tl.load(args.offsets + probe) - tl.load(args.offsets + probe - 1)
            length = tl.where(sequence < rows, probe, length)
            stride = tl.where(stride > 1, stride - stride // 2, 0)
    return length


@triton.jit
def span_until(args: Fields, direction: Value, longest: Value, STAGE: tl.constexpr) -> Span:
    steps = tl.minimum(tl.maximum(longest, 1), args.steps)  # a wrong length on the GPU is reported, but later
    return Span(tl.where(time_falls(direction, STAGE), args.steps - steps, 0), steps)


@triton.jit
def clear_skipped_steps(
    args: Fields, direction: Value, span: Span, sequence: Value, units: Value, unit_values: Values, STAGE: tl.constexpr
) -> None:
    """Write what a step in the padding would have."""
    if args.lengths is not None and STAGE.ends_early:
        exists = sequence < args.batch
        results = STAGE.step.blank_results(zeros_over(sequence + units), STAGE)
        for time in range(span.steps, args.steps):
            place = Place(time * args.step_stride + sequence * args.batch_stride, exists, exists != exists, False)
            STAGE.step.write(args, direction, place, units, results, unit_values, STAGE)
