"""The scan for tiny hidden sizes. A lane holds a unit and its float32 weights, so a step never leaves its warp."""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ostinato.backends.triton.language import Fields, Value, Values, pairwise_sum, prefetch, ptx
from ostinato.backends.triton.runtime.constants import Constants
from ostinato.backends.triton.step import backward, places, ragged, reduction
from ostinato.backends.triton.step.stage import Stage
from ostinato.spec.sequences import Span
from ostinato.spec.sizes import ceil_div

UNROLLED = gl.constexpr(4)  # steps whose loads run ahead together; they outlast the latency of L2
PREFETCHED_STEPS = gl.constexpr(32)  # several times the latency of memory


@dataclass(frozen=True, repr=False)
class WarpConfig(Constants):
    stage: Stage
    lanes: int  # for each sequence

    @property
    def input_groups(self) -> int:
        """Values of x in each lane."""
        return ceil_div(self.stage.input_size, self.lanes)

    @property
    def shared_lines(self) -> int:
        """Of 32 floats: the operand, and then x for each unrolled step."""
        return self.stage.published_gates + UNROLLED.value * self.input_groups


@gluon.jit
def _load_weights(matrices: Values, units: Value, DEPTH: gl.constexpr, STAGE: gl.constexpr) -> Values:
    """[gate][depth], each a row over the units."""
    matrix, gates = places.of_direction(matrices, gl.program_id(1)), ()
    for gate in gl.static_range(STAGE.shape.product_gates):
        row = matrix + (gate * STAGE.width + units) * (1 if STAGE.backward else DEPTH)
        depths = ()
        for depth in gl.static_range(DEPTH):
            address = row + depth * (STAGE.width if STAGE.backward else 1)
            depths += (gl.load(address, units < STAGE.width, 0).to(gl.float32),)
        gates += (depths,)
    return gates


@gluon.jit
def _share(values: Values, LINE: gl.constexpr) -> None:
    """Put one value of each lane on each of some lines of shared memory."""
    for index in gl.static_range(len(values)):
        address = ptx.shared_base() + ((LINE + index) * 32 + ptx.thread_index()) * 4
        ptx.store_shared(address, (values[index].to(gl.float32),), True)


