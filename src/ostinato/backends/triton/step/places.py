"""Finding things in memory: the row of (step, sequence), its columns, and the states at both ends of a scan."""

from typing import NamedTuple

import triton
import triton.language as tl

from ostinato.backends.triton.language import Fields, Value, Values
from ostinato.backends.triton.runtime.interpreter import store_rounded
from ostinato.spec.sequences import Span


class Place(NamedTuple):
    """One step of some sequences."""

    row: Value
    exists: Value  # the row is there in memory
    active: Value  # and is not padding
    restarts: Value  # the states are zeroed before this step


@triton.jit
def _is_reversed(direction: Value, STAGE: tl.constexpr) -> Value:
    """As 0 or 1."""
    return direction * (STAGE.is_bidirectional * 1) + STAGE.reverse * 1


@triton.jit
def time_falls(direction: Value, STAGE: tl.constexpr) -> Value:
    return _is_reversed(direction, STAGE) != STAGE.backward * 1


@triton.jit
def own_span(args: Fields, direction: Value, span: Span, STAGE: tl.constexpr) -> Span:
    """The steps that one direction runs in a launch. Those of a stacked layer may lie outside the sequence."""
    if STAGE.stacked:
        behind = STAGE.directions - 1 - direction if STAGE.backward else direction
        own = Span(span.first - behind * span.steps, span.steps)
    else:
        own = Span(direction * 0, args.steps)
    return own


@triton.jit
def request_place(
    args: Fields, direction: Value, span: Span, step: Value, sequence: Value, STAGE: tl.constexpr
) -> Values:
    """Start the loads that locate a span's step. They are apart from `settle_place` so that they can run ahead."""
    time = tl.where(time_falls(direction, STAGE), args.steps - 1 - span.first - step, span.first + step)
    is_inside = step < span.steps
    if STAGE.stacked:
        is_inside &= (time >= 0) & (time < args.steps)
    # Not `mask & scalar_condition`: the interpreter makes that an integer mask, which Triton 3.9 refuses.
    exists = sequence < tl.where(is_inside, args.batch, 0)
    row, end, reset = time * args.step_stride, args.steps, 0
    if args.offsets is not None:
        row = tl.load(args.offsets + time, is_inside, 0).to(tl.int32)
        end = tl.load(args.offsets + time + 1, is_inside, 0).to(tl.int32)
    elif args.lengths is not None:
        end = tl.load(args.lengths + sequence, exists, 0).to(tl.int32)
    if args.resets is not None:
        # Going in reverse, a sequence that starts at time + 1 has just ended.
        lag = _is_reversed(direction, STAGE)
        marked_row = row + lag * args.step_stride + sequence * args.batch_stride
        reset = tl.load(args.resets + marked_row, exists & (sequence * 0 + time + lag < args.steps), 0)
    return time, sequence * args.batch_stride, exists, row, end, reset


@triton.jit
def settle_place(args: Fields, direction: Value, request: Values, STAGE: tl.constexpr) -> Place:
    time, row_in_step, exists, first_row, end, reset = request
    row = first_row + row_in_step
    active, restarts = exists, False
    if args.offsets is not None:
        exists = exists & (row < end)
        active = exists
    elif args.lengths is not None:
        active = exists & (time < end)
    if args.resets is not None:
        restarts = (reset != 0) & (time + _is_reversed(direction, STAGE) < end)
    return Place(row, exists, active, restarts)


