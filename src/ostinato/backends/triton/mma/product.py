"""A block's resident weights times an operand, and the inboxes that collect the partial sums."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ostinato.backends.triton.language import Value, Values, pairwise_sum, ptx
from ostinato.backends.triton.language.scaling import magnitude
from ostinato.backends.triton.mma import geometry, layout
from ostinato.backends.triton.mma.lanes import load_tensor, own_row, row_lane
from ostinato.backends.triton.mma.operand import SIGN
from ostinato.backends.triton.mma.pack import packed_row, values_and_scales

FRAGMENT_BYTES = gl.constexpr(geometry.FRAGMENT_BYTES)
# On an H200 these saved 2-4% of a scan; six were slower than none at 768 and 2048 units.
EARLY_FRAGMENTS = gl.constexpr(3)


class Resident(NamedTuple):
    """A thread's share of the weights."""

    fragments: Values  # those in registers
    inverse_scales: Values  # for each tile, of the thread's two results
    overflow: Value  # the address of the other fragments in shared memory


@gluon.jit
def has_results(PRODUCT: gl.constexpr) -> Value:
    """Whether this warp has any."""
    return ptx.warp_index() % PRODUCT.output_warps * PRODUCT.warp_tiles * 16 < PRODUCT.outputs


@gluon.jit
def load_resident(buffer: Value, block: Value, direction: Value, CONFIG: gl.constexpr) -> Resident:
    """Fetch this thread's fragments of a packed matrix. What lies past the matrix is zero."""
    MATRIX: gl.constexpr = CONFIG.matrix
    PRODUCT: gl.constexpr = CONFIG.product
    thread, packed = ptx.thread_index(), values_and_scales(buffer, MATRIX)
    rank, overflow = block % PRODUCT.reducers, ptx.opaque(ptx.shared_base() + thread * 16)
    rows, inverse_scales = (), ()
    for tile in gl.static_range(PRODUCT.warp_tiles):
        result = layout.tile_result(layout.first_result(thread, PRODUCT), tile, PRODUCT)
        gate, unit = layout.weight_row(result, block - rank, PRODUCT)
        row = packed_row(direction, gate, unit, MATRIX)
        exists = (result < PRODUCT.outputs) & (unit < MATRIX.width)
        rows += ((packed[0] + row * MATRIX.row_values, exists),)
        if PRODUCT.scaled:
            inverse_scales += ((gl.load(packed[1] + row, exists, 0.0), gl.load(packed[1] + row + 1, exists, 0.0)),)
    fragments = ()
    for warp_chunk in gl.static_range(PRODUCT.warp_chunks):
        producer, gate = layout.chunk_origin(thread, warp_chunk, rank, MATRIX.operand_gates, PRODUCT)
        for piece in gl.static_range(PRODUCT.chunk_width // 16):
            column = layout.weight_column(thread, producer, piece, PRODUCT)
            for tile in gl.static_range(PRODUCT.warp_tiles):
                for part in gl.static_range(PRODUCT.parts):
                    pointer = rows[tile][0] + ((part * MATRIX.operand_gates + gate) * MATRIX.padded_depth + column) * 2
                    fragment = ptx.load_global_vector(pointer, rows[tile][1] & (column < MATRIX.operand_width))
                    if PRODUCT.overflows(PRODUCT.fragment(warp_chunk, piece, tile, part)):
                        index = PRODUCT.overflow_before(PRODUCT.fragment(warp_chunk, piece, tile, part))
                        ptx.store_shared(overflow + index * FRAGMENT_BYTES, fragment, True)
                    else:
                        fragments += (fragment,)
    return Resident(fragments, inverse_scales, overflow)


@gluon.jit
def with_early_overflow(weights: Resident, PRODUCT: gl.constexpr) -> Resident:
    """Read the first fragments in shared memory before the wait for an operand, while registers for sums are free."""
    COUNT: gl.constexpr = min(PRODUCT.overflow_fragments, EARLY_FRAGMENTS)
    early = [ptx.load_shared(weights.overflow + at * FRAGMENT_BYTES, 4, gl.int32) for at in gl.tuple(range(COUNT))]
    return Resident(weights.fragments + early, weights.inverse_scales, weights.overflow)


@gluon.jit
def _fragment(weights: Resident, FRAGMENT: gl.constexpr, PRODUCT: gl.constexpr) -> Values:
    INDEX: gl.constexpr = PRODUCT.overflow_before(FRAGMENT)
    HELD: gl.constexpr = PRODUCT.fragments - PRODUCT.overflow_fragments
    if not PRODUCT.overflows(FRAGMENT):
        fragment = weights.fragments[FRAGMENT - INDEX]
    elif len(weights.fragments) > HELD + INDEX:  # it was read early
        fragment = weights.fragments[HELD + INDEX]
    else:
        fragment = ptx.load_shared(weights.overflow + INDEX * FRAGMENT_BYTES, 4, gl.int32)
    return fragment


@gluon.jit
def _times_columns(sums: Values, scales: Values) -> Values:
    first, second = gl.abs(scales[0]), gl.abs(scales[1])
    return sums[0] * first, sums[1] * second, sums[2] * first, sums[3] * second


@gluon.jit
def _plus(left: Values, right: Values) -> Values:
    return left[0] + right[0], left[1] + right[1], left[2] + right[2], left[3] + right[3]


@gluon.jit
def _warp_sums(weights: Resident, operand: Value, FORMAT: gl.constexpr, PRODUCT: gl.constexpr) -> Values:
    """For each of this warp's tiles of results, its sums over this warp's chunks."""
    TILES: gl.constexpr = PRODUCT.warp_tiles
    SLICE: gl.constexpr = PRODUCT.slice_width
    thread = ptx.thread_index()
    chunks = operand + thread // 32 // PRODUCT.output_warps * (PRODUCT.warp_chunks * PRODUCT.chunk_bytes)
    values = chunks + layout.lane_byte(thread, PRODUCT)
    scales = (operand if PRODUCT.has_one_scale else chunks) + PRODUCT.scale_offset + thread % 4 * 8
    zero = gl.to_tensor(0.0)
    for first in gl.static_range(0, PRODUCT.warp_chunks, PRODUCT.chain):
        run = ((zero, zero, zero, zero),) * TILES
        for chunk in gl.static_range(first, first + PRODUCT.chain):
            for piece in gl.static_range(PRODUCT.chunk_width // 16):
                if piece * 16 % SLICE == 0:
                    words = ()
                    for part in gl.static_range(PRODUCT.parts):
                        address = values + (chunk * PRODUCT.chunk_bytes + part * PRODUCT.part_bytes + piece * 256)
                        words += (ptx.load_shared(address, SLICE // 8, gl.int32),)
                columns = [part_words[piece * 16 % SLICE // 8 :][:2] for part_words in words]
                extended = ()
                for tile in gl.static_range(TILES):
                    sums = run[tile]
                    for part in gl.static_range(PRODUCT.parts):
                        fragment = _fragment(weights, PRODUCT.fragment(chunk, piece, tile, part), PRODUCT)
                        for operand_part in gl.static_range(PRODUCT.parts - part):  # low times low is negligible
                            sums = ptx.mma(fragment, columns[operand_part], sums, FORMAT)
                    extended += (sums,)
                run = extended
        if PRODUCT.scaled and not PRODUCT.has_one_scale:
            run_scales = ptx.load_shared(scales + first * PRODUCT.chunk_bytes, 2, gl.float32)
            run = [_times_columns(sums, run_scales) for sums in run]
        if first == 0:
            totals = run
        else:
            totals = [_plus(run[tile], totals[tile]) for tile in gl.tuple(range(TILES))]
    if PRODUCT.scaled and PRODUCT.has_one_scale:
        only_scales = ptx.load_shared(scales, 2, gl.float32)
        totals = [_times_columns(sums, only_scales) for sums in totals]
    return totals


@gluon.jit
def _adjacent_results(
    weights: Resident, sums: Values, FIRST: gl.constexpr, COLUMN: gl.constexpr, PRODUCT: gl.constexpr
) -> Values:
    """A thread's adjacent results for one of its two sequences."""
    message = ()
    for tile in gl.static_range(FIRST, FIRST + PRODUCT.tiles_per_message):
        for row in gl.static_range(2):
            value = sums[tile][2 * row + COLUMN]
            message += (value * weights.inverse_scales[tile][row] if PRODUCT.scaled else value,)
    return message


@gluon.jit
def _larger_scale(first: Value, second: Value) -> Value:
    return gl.maximum(magnitude(first), magnitude(second)) | (first | second) & SIGN


@gluon.jit
def report_scales(operand: Value, inbox: Value, barrier: Value, PRODUCT: gl.constexpr) -> None:
    """Put each sequence's largest inverse scale, with a sign if any has one, in every inbox that gets sums."""
    PRODUCERS: gl.constexpr = PRODUCT.chunks // PRODUCT.operand_gates
    sequence, owner, word = ptx.thread_index() % 8, ptx.thread_index() // 8, gl.to_tensor(0)
    for first in gl.static_range(0, PRODUCERS, 4):
        chunk = gl.minimum(first + owner % 4, PRODUCERS - 1) * PRODUCT.operand_gates
        address = operand + chunk * PRODUCT.chunk_bytes + PRODUCT.scale_offset + sequence * 4
        loaded = ptx.load_shared(address, 1, gl.int32)[0]
        word = _larger_scale(word, loaded) if first else loaded
    if PRODUCERS > 1:
        word = _larger_scale(word, ptx.from_lane(word, 8))
        word = _larger_scale(word, ptx.from_lane(word, 16))
    scales = inbox + PRODUCT.inbox_scales_offset
    address = scales + (sequence * PRODUCT.reducers + gl.program_id(0) % PRODUCT.reducers) * 4
    if PRODUCT.reducers == 1:
        ptx.store_shared(address, (word,), owner == 0)
    else:
        message = ptx.message(address, barrier, (word,), gl.minimum(owner, PRODUCT.reducers - 1))
        ptx.send((message,), owner < PRODUCT.reducers)


@gluon.jit
def reported_scale(inbox: Value, PRODUCT: gl.constexpr) -> Value:
    """The 16 lanes of a sequence read one block's each."""
    index = own_row() * PRODUCT.reducers + gl.minimum(row_lane(), PRODUCT.reducers - 1)
    return ptx.load_shared(inbox + PRODUCT.inbox_scales_offset + index * 4, 1, gl.int32)[0]


@gluon.jit
def multiply(
    weights: Resident, operand: Value, inbox: Value, barrier: Value, tile_rows: Value, CONFIG: gl.constexpr
) -> None:
    """Multiply, and put each partial sum in the inbox of the block that owns its unit."""
    PRODUCT: gl.constexpr = CONFIG.product
    GROUP: gl.constexpr = PRODUCT.tiles_per_message
    OWNED: gl.constexpr = PRODUCT.gates * PRODUCT.units
    sums = _warp_sums(weights, operand, CONFIG.format, PRODUCT)
    thread = ptx.thread_index()
    warp, lane = thread // 32, thread % 32
    source = layout.inbox_source(warp, gl.program_id(0) % PRODUCT.reducers, PRODUCT)
    first_result = layout.first_result(thread, PRODUCT)
    for column in gl.static_range(2):
        sequence = lane % 4 * 2 + column
        row = inbox + (source * 8 + sequence) * PRODUCT.inbox_pitch
        messages = ()
        for first in gl.static_range(0, PRODUCT.warp_tiles, GROUP):
            result, values = first_result + first * 16, _adjacent_results(weights, sums, first, column, PRODUCT)
            if PRODUCT.reducers == 1:
                ptx.store_shared(row + result * 4, values, result < OWNED)
            else:
                owner = gl.minimum(result // OWNED, PRODUCT.reducers - 1)
                message = ptx.message(row + result % OWNED * 4, barrier, values, owner)
                if PRODUCT.may_be_idle(first + GROUP - 1):
                    ptx.send((message,), (sequence < tile_rows) & (result < PRODUCT.outputs))
                else:
                    messages += (message,)
        if len(messages) > 0:
            ptx.send(messages, sequence < tile_rows)


@gluon.jit
def inbox_address(inbox: Value, gate: Value, PER_LANE: gl.constexpr, PRODUCT: gl.constexpr) -> Value:
    """Of this lane's partial sums from the first source."""
    return inbox + own_row() * PRODUCT.inbox_pitch + row_lane() * (4 * PER_LANE) + gate * 4 * PRODUCT.units


@gluon.jit
def read_gate(inbox: Value, gate: Value, PER_LANE: gl.constexpr, PRODUCT: gl.constexpr) -> Value:
    """Its product, [sequences, units]."""
    SOURCES: gl.constexpr = range(PRODUCT.sources)
    start = inbox_address(inbox, gate, PER_LANE, PRODUCT)
    return pairwise_sum([load_tensor(start + source * PRODUCT.source_bytes, PER_LANE) for source in gl.tuple(SOURCES)])


@gluon.jit
def read_inbox(inbox: Value, PER_LANE: gl.constexpr, PRODUCT: gl.constexpr) -> Values:
    return [read_gate(inbox, gate, PER_LANE, PRODUCT) for gate in gl.tuple(range(PRODUCT.gates))]
