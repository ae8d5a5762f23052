"""The forward step. The package's docstring describes the functions."""

import triton
import triton.language as tl

from ostinato.backends.triton.language import Fields, Value, Values
from ostinato.backends.triton.runtime.interpreter import store_rounded
from ostinato.backends.triton.step.places import Place, load_vectors, of_direction, row_start, statistics_of, zeros_over


@triton.jit
def _add_bias(
    total: Value, biases: Values, direction: Value, units: Value, GATE: tl.constexpr, WIDTH: tl.constexpr
) -> Value:
    if biases is not None:
        total += tl.load(of_direction(biases, direction) + GATE * WIDTH + units, units < WIDTH, 0).to(tl.float32)
    return total


@triton.jit
def unit_values(args: Fields, direction: Value, sequence: Value, units: Value, STAGE: tl.constexpr) -> Values:
    """The bias of each slot, and then the cell's vectors."""
    biases = []
    for slot in tl.static_range(STAGE.cell.slots):
        bias = zeros_over(units)
        if slot < STAGE.cell.gates:
            bias = _add_bias(bias, args.input_biases, direction, units, slot, STAGE.width)
        if STAGE.gate_of_slot(slot) >= 0:
            bias = _add_bias(bias, args.recurrent_biases, direction, units, STAGE.gate_of_slot(slot), STAGE.width)
        biases += [bias]
    return biases + load_vectors(args, direction, units, STAGE)


@triton.jit
def sources(args: Fields, direction: Value, row: Value, units: Value, STAGE: tl.constexpr) -> Values:
    """The input products, if a library made them, and the cell's mask."""
    addresses = []
    if not STAGE.input_size and not STAGE.shape.is_projection:
        record = row_start(args.record, row, direction, STAGE.record_pitch, STAGE) + units
        addresses = [record + column for column in STAGE.slot_columns[: STAGE.cell.inputs]]
    return addresses


@triton.jit
def prepare(input_products: Values, biases: Values, across: Values, STAGE: tl.constexpr) -> Values:
    """Each slot without its recurrent product, and the vectors."""
    partial = [input_products[slot].to(tl.float32) + biases[slot] for slot in tl.tuple(range(len(input_products)))]
    return partial + biases[len(input_products) :]


@triton.jit
def advance(
    args: Fields, partial: Values, products: Values, states: Values, place: Place, across: Values, STAGE: tl.constexpr
) -> Values:
    before = ()
    for index in tl.static_range(STAGE.cell.states):
        before += (states[index] if index == STAGE.cell.kept_state else tl.where(place.restarts, 0.0, states[index]),)
    if STAGE.opens:
        products = [tl.where(place.restarts, 0.0, product) for product in products]
    slots = [
        partial[slot] + products[STAGE.gate_of_slot(slot)] if STAGE.gate_of_slot(slot) >= 0 else partial[slot]
        for slot in tl.tuple(range(len(partial)))
    ]
    MATH: tl.constexpr = STAGE.math
    stepped = STAGE.cell.step(slots, before, MATH, across, STAGE)
    after = [state.broadcast_to(states[0].shape) for state in stepped[: STAGE.cell.states]]
    if args.lengths is not None or args.offsets is not None or STAGE.overruns:
        after = [tl.where(place.active, after[index], states[index]) for index in tl.tuple(range(len(states)))]
    return after, (after[0],), (slots, before, after, stepped[STAGE.cell.states :], after[STAGE.cell.output])


@triton.jit
def blank_results(zeros: Value, STAGE: tl.constexpr) -> Values:
    states = (zeros,) * STAGE.cell.states
    return (zeros,) * STAGE.cell.slots, states, states, (zeros,) * STAGE.cell.statistics, zeros


@triton.jit
def write(
    args: Fields, direction: Value, place: Place, units: Value, results: Values, biases: Values, STAGE: tl.constexpr
) -> Values:
    slots, before, after, statistics, output = results
    mask, active_mask = place.exists & (units < STAGE.width), place.active & (units < STAGE.width)
    previous_output = before[0]
    if args.lengths is not None:
        # Matrix products read both outputs in padding rows too.
        output = tl.where(place.active, output, 0.0)
        previous_output = tl.where(place.active, previous_output, 0.0)
    if args.output is not None:
        start = row_start(args.output, place.row, direction, STAGE.width, STAGE)
        store_rounded(start + units, output, mask, STAGE.streams)
    for index in tl.static_range(STAGE.cell.states):
        if args.histories[index] is not None:
            history = row_start(args.histories[index], place.row, direction, STAGE.width, STAGE)
            store_rounded(history + units, tl.where(place.active, after[index], 0.0), mask, STAGE.streams)
    if STAGE.saves:
        record = row_start(args.record, place.row, direction, STAGE.record_pitch, STAGE) + units
        for slot in tl.static_range(STAGE.cell.slots):
            store_rounded(record + STAGE.slot_columns[slot], slots[slot], active_mask, STAGE.streams)
        if STAGE.is_outer:
            store_rounded(record + STAGE.record.states[0], previous_output, mask, STAGE.streams)
        else:
            store_rounded(record + STAGE.record.unprojected, output, mask, STAGE.streams)
        for index in tl.static_range(1, STAGE.cell.states):
            store_rounded(record + STAGE.record.states[index], before[index], active_mask, STAGE.streams)
        addresses = statistics_of(args, direction, place.row, STAGE)
        for index in tl.static_range(STAGE.cell.statistics):
            tl.store(addresses[index] + 0 * units, statistics[index], place.active & (units == 0))
    return biases
