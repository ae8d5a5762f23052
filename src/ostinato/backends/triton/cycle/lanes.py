"""The scan of a cycle whose units never meet. A lane walks one unit through time, with its states in registers.

Few lanes leave a GPU idle. If the cycle is affine in its states, as every adjoint is, chunks of time then run at once.
A first launch finds each chunk's affine map: where it takes zeros, and where its linear part takes each unit vector.
In the second, a chunk starts by applying the maps of those before it. Map 0 is a constant, the initial states.
"""

import triton
import triton.language as tl

from ostinato.backends.triton.cycle import places
from ostinato.backends.triton.cycle.places import Item
from ostinato.backends.triton.language import Fields, Value, Values


@triton.jit
def _load_ahead(args: Fields, start: Value, item: Item, CONFIG: tl.constexpr) -> Values:
    STAGE: tl.constexpr = CONFIG.stages[0]
    loaded = ()
    for offset in tl.static_range(CONFIG.ahead):
        for stream in tl.static_range(len(CONFIG.streams)):
            loaded += (places.load(args, start + offset, item, STAGE.reads[CONFIG.streams[stream]], CONFIG),)
    return loaded


@triton.jit
def _reads(first: Values, streams: Values, states: Values, CONFIG: tl.constexpr) -> Values:
    read = ()
    for index in tl.static_range(len(first)):
        if CONFIG.state_of_read[index] >= 0:
            read += (states[CONFIG.state_of_read[index]],)
        elif CONFIG.stream_of_read(index) >= 0:
            read += (streams[CONFIG.stream_of_read(index)],)
        else:
            read += (first[index],)
    return read


@triton.jit
def _step(
    args: Fields, step: Value, item: Item, first: Values, streams: Values, states: Values, CONFIG: tl.constexpr
) -> Values:
    """In the first of two launches, the images of the unit vectors follow the states."""
    STAGE: tl.constexpr = CONFIG.stages[0]
    COUNT: tl.constexpr = len(CONFIG.held)
    results, following = places.evaluate(_reads(first, streams, states, CONFIG), item, STAGE, CONFIG), ()
    for index in tl.static_range(COUNT):
        following += (tl.where(step < args.steps, results[CONFIG.held[index]], states[index]),)
    if CONFIG.role == "maps":
        for start in tl.static_range(COUNT, len(states), COUNT):
            read = _reads(first, streams, states[start : start + COUNT], CONFIG)
            image = places.evaluate(read, item, CONFIG.linear, CONFIG)
            for index in tl.static_range(COUNT):
                following += (image[index],)
    else:
        for index in tl.static_range(len(results)):
            if CONFIG.buffers[STAGE.writes[index].buffer].timing == "step":
                places.store(args, step, item, results[index], STAGE.writes[index], CONFIG)
    return following


@triton.jit
def _map_entry(maps: Value, number: Value, ENTRY: tl.constexpr, CONFIG: tl.constexpr) -> Value:
    """In [maps, 1 + states, states, blocks, lines, units]."""
    STAGE: tl.constexpr = CONFIG.stages[0]
    ENTRIES: tl.constexpr = (1 + len(CONFIG.held)) * len(CONFIG.held)
    line = ((number * ENTRIES + ENTRY) * tl.num_programs(0) + tl.program_id(0)) * STAGE.lines
    return maps + (line + tl.arange(0, STAGE.lines)[:, None]) * STAGE.units + tl.arange(0, STAGE.units)[None, :]


@triton.jit
def _through_maps(maps: Value, zeros: Value, CONFIG: tl.constexpr) -> Values:
    COUNT: tl.constexpr = len(CONFIG.held)
    MAPS_AT_ONCE: tl.constexpr = 4 if COUNT == 1 else 2 if COUNT == 2 else 1  # whose loads are in flight together
    states, first, last = (zeros,) * COUNT, tl.program_id(1) * 0, tl.program_id(1)
    while first <= last:
        for offset in tl.static_range(MAPS_AT_ONCE):
            number, mapped = tl.minimum(first + offset, last), ()
            for index in tl.static_range(COUNT):
                total = tl.load(_map_entry(maps, number, index, CONFIG))
                for source in tl.static_range(COUNT):
                    factor = tl.load(_map_entry(maps, number, (1 + source) * COUNT + index, CONFIG))
                    # A reset forgets an infinite state, and a factor that overflowed leaves a zero as it is.
                    total += tl.where((factor == 0) | (states[source] == 0), 0.0, factor * states[source])
                mapped += (tl.where(first + offset <= last, total, states[index]),)
            states = mapped
        first += MAPS_AT_ONCE
    return states


@triton.jit
def lanes_scan(args: Fields, maps: Value, length: Value, CONFIG: tl.constexpr) -> None:
    """The grid is (block, chunk). With several chunks, `length` is a multiple of the steps loaded ahead."""
    STAGE: tl.constexpr = CONFIG.stages[0]
    STREAMS: tl.constexpr = len(CONFIG.streams)
    COUNT: tl.constexpr = len(CONFIG.held)
    number, zero, zeros = tl.program_id(1), tl.program_id(1) * 0, tl.zeros((STAGE.lines, STAGE.units), tl.float32)
    line, part = tl.program_id(0) // STAGE.chunks * STAGE.lines, tl.program_id(0) % STAGE.chunks
    item = places.item_at(zero, line, part, args.batch, STAGE)
    first, states = (), ()  # the first step's reads serve for the constants
    for index in tl.static_range(STAGE.read_count):
        first += (places.load(args, zero, item, STAGE.reads[index], CONFIG).to(tl.float32),)
    for index in tl.static_range(COUNT):
        if CONFIG.read_of_state(index) >= 0:
            states += (first[CONFIG.read_of_state(index)].broadcast_to(STAGE.lines, STAGE.units),)
        else:
            states += (zeros,)
    start, stop = number * length, tl.minimum((number + 1) * length, args.steps)
    if CONFIG.role == "maps":
        start, stop = tl.maximum(start - length, 0), start
        states = [tl.where(number == 0, state, zeros) for state in states]
        for entry in tl.static_range(COUNT * COUNT):
            states += (tl.where(number == 0, zeros, zeros + (entry // COUNT == entry % COUNT) * 1.0),)
    elif CONFIG.role == "chunks":
        states = _through_maps(maps, zeros, CONFIG)
    ahead = _load_ahead(args, start, item, CONFIG)
    while start < stop:
        loaded = ahead
        ahead = _load_ahead(args, start + CONFIG.ahead, item, CONFIG)
        for offset in tl.static_range(CONFIG.ahead):
            streams = loaded[offset * STREAMS : (offset + 1) * STREAMS]
            states = _step(args, start + offset, item, first, streams, states, CONFIG)
        start += CONFIG.ahead
    for index in tl.static_range(len(states)):
        if CONFIG.role == "maps":
            tl.store(_map_entry(maps, number, index, CONFIG), states[index])
        elif CONFIG.buffers[STAGE.writes[CONFIG.held[index]].buffer].timing != "step":
            last = tl.where(stop == args.steps, args.steps - 1, args.steps)  # nothing is stored past the end
            places.store(args, last, item, states[index], STAGE.writes[CONFIG.held[index]], CONFIG)
