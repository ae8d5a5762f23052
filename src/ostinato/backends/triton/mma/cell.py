"""The role that runs the cell: from an item's products to its results in memory and the next operand."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ostinato.backends.triton.language import Fields, Value, Values, prefetch, ptx
from ostinato.backends.triton.mma import exchange, fallback, lanes, smem
from ostinato.backends.triton.mma.block import Block, Item, after, request_item, sequence_of, span_of, tile_memory
from ostinato.backends.triton.mma.operand import encode, scale_offset, store_locally
from ostinato.backends.triton.mma.product import read_inbox, reported_scale
from ostinato.backends.triton.step import backward, places, ragged, reduction


@gluon.jit
def _publish(buffers: Fields, block: Block, item: Item, gates: Values, units: Value, CONFIG: gl.constexpr) -> None:
    """Hand on this block's part of the operand that `item` multiplies."""
    GEOMETRY: gl.constexpr = CONFIG.geometry
    PRODUCT: gl.constexpr = CONFIG.reader.product
    if CONFIG.has_idle_lanes:
        gates = [gl.where(units < CONFIG.stage.width, values, 0.0) for values in gates]
    encoded = encode(gates, GEOMETRY.gather == "global", CONFIG.is_guarded, CONFIG.format, PRODUCT)
    operand = smem.operand_of(item, GEOMETRY)
    if GEOMETRY.gather == "global":
        first_chunk = block.index // PRODUCT.reducers * len(gates)
        posted = exchange.posted_operand(buffers.published, block, item, CONFIG.reader)
        chunks = posted + first_chunk * (PRODUCT.chunk_bytes // 4)
        exchange.post(chunks, encoded, item.step, CONFIG.format, PRODUCT)
    elif GEOMETRY.gather == "cluster":
        # Nobody waits for the last output, and a message must not reach a block that has ended.
        is_awaited = (lanes.own_row() < block.tile_rows) & (item.step < block.steps)
        exchange.send_to_cluster(operand, encoded, is_awaited, CONFIG)
    else:
        store_locally(operand.address, encoded, CONFIG.format, PRODUCT)
        ptx.arrive_as_warp(operand.barrier)
    if CONFIG.is_guarded:
        fallback.copy_operand(buffers, block, item, gates, PRODUCT)


@gluon.jit
def _await_inbox(block: Block, item: Item, levels: Values, CONFIG: gl.constexpr) -> Values:
    """Returns the inverse scales of the item's operands, and whether they call for `mend_inboxes`."""
    GEOMETRY: gl.constexpr = CONFIG.geometry
    PRODUCT: gl.constexpr = GEOMETRY.product
    inbox, scales, is_alarmed = smem.inbox_of(item, GEOMETRY), levels, False
    if CONFIG.is_guarded and GEOMETRY.gather == "cluster":  # this much is done while the product runs
        operand = smem.operand_of(item, GEOMETRY)
        chunk = operand.address + gl.minimum(lanes.row_lane(), PRODUCT.chunks - 1) * PRODUCT.chunk_bytes
        smem.await_full(operand, GEOMETRY)
        scales = ptx.load_shared(chunk + scale_offset(PRODUCT), 1, gl.int32)
        is_alarmed = fallback.is_alarming(scales[0], levels[0])
    if PRODUCT.reducers == 1:
        smem.await_full(inbox, GEOMETRY)
    else:
        count = block.tile_rows * (4 * PRODUCT.sources * PRODUCT.gates * PRODUCT.units)
        scales_bytes = 32 * PRODUCT.reducers * CONFIG.is_guarded
        smem.await_cluster_bytes(inbox, count + scales_bytes, ptx.thread_index() % 128 == 0)
    if CONFIG.is_guarded and GEOMETRY.gather != "cluster":
        scales = (reported_scale(inbox.address, PRODUCT),)
        is_alarmed = fallback.is_alarming(scales[0], levels[0])
    if CONFIG.is_guarded and GEOMETRY.input_product is not None:
        scales += (reported_scale(smem.input_inbox_of(item, GEOMETRY), GEOMETRY.input_product),)
        is_alarmed |= fallback.is_alarming(scales[1], levels[1])
    return scales, is_alarmed


@gluon.jit
def _load_sources(args: Fields, block: Block, place: places.Place, units: Value, CONFIG: gl.constexpr) -> Values:
    """Start an item's loads, and bring a later step's into L2."""
    STAGE: gl.constexpr = CONFIG.stage
    loaded = places.load_step(args, block.direction, place, units, STAGE)
    later_row = places.nearest_row(args, place.row + block.rows_ahead)
    later = STAGE.step.sources(args, block.direction, later_row, gl.minimum(units, STAGE.width - 1), STAGE)
    for index in gl.static_range(len(later)):
        if later[index].shape[1] > 1:
            prefetch(later[index], CONFIG.geometry.lane_units)
        elif index >= len(later) - 1 or later[index - 1].shape[1] > 1:  # the first and last statistics
            prefetch(later[index], 1)
    return lanes.hold(loaded)


@gluon.jit
def _state_address(tile: Value, INDEX: gl.constexpr, GEOMETRY: gl.constexpr) -> Value:
    own = ptx.opaque(ptx.thread_index() % 128 * 4 * GEOMETRY.lane_units)
    return tile_memory(tile, GEOMETRY) + own + (32 + INDEX * 512 * GEOMETRY.lane_units)


@gluon.jit
def _park(tile: Value, states: Values, GEOMETRY: gl.constexpr) -> None:
    for index in gl.static_range(GEOMETRY.states):
        ptx.store_shared(_state_address(tile, index, GEOMETRY), lanes.to_lane_values(states[index]), True)


@gluon.jit
def _unpark(tile: Value, GEOMETRY: gl.constexpr) -> Values:
    STATES: gl.constexpr = range(GEOMETRY.states)
    return [lanes.load_tensor(_state_address(tile, at, GEOMETRY), GEOMETRY.lane_units) for at in gl.tuple(STATES)]


@gluon.jit
def _across(block: Block, item: Item, units: Value, CONFIG: gl.constexpr) -> Values:
    GEOMETRY: gl.constexpr = CONFIG.geometry
    is_real = reduction.real_units(lanes.tile_indices(GEOMETRY.lane_units)[0], units, CONFIG.stage)
    # Without idle lanes the mask is a constant, which the compiler drops.
    across = (is_real | (not CONFIG.has_idle_lanes),)
    if GEOMETRY.partials_bytes:
        memory = tile_memory(item.tile, GEOMETRY) + GEOMETRY.tile_partials_offset
        across += (memory, gl.to_tensor(GEOMETRY.partials_bytes), item.step, block.index, block.tile_rows)
    return across


@gluon.jit
def _scan_tiles(
    args: Fields, buffers: Fields, block: Block, group: Value, units: Value, unit_values: Values, CONFIG: gl.constexpr
) -> Values:
    STAGE: gl.constexpr = CONFIG.stage
    GEOMETRY: gl.constexpr = CONFIG.geometry
    PER_LANE: gl.constexpr = GEOMETRY.lane_units
    GROUPS: gl.constexpr = GEOMETRY.cell_groups
    direction, zero = block.direction, gl.to_tensor(0)

    levels = (zero,)
    if CONFIG.is_guarded:
        fallback.clear_copies(buffers, block, group, CONFIG)
        levels = (fallback.alarm_level(buffers, block, CONFIG.matrix, GEOMETRY),)
        if STAGE.input_size:
            levels += (fallback.alarm_level(buffers, block, CONFIG.of_input.matrix, GEOMETRY),)

    # Loads run ahead of their use: an item's sources by one item, and what locates them by two.
    item, rows = Item(zero, group), lanes.tile_indices(PER_LANE)[0]
    place = places.settle_place(args, direction, request_item(args, block, item, rows, CONFIG), STAGE)
    loaded = _load_sources(args, block, place, units, CONFIG)
    ahead = after(item, block, group, GROUPS)
    request = request_item(args, block, ahead, rows, CONFIG)

    for tile in range(group, block.tiles, GROUPS):
        sequence = sequence_of(args, block, tile, rows, CONFIG)
        states = places.enter(args, direction, sequence, units, STAGE)
        _park(tile, states, GEOMETRY)
        if STAGE.closes:
            operand = (places.zeros_over(sequence + units),) * STAGE.published_gates if STAGE.backward else states[:1]
            _publish(buffers, block, Item(zero, tile), operand, units, CONFIG)

    while item.step < block.steps:
        states = _unpark(item.tile, GEOMETRY)
        across = _across(block, item, units, CONFIG)
        if not STAGE.input_size:
            prepared = STAGE.step.prepare(lanes.release(loaded, STAGE.dtype), unit_values, across, STAGE)
            if CONFIG.is_guarded:
                ptx.compute_here(prepared[0] if STAGE.backward else prepared)
        next_place = places.settle_place(args, direction, request, STAGE)
        loaded = _load_sources(args, block, next_place, units, CONFIG)
        following, ahead = ahead, after(ahead, block, group, GROUPS)
        request = request_item(args, block, ahead, rows, CONFIG)

        scales, is_alarmed = _await_inbox(block, item, levels, CONFIG)
        if CONFIG.is_guarded and is_alarmed:
            fallback.mend_inboxes(args, buffers, block, item, scales, CONFIG)
            # Fetching these again leaves their registers to the fallback.
            states, loaded = _unpark(item.tile, GEOMETRY), _load_sources(args, block, next_place, units, CONFIG)
        products = read_inbox(smem.inbox_of(item, GEOMETRY).address, PER_LANE, GEOMETRY.product)
        if STAGE.input_size:
            inputs = read_inbox(smem.input_inbox_of(item, GEOMETRY), PER_LANE, GEOMETRY.input_product)
            prepared = STAGE.step.prepare(inputs, unit_values, across, STAGE)
        states, operand, results = STAGE.step.advance(args, prepared, products, states, place, across, STAGE)
        _publish(buffers, block, Item(item.step + STAGE.closes * 1, item.tile), operand, units, CONFIG)
        _park(item.tile, states, GEOMETRY)
        unit_values = STAGE.step.write(args, direction, place, units, results, unit_values, STAGE)
        item, place = following, next_place

    for tile in range(group, block.tiles, GROUPS):
        states = _unpark(tile, GEOMETRY)
        if CONFIG.trailing_products:
            last = Item(block.steps, tile)
            last_scales, is_last_alarmed = _await_inbox(block, last, levels, CONFIG)
            if CONFIG.is_guarded and is_last_alarmed:
                fallback.mend_inboxes(args, buffers, block, last, last_scales, CONFIG)
            last_product = read_inbox(smem.inbox_of(last, GEOMETRY).address, PER_LANE, GEOMETRY.product)[0]
            states = (states[0] + last_product,) + states[1:]
        sequence = sequence_of(args, block, tile, rows, CONFIG)
        places.leave(args, direction, sequence, units, states, STAGE)
        ragged.clear_skipped_steps(args, direction, span_of(block), sequence, units, unit_values, STAGE)
    return unit_values


@gluon.jit
def run_cell(args: Fields, buffers: Fields, block: Block, group: Value, continues: Value, CONFIG: gl.constexpr) -> None:
    STAGE: gl.constexpr = CONFIG.stage
    GEOMETRY: gl.constexpr = CONFIG.geometry
    rows, columns = lanes.tile_indices(GEOMETRY.lane_units)
    units = block.index * GEOMETRY.units + columns
    if GEOMETRY.units < 16 * GEOMETRY.lane_units:  # idle lanes go past the width
        units += (columns >= GEOMETRY.units).to(gl.int32) * (GEOMETRY.blocks * GEOMETRY.units)
    unit_values = STAGE.step.unit_values(args, block.direction, rows, units, STAGE)
    # Nobody waits for a warp without rows, so it must not wait either: it could miss a barrier's phase.
    if (ptx.warp_index() % 4 * 2 < block.tile_rows) & (group < block.tiles):
        if GEOMETRY.product.scaled and fallback.needs_guard(buffers, block.direction, CONFIG):
            unit_values = _scan_tiles(args, buffers, block, group, units, unit_values, CONFIG.guarded)
        else:
            unit_values = _scan_tiles(args, buffers, block, group, units, unit_values, CONFIG)
    if args.bias_sums is not None:
        part = (block.team * GEOMETRY.cell_groups + group) * 8 + rows
        backward.add_bias_sums(args, block.direction, part, units, unit_values, continues, STAGE)