@triton.jit
def rows_in_steps(args: Fields, direction: Value, steps: Value, STAGE: tl.constexpr) -> Value:
    """From a sequence's row to its row some steps later in the scan. For packed data it is a guess."""
    rows = tl.minimum(steps, args.steps - 1) * (args.step_stride if args.offsets is None else args.rows // args.steps)
    return tl.where(time_falls(direction, STAGE), -rows, rows)


@triton.jit
def nearest_row(args: Fields, row: Value) -> Value:
    return tl.minimum(tl.maximum(row, 0), args.rows - 1)


@triton.jit
def row_among(index: Value, first: Value, length: Value, stride: Value) -> Value:
    """The row with this index among some `Rows`."""
    return first + index // length * stride + index % length


@triton.jit
def row_start(matrix: Value, row: Value, direction: Value, pitch: Value, STAGE: tl.constexpr) -> Value:
    """The address of a row in a tensor [rows, directions, pitch], or in a stacked layer's own [rows, pitch]."""
    if STAGE.stacked:
        start = of_direction(matrix, direction) + row.to(tl.int64) * pitch
    else:
        start = matrix + direction * pitch + row.to(tl.int64) * (STAGE.directions * pitch)
    return start


@triton.jit
def of_direction(each: Values, direction: Value) -> Value:
    own = each[0]
    for index in tl.static_range(1, len(each)):
        own = tl.where(direction == index, each[index], own)
    return own


@triton.jit
def load_all(addresses: Values, mask: Value, STREAMS: tl.constexpr = False) -> Values:
    return [tl.load(address, mask, 0, eviction_policy="evict_first" if STREAMS else "") for address in addresses]


@triton.jit
def _is_given(args: Fields, like: Value, BIT: tl.constexpr) -> Value:
    return like * 0 + (args.given >> BIT & 1) != 0


@triton.jit
def load_step(args: Fields, direction: Value, place: Place, units: Value, STAGE: tl.constexpr) -> Values:
    """What a step's `sources` point at. The statistics among them are columns."""
    addresses = STAGE.step.sources(args, direction, place.row, units, STAGE)
    UNITWISE: tl.constexpr = len(addresses) - STAGE.cell.statistics * STAGE.backward
    mask = place.active & (units < STAGE.width)
    if STAGE.backward and args.output is not None:
        SAVED: tl.constexpr = STAGE.cell.slots + STAGE.cell.states - STAGE.first_read_state
        loaded = load_all(addresses[:SAVED], mask, STAGE.streams)
        loaded += load_all(addresses[SAVED : SAVED + 1], mask & _is_given(args, units, 0), STAGE.streams)
        loaded += load_all(addresses[SAVED + 1 : UNITWISE], mask, STAGE.streams)
    else:
        loaded = load_all(addresses[:UNITWISE], mask, STAGE.streams)
    return loaded + load_all(addresses[UNITWISE:], place.active)


@triton.jit
def statistics_of(args: Fields, direction: Value, row: Value, STAGE: tl.constexpr) -> Values:
    """Their addresses in the record."""
    first = row_start(args.record, row, direction, STAGE.record_pitch, STAGE) + STAGE.record.statistics
    return [first.to(tl.pointer_type(tl.float32)) + index for index in tl.tuple(range(STAGE.cell.statistics))]


@triton.jit
def load_vectors(args: Fields, direction: Value, units: Value, STAGE: tl.constexpr) -> Values:
    vectors = args.vectors if STAGE.cell.vectors else ()
    return [tl.load(of_direction(each, direction) + units, units < STAGE.width, 0).to(tl.float32) for each in vectors]


@triton.jit
def zeros_over(indices: Value) -> Value:
    """Zeros in the shape and layout of some indices."""
    return (indices * 0).to(tl.float32)


@triton.jit
def state_place(args: Fields, direction: Value, sequence: Value, units: Value, STAGE: tl.constexpr) -> Values:
    """Offsets into a state tensor, and their mask."""
    offsets = ((args.first_slot + direction).to(tl.int64) * args.batch + sequence) * STAGE.width + units
    return offsets, (sequence < args.batch) & (units < STAGE.width)


@triton.jit
def enter(args: Fields, direction: Value, sequence: Value, units: Value, STAGE: tl.constexpr) -> Values:
    offsets, mask = state_place(args, direction, sequence, units, STAGE)
    states = []
    for index in tl.static_range(STAGE.cell.states):
        if args.entering[index] is None:
            states += [zeros_over(offsets)]
        else:
            is_read = mask & _is_given(args, units, 1 + index) if STAGE.backward else mask
            states += [tl.load(args.entering[index] + offsets, is_read, 0).to(tl.float32)]
    return states


@triton.jit
def leave(args: Fields, direction: Value, sequence: Value, units: Value, states: Values, STAGE: tl.constexpr) -> None:
    offsets, mask = state_place(args, direction, sequence, units, STAGE)
    for index in tl.static_range(STAGE.cell.states):
        if args.leaving[index] is not None:
            store_rounded(args.leaving[index] + offsets, states[index], mask)
