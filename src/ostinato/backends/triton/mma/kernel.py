"""The Hopper scan, for both passes.

A team of blocks holds one direction's weights and some tiles of up to eight sequences. An item is one step of one
tile. The warps of a block have roles, which pass items on through buffers in shared memory:

    feeder ──operand──> product ──inbox──> cell ──operand──> the products of this block, its cluster or its team

Each role takes the tiles in turn, so one tile's exchange passes while others are multiplied and run through the cell.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ostinato.backends.triton.language import ptx
from ostinato.backends.triton.language.pdl import await_earlier_kernels
from ostinato.backends.triton.language.values import Fields, Value, Values
from ostinato.backends.triton.mma.block import (
    Block,
    Item,
    after,
    await_cluster_bytes,
    await_full,
    fed_operand_of,
    inbox_of,
    input_inbox_of,
    operand_of,
    set_up,
)
from ostinato.backends.triton.mma.cell import run_cell
from ostinato.backends.triton.mma.fallback import needs_guard
from ostinato.backends.triton.mma.feeder import feed_inputs, feed_operands
from ostinato.backends.triton.mma.product import (
    has_results,
    load_resident,
    multiply,
    report_scales,
    with_early_overflow,
)
from ostinato.backends.triton.mma.sequence_order import load_sequence_order
from ostinato.backends.triton.runtime.launch import block_barrier
from ostinato.backends.triton.step.places import own_span, rows_in_steps
from ostinato.backends.triton.step.ragged import span_until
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
        inbox, operand = inbox_of(item, GEOMETRY), operand_of(item, GEOMETRY)
        if GEOMETRY.has_feeder:
            fed, freed = fed_operand_of(item, block, GEOMETRY)
        if CONFIG.stage.input_size:
            input_inbox = input_inbox_of(item, GEOMETRY)
            await_full(fed)
            multiply(input_weights, fed.address, input_inbox, 0, 8, CONFIG.format, GEOMETRY.input_product)
            if CONFIG.is_guarded:
                report_scales(fed.address, input_inbox, 0, GEOMETRY.input_product)
            ptx.arrive_as_warp(freed)
        weights = with_early_overflow(resident, PRODUCT)
        if GEOMETRY.gather == "global":
            operand = fed
            await_full(operand)
        elif GEOMETRY.gather == "cluster":
            await_cluster_bytes(operand, block.tile_rows * (GEOMETRY.gathered_bytes // 8), ptx.thread_index() == 0)
        else:
            await_full(operand)
        if CONFIG.is_guarded and GEOMETRY.gather != "cluster":  # there the cell reads the scales itself
            report_scales(operand.address, inbox.address, inbox.barrier, PRODUCT)
        multiply(weights, operand.address, inbox.address, inbox.barrier, block.tile_rows, CONFIG.format, PRODUCT)
        if PRODUCT.reducers == 1:
            ptx.arrive_as_warp(inbox.barrier)
        if GEOMETRY.gather == "global":
            ptx.arrive_as_warp(freed)
        item = after(item, block, zero, 1)


@gluon.jit
def _run_products(buffers: Fields, block: Block, products: Value, CONFIG: gl.constexpr) -> None:
    GEOMETRY: gl.constexpr = CONFIG.geometry
    PRODUCT: gl.constexpr = GEOMETRY.product
    resident = load_resident(buffers.weights, block.index, block.direction, CONFIG.matrix, PRODUCT)
    input_weights = resident
    if CONFIG.stage.input_size:
        input_weights = load_resident(
            buffers.weights, block.index, block.direction, CONFIG.input_matrix, GEOMETRY.input_product
        )
    if PRODUCT.reducers > 1 and not GEOMETRY.has_feeder:
        # Nobody waits for a warp without results, so it must not wait either: it could miss a barrier's phase.
        products = gl.where(has_results(PRODUCT), products, 0)
    if PRODUCT.scaled and needs_guard(buffers, block.direction, CONFIG):
        _multiply_items(resident, input_weights, block, products, CONFIG.guarded)
    else:
        _multiply_items(resident, input_weights, block, products, CONFIG)


@gluon.jit
def _scan_stage(
    args: Fields, buffers: Fields, tiling: Fields, launched: Span, index: Value, CONFIG: gl.constexpr
) -> None:
    GEOMETRY: gl.constexpr = CONFIG.geometry
    set_up(tiling.tiles, tiling.tile_rows, GEOMETRY)
    await_earlier_kernels()
    direction = gl.program_id(2) + tiling.first_direction
    rows_ahead = rows_in_steps(args, direction, tiling.steps_ahead, CONFIG.stage)
    span = own_span(args, direction, launched, CONFIG.stage)
    if CONFIG.stage.ends_early:
        span = span_until(args, direction, load_sequence_order(args, tiling, buffers.order, GEOMETRY), CONFIG.stage)
    block = Block(
        index, gl.program_id(1), direction, tiling.tiles, tiling.tile_rows, rows_ahead, span.first, span.steps
    )
    products = span.steps + CONFIG.trailing_products
    warpgroup = ptx.warp_index() // 4
    if warpgroup < 2:
        ptx.set_registers(GEOMETRY.registers.product)
        _run_products(buffers, block, products, CONFIG)
    elif warpgroup < 2 + GEOMETRY.cell_groups:
        ptx.set_registers(GEOMETRY.registers.cell)
        run_cell(args, buffers, block, (warpgroup - 2) % GEOMETRY.cell_groups, launched.first > 0, CONFIG)
    else:
        ptx.set_registers(GEOMETRY.registers.last)
        if GEOMETRY.gather == "global":
            feed_operands(buffers, block, products, GEOMETRY)
        elif CONFIG.stage.input_size:
            if GEOMETRY.product.scaled and needs_guard(buffers, direction, CONFIG):
                feed_inputs(args, block, CONFIG.guarded)
            else:
                feed_inputs(args, block, CONFIG)


@gluon.jit
def mma_scan(arguments: Fields, all_buffers: Fields, tiling: Fields, span: Span, LAUNCH: gl.constexpr) -> None:
    """The grid is (block, team, direction). With two stages, the first blocks run one and the rest the other."""
    FIRST: gl.constexpr = LAUNCH.configs[0]
    memory = gl.allocate_shared_memory(gl.int32, (LAUNCH.shared_kilobytes, 256), gl.SwizzledSharedLayout(1, 1, 1, [0]))
    memory.index(0).store(gl.zeros((256,), gl.int32, gl.BlockedLayout([1], [32], [16], [0])))  # keeps the allocation
    block_barrier()
    if LAUNCH.count == 1 or gl.program_id(0) < FIRST.geometry.blocks:
        _scan_stage(arguments[0], all_buffers[0], tiling, span, gl.program_id(0), FIRST)
    else:
        _scan_stage(
            arguments[1], all_buffers[1], tiling, span, gl.program_id(0) - FIRST.geometry.blocks, LAUNCH.configs[1]
        )
