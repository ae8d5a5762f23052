"""The backward step, whose states are gradients. The package's docstring describes the functions."""

import triton
import triton.language as tl

from ostinato.backends.triton.language import SECTION, Fields, Value, Values
from ostinato.backends.triton.runtime.interpreter import store_rounded
from ostinato.backends.triton.step.places import Place, load_vectors, row_start, statistics_of, zeros_over


@triton.jit
def unit_values(args: Fields, direction: Value, sequence: Value, units: Value, STAGE: tl.constexpr) -> Values:
    """The running sum of the gradient of each slot and vector, and then the vectors themselves."""
    sums = [zeros_over(sequence + units)] * (STAGE.cell.slots + STAGE.cell.vectors)
    return sums + load_vectors(args, direction, units, STAGE)


@triton.jit
def sources(args: Fields, direction: Value, row: Value, units: Value, STAGE: tl.constexpr) -> Values:
    """The slots, the states that the cell reads, any gradients of the output and histories, and the statistics."""
    record = row_start(args.record, row, direction, STAGE.record_pitch, STAGE) + units
    addresses = [record + column for column in STAGE.slot_columns]
    addresses += [record + column for column in STAGE.record.states[STAGE.first_read_state : STAGE.cell.states]]
    if args.output is not None:
        addresses += [row_start(args.output, row, direction, STAGE.width, STAGE) + units]
    for index in tl.static_range(STAGE.cell.states):
        if args.histories[index] is not None:
            addresses += [row_start(args.histories[index], row, direction, STAGE.width, STAGE) + units]
    return addresses + statistics_of(args, direction, row, STAGE)


@triton.jit
def prepare(loaded: Values, sums: Values, across: Values, STAGE: tl.constexpr) -> Values:
    """The cell's slopes, and the gradients that come from outside the scan."""
    SLOTS: tl.constexpr = STAGE.cell.slots
    SAVED: tl.constexpr = SLOTS + STAGE.cell.states - STAGE.first_read_state
    MATH: tl.constexpr = STAGE.math
    values = [value.to(tl.float32) for value in loaded]
    states = values[SLOTS - STAGE.first_read_state : SAVED]  # a slot stands in for an output that nothing reads
    pre = values[:SLOTS] + sums[SLOTS + STAGE.cell.vectors :]
    GIVEN: tl.constexpr = len(loaded) - STAGE.cell.statistics
    return STAGE.cell.slopes(pre, states, values[GIVEN:], MATH, across, STAGE), values[SAVED:GIVEN]


@triton.jit
def _add_at(values: Values, term: Value, INDEX: tl.constexpr) -> Values:
    return values[:INDEX] + [values[INDEX] + term] + values[INDEX + 1 :]


@triton.jit
def advance(
    args: Fields, prepared: Values, products: Values, states: Values, place: Place, across: Values, STAGE: tl.constexpr
) -> Values:
    slopes, given = prepared
    if args.output is not None:
        states, given = _add_at(states, given[0], STAGE.cell.output), given[1:]
    for index in tl.static_range(STAGE.cell.states):
        if args.histories[index] is not None:
            states, given = _add_at(states, given[0], index), given[1:]
    after = _add_at(states, products[0], 0)
    slots, before = STAGE.cell.pullback(slopes, after, across, STAGE)
    slots = [tl.where(place.active, gradient, 0.0).broadcast_to(after[0].shape) for gradient in slots]
    carried = [tl.where(place.active, before[index], after[index]) for index in tl.tuple(range(STAGE.cell.states))]
    carried = [
        carried[index] if index == STAGE.cell.kept_state else tl.where(place.restarts, 0.0, carried[index])
        for index in tl.tuple(range(STAGE.cell.states))
    ]
    operand = [slots[slot] for slot in STAGE.cell.recurrent_slots]
    if STAGE.closes:
        operand = [tl.where(place.restarts, 0.0, gradient) for gradient in operand]
    return carried, operand, slots


@triton.jit
def blank_results(zeros: Value, STAGE: tl.constexpr) -> Values:
    return (zeros,) * STAGE.cell.slots


@triton.jit
def write(
    args: Fields, direction: Value, place: Place, units: Value, slots: Values, sums: Values, STAGE: tl.constexpr
) -> Values:
    mask = place.exists & (units < STAGE.width)
    gradients = row_start(args.gradients, place.row, direction, args.gradient_sections * SECTION, STAGE)
    new_sums = []
    for slot in tl.static_range(len(slots)):
        if slot < STAGE.cell.slots:
            store_rounded(gradients + units + STAGE.slot_columns[slot], slots[slot], mask)
        new_sums += [sums[slot] + slots[slot]]
    return new_sums + sums[len(slots) :]


@triton.jit
def add_bias_sums(
    args: Fields, direction: Value, part: Value, units: Value, sums: Values, continues: Value, STAGE: tl.constexpr
) -> None:
    """Store one part of the biases' and vectors' gradients, on top of what that part holds if it `continues`."""
    SUMS: tl.constexpr = 2 * STAGE.cell.gates + STAGE.cell.vectors
    line = part.to(tl.int64) * STAGE.directions + direction
    address = args.bias_sums + line * (SUMS * STAGE.width) + units
    mask = units < STAGE.width
    totals = ()  # each is read before any is written, so that the loads overlap
    for index in tl.static_range(SUMS):
        if STAGE.first_sum_like(index) < index:
            totals += (totals[STAGE.first_sum_like(index)],)
        else:
            totals += (tl.load(address + index * STAGE.width, mask & continues, 0) + sums[STAGE.summed_slots[index]],)
    for index in tl.static_range(len(totals)):
        tl.store(address + index * STAGE.width, totals[index], mask)
