"""The mma scan, for both passes.

A team of blocks holds one direction's weights and some tiles of up to eight sequences. An item is one step of one
tile. The warps of a block have roles, which pass items on through buffers in shared memory:

    feeder ──operand──> product ──inbox──> cell ──operand──> the products of this block, its cluster or its team

Each role takes the tiles in turn, so one tile's exchange passes while others are multiplied and run through the cell.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ostinato.backends.triton.language import Fields, Value, Values, block_barrier, pdl, ptx
from ostinato.backends.triton.mma import cell, fallback, feeder, product, smem
from ostinato.backends.triton.mma.block import Block, Item, after, load_sequence_order
from ostinato.backends.triton.step import places, ragged
from ostinato.spec.sequences import Span


@gluon.jit
def _multiply_items(
    resident: Values, input_weights: Values, block: Block, products: Value, CONFIG: gl.constexpr
) -> None:
    GEOMETRY: gl.constexpr = CONFIG.geometry
    PRODUCT: gl.constexpr = GEOMETRY.product
    zero = gl.to_tensor(0)
    item = Item(zero, zero)
    while item.step < products:
        inbox, operand = smem.inbox_of(item, GEOMETRY), smem.operand_of(item, GEOMETRY)
        if GEOMETRY.fed_product is not None:
            fed, freed = smem.fed_operand_of(item, block, GEOMETRY)
        if CONFIG.stage.input_size:
            input_inbox = smem.input_inbox_of(item, GEOMETRY)
            smem.await_full(fed, GEOMETRY)
            product.multiply(input_weights, fed.address, input_inbox, 0, 8, CONFIG.of_input)
            if CONFIG.is_guarded:
                product.report_scales(fed.address, input_inbox, 0, GEOMETRY.input_product)
            ptx.arrive_as_warp(freed)
        weights = product.with_early_overflow(resident, PRODUCT)
        if GEOMETRY.gather == "global":
            operand = fed
        if GEOMETRY.gather == "cluster":
            smem.await_cluster_bytes(operand, block.tile_rows * (GEOMETRY.gathered_bytes // 8), ptx.thread_index() == 0)
        else:
            smem.await_full(operand, GEOMETRY)
        if CONFIG.is_guarded and GEOMETRY.gather != "cluster":  # there the cell reads the scales itself
            product.report_scales(operand.address, inbox.address, inbox.barrier, PRODUCT)
        product.multiply(weights, operand.address, inbox.address, inbox.barrier, block.tile_rows, CONFIG)
        if PRODUCT.reducers == 1:
            ptx.arrive_as_warp(inbox.barrier)
        if GEOMETRY.gather == "global":
            ptx.arrive_as_warp(freed)
        item = after(item, block, zero, 1)


@gluon.jit
def _run_products(buffers: Fields, block: Block, products: Value, CONFIG: gl.constexpr) -> None:
    GEOMETRY: gl.constexpr = CONFIG.geometry
    PRODUCT: gl.constexpr = GEOMETRY.product
    resident = product.load_resident(buffers.weights, block.index, block.direction, CONFIG)
    input_weights = resident
    if CONFIG.stage.input_size:
        input_weights = product.load_resident(buffers.weights, block.index, block.direction, CONFIG.of_input)
    if PRODUCT.reducers > 1 and GEOMETRY.fed_product is None:
        # Nobody waits for a warp without results, so it must not wait either: it could miss a barrier's phase.
        products = gl.where(product.has_results(PRODUCT), products, 0)
    if PRODUCT.scaled and fallback.needs_guard(buffers, block.direction, CONFIG):
        _multiply_items(resident, input_weights, block, products, CONFIG.guarded)
    else:
        _multiply_items(resident, input_weights, block, products, CONFIG)


@gluon.jit
def _scan_stage(
    args: Fields, buffers: Fields, tiling: Fields, launched: Span, index: Value, CONFIG: gl.constexpr
) -> None:
    GEOMETRY: gl.constexpr = CONFIG.geometry
    smem.set_up(tiling.tiles, tiling.tile_rows, GEOMETRY)
    if CONFIG.starts_early:
        pdl.await_earlier_kernels()
    direction = gl.program_id(2) + tiling.first_direction
    rows_ahead = places.rows_in_steps(args, direction, tiling.steps_ahead, CONFIG.stage)
    span = places.own_span(args, direction, launched, CONFIG.stage)
    if CONFIG.stage.ends_early:
        longest = load_sequence_order(args, tiling, buffers.order, GEOMETRY)
        span = ragged.span_until(args, direction, longest, CONFIG.stage)
    block = Block(index, gl.program_id(1), direction, tiling.tiles, tiling.tile_rows, rows_ahead, *span)
    products = span.steps + CONFIG.trailing_products
    warpgroup = ptx.warp_index() // 4
    if warpgroup < 2:
        ptx.set_registers(GEOMETRY.registers.product)
        _run_products(buffers, block, products, CONFIG)
    elif warpgroup < 2 + GEOMETRY.cell_groups:
        ptx.set_registers(GEOMETRY.registers.cell)
        group = (warpgroup - 2) % GEOMETRY.cell_groups
        cell.run_cell(args, buffers, block, group, launched.first > 0 if CONFIG.stage.stacked else False, CONFIG)
    else:
        ptx.set_registers(GEOMETRY.registers.last)
        if GEOMETRY.gather == "global":
            feeder.feed_operands(buffers, block, products, GEOMETRY)
        elif CONFIG.stage.input_size:
            if GEOMETRY.product.scaled and fallback.needs_guard(buffers, direction, CONFIG):
                feeder.feed_inputs(args, block, CONFIG.guarded)
            else:
                feeder.feed_inputs(args, block, CONFIG)


@gluon.jit
def mma_scan(arguments: Fields, all_buffers: Fields, tiling: Fields, span: Span, LAUNCH: gl.constexpr) -> None:
    """The grid is (block, team, direction). With two stages, the first blocks run one and the rest the other."""
    FIRST: gl.constexpr = LAUNCH.configs[0]
    memory = gl.allocate_shared_memory(gl.int32, (LAUNCH.shared_kilobytes, 256), gl.SwizzledSharedLayout(1, 1, 1, [0]))
    memory.index(0).store(gl.zeros((256,), gl.int32, gl.BlockedLayout([1], [32], [16], [0])))  # keeps the allocation
    block_barrier()
    if FIRST.stage.closes or gl.program_id(0) < FIRST.geometry.blocks:
        _scan_stage(arguments[0], all_buffers[0], tiling, span, gl.program_id(0), FIRST)
    else:
        index = gl.program_id(0) - FIRST.geometry.blocks
        _scan_stage(arguments[1], all_buffers[1], tiling, span, index, LAUNCH.configs[1])