@gluon.jit
def _multiply(weights: Values, LINE: gl.constexpr, WIDTH: gl.constexpr, WARP: gl.constexpr) -> Values:
    """The products with the shared lines from LINE on, each of which holds WIDTH values of a sequence."""
    DEPTH: gl.constexpr = len(weights[0])
    CHAINS: gl.constexpr = min(DEPTH, 4 if len(weights) == 1 else 2)  # independent sums hide an FMA's latency
    start = ptx.shared_base() + LINE * 128 + ptx.thread_index() // WARP.lanes * (WARP.lanes * 4)
    operand = ()
    for first in gl.static_range(0, DEPTH, WIDTH):
        line = ()
        for column in gl.static_range(0, min(WIDTH, DEPTH - first), 4):
            line += ptx.load_shared(start + (first // WIDTH * 128 + column * 4), 4, gl.float32)
        operand += line[:WIDTH]
    products = ()
    for gate in gl.static_range(len(weights)):
        partials = ()
        for chain in gl.static_range(CHAINS):
            partial = weights[gate][chain] * operand[chain]
            for depth in gl.static_range(chain + CHAINS, DEPTH, CHAINS):
                partial = weights[gate][depth] * operand[depth] + partial
            partials += (partial,)
        products += (pairwise_sum(partials),)
    return products


@gluon.jit
def _request(args: Fields, span: Span, first: Value, sequence: Value, STAGE: gl.constexpr) -> Values:
    OFFSETS: gl.constexpr = range(UNROLLED)
    return [places.request_place(args, gl.program_id(1), span, first + at, sequence, STAGE) for at in gl.tuple(OFFSETS)]


@gluon.jit
def _load_sources(args: Fields, place: Values, units: Value, WARP: gl.constexpr) -> Values:
    STAGE: gl.constexpr = WARP.stage
    loaded = places.load_step(args, gl.program_id(1), place, units, STAGE)
    for group in gl.static_range(WARP.input_groups):
        column = group * WARP.lanes + units
        address = args.x + place.row.to(gl.int64) * STAGE.input_size + column
        loaded += (gl.load(address, place.active & (column < STAGE.input_size), 0),)
    return loaded


@gluon.jit
def _prefetch(args: Fields, first_row: Value, units: Value, WARP: gl.constexpr) -> None:
    """Bring some later steps into L2. A sequence's lanes share the steps, and spread over each one's columns."""
    STAGE: gl.constexpr = WARP.stage
    rows_ahead = places.rows_in_steps(args, gl.program_id(1), PREFETCHED_STEPS + units % UNROLLED, STAGE)
    row = places.nearest_row(args, first_row + rows_ahead)
    share = units // UNROLLED * UNROLLED
    sources = STAGE.step.sources(args, gl.program_id(1), row, share * STAGE.width // WARP.lanes, STAGE)
    if STAGE.input_size:
        sources += (args.x + row.to(gl.int64) * STAGE.input_size + share * STAGE.input_size // WARP.lanes,)
    for index in gl.static_range(len(sources)):
        prefetch(sources[index], 1)


@gluon.jit
def warp_scan(args: Fields, matrices: Values, input_matrices: Values, launched: Span, WARP: gl.constexpr) -> None:
    """One warp a block. Backward's idle steps past the end add the initial output's last product."""
    STAGE: gl.constexpr = WARP.stage
    ROWS: gl.constexpr = 32 // WARP.lanes
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [ROWS, WARP.lanes], [1, 1], [1, 0])
    memory = gl.allocate_shared_memory(gl.int32, (WARP.shared_lines, 32), gl.SwizzledSharedLayout(1, 1, 1, [0]))
    memory.index(0).store(gl.zeros((32,), gl.int32, gl.BlockedLayout([1], [32], [1], [0])))  # keeps the allocation
    direction = gl.program_id(1)
    sequence = gl.program_id(0) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    units = gl.arange(0, WARP.lanes, gl.SliceLayout(0, LAYOUT))[None, :]
    everywhere = units + 0 * sequence
    span = places.own_span(args, direction, launched, STAGE)
    if STAGE.ends_early:
        longest = ptx.max_in_warp(ragged.length_of(args, gl.program_id(0) * ROWS + ptx.thread_index() // WARP.lanes))
        span = ragged.span_until(args, direction, longest, STAGE)
    weights = _load_weights(matrices, everywhere, STAGE.shape.depth, STAGE)
    if STAGE.input_size:
        input_weights = _load_weights(input_matrices, everywhere, STAGE.input_size, STAGE)
    unit_values = STAGE.step.unit_values(args, direction, sequence, units, STAGE)
    across = (reduction.real_units(sequence, units, STAGE),)
    states = places.enter(args, direction, sequence, units, STAGE)
    _share((places.zeros_over(everywhere),) * STAGE.published_gates if STAGE.backward else states[:1], 0)

    first_requests = _request(args, span, 0, sequence, STAGE)
    next_places = [places.settle_place(args, direction, request, STAGE) for request in first_requests]
    loaded = [_load_sources(args, place, units, WARP) for place in next_places]
    requests = _request(args, span, UNROLLED, sequence, STAGE)
    for first in range(0, span.steps + STAGE.backward * 1, UNROLLED):
        now, sources_now = next_places, loaded
        if STAGE.input_size:
            for offset in gl.static_range(UNROLLED):
                _share(sources_now[offset], STAGE.published_gates + offset * WARP.input_groups)
        next_places = [places.settle_place(args, direction, request, STAGE) for request in requests]
        loaded = [_load_sources(args, place, units, WARP) for place in next_places]
        requests = _request(args, span, first + 2 * UNROLLED, sequence, STAGE)
        _prefetch(args, next_places[0].row, units, WARP)
        for offset in gl.static_range(UNROLLED):
            ptx.sync_warp()  # all lanes have shared their values
            products = _multiply(weights, 0, STAGE.width, WARP)
            sources = sources_now[offset]
            if STAGE.input_size:
                sources = _multiply(input_weights, STAGE.published_gates + offset * WARP.input_groups, WARP.lanes, WARP)
            ptx.sync_warp()  # and have read them, before any overwrites its own
            prepared = STAGE.step.prepare(sources, unit_values, across, STAGE)
            states, operand, results = STAGE.step.advance(args, prepared, products, states, now[offset], across, STAGE)
            _share(operand, 0)
            unit_values = STAGE.step.write(args, direction, now[offset], units, results, unit_values, STAGE)

    places.leave(args, direction, sequence, units, states, STAGE)
    ragged.clear_skipped_steps(args, direction, span, sequence, units, unit_values, STAGE)
    if args.bias_sums is not None:
        continues = launched.first > 0 if STAGE.stacked else False
        backward.add_bias_sums(args, direction, sequence, units, unit_values, continues, STAGE)
