"""The scan of a cycle whose units never meet. A lane walks one unit through time, with its states in registers."""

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
def _step(
    args: Fields, step: Value, item: Item, first: Values, streams: Values, states: Values, CONFIG: tl.constexpr
) -> Values:
    STAGE: tl.constexpr = CONFIG.stages[0]
    read = ()
    for index in tl.static_range(len(first)):
        if CONFIG.state_of_read[index] >= 0:
            read += (states[CONFIG.state_of_read[index]],)
        elif CONFIG.stream_of_read(index) >= 0:
            read += (streams[CONFIG.stream_of_read(index)],)
        else:
            read += (first[index],)
    results = places.evaluate(read, item, STAGE, CONFIG)
    for index in tl.static_range(len(results)):
        if CONFIG.buffers[STAGE.writes[index].buffer].timing == "step":
            places.store(args, step, item, results[index], STAGE.writes[index], CONFIG)
    following = ()
    for index in tl.static_range(len(states)):
        following += (tl.where(step < args.steps, results[CONFIG.held[index]], states[index]),)
    return following


@triton.jit
def lanes_scan(args: Fields, CONFIG: tl.constexpr) -> None:
    STAGE: tl.constexpr = CONFIG.stages[0]
    STREAMS: tl.constexpr = len(CONFIG.streams)
    start = tl.program_id(0) * 0
    line, chunk = tl.program_id(0) // STAGE.chunks * STAGE.lines, tl.program_id(0) % STAGE.chunks
    item = places.item_at(start, line, chunk, args.batch, STAGE)
    first, states = (), ()  # the first step's reads serve for the constants
    for index in tl.static_range(STAGE.read_count):
        first += (places.load(args, start, item, STAGE.reads[index], CONFIG).to(tl.float32),)
    for index in tl.static_range(len(CONFIG.held)):
        if CONFIG.read_of_state(index) >= 0:
            states += (first[CONFIG.read_of_state(index)].broadcast_to(STAGE.lines, STAGE.units),)
        else:
            states += (tl.zeros((STAGE.lines, STAGE.units), tl.float32),)
    ahead = _load_ahead(args, start, item, CONFIG)
    while start < args.steps:
        loaded = ahead
        ahead = _load_ahead(args, start + CONFIG.ahead, item, CONFIG)
        for offset in tl.static_range(CONFIG.ahead):
            states = _step(
                args, start + offset, item, first, loaded[offset * STREAMS : (offset + 1) * STREAMS], states, CONFIG
            )
        start += CONFIG.ahead
    for index in tl.static_range(len(states)):
        if CONFIG.buffers[STAGE.writes[CONFIG.held[index]].buffer].timing != "step":
            places.store(args, args.steps - 1, item, states[index], STAGE.writes[CONFIG.held[index]], CONFIG)
