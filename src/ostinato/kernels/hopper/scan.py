"""The Hopper scan, for both passes.

A team of blocks holds one direction's weights and some tiles of up to eight sequences. An item is one step of one
tile. The warps of a block have roles, which pass items on through buffers in shared memory:

    feeder ──operand──> product ──inbox──> cell ──operand──> the products of this block, its cluster or its team

Each role takes the tiles in turn, so one tile's exchange passes while others are multiplied and run through the cell.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ostinato.kernels import ptx
from ostinato.kernels.ahead import await_earlier_kernels
from ostinato.kernels.hopper.block import (
    Block,
    Item,
    after,
    await_full,
    await_mail,
    fed_operand_of,
    inbox_of,
    input_inbox_of,
    operand_of,
    set_up,
)
from ostinato.kernels.hopper.cell import run_cell
from ostinato.kernels.hopper.fallback import needs_guard
from ostinato.kernels.hopper.feeder import feed_inputs, feed_operands
from ostinato.kernels.hopper.product import has_results, load_resident, multiply, report_scales, with_early_overflow
from ostinato.kernels.hopper.roster import enrol
from ostinato.kernels.launch import block_barrier
from ostinato.kernels.sweeps.places import own_span, rows_in_steps
from ostinato.kernels.sweeps.ragged import span_until
from ostinato.kernels.values import Fields, Value, Values
from ostinato.sequences import Span


@gluon.jit
def _multiply_items(resident: Values, input_weights: Values, block: Block, products: Value, PART: gl.constexpr) -> None:
    GEOMETRY: gl.constexpr = PART.geometry
    PRODUCT: gl.constexpr = GEOMETRY.product
    zero = gl.to_tensor(0)
    item = Item(zero, zero)
    while item.step < products:
        inbox, operand = inbox_of(item, GEOMETRY), operand_of(item, GEOMETRY)
        if GEOMETRY.has_feeder:
            fed, freed = fed_operand_of(item, block, GEOMETRY)
        if PART.stage.input_size:
            input_inbox = input_inbox_of(item, GEOMETRY)
            await_full(fed)
            multiply(input_weights, fed.address, input_inbox, 0, 8, PART.format, GEOMETRY.input_product)
            if PART.is_guarded:
                report_scales(fed.address, input_inbox, 0, GEOMETRY.input_product)
            ptx.arrive_as_warp(freed)
        weights = with_early_overflow(resident, PRODUCT)
        if GEOMETRY.gather == "global":
            operand = fed
            await_full(operand)
        elif GEOMETRY.gather == "cluster":
            await_mail(operand, block.tile_rows * (GEOMETRY.gathered_bytes // 8), ptx.thread_index() == 0)
        else:
            await_full(operand)
        if PART.is_guarded and GEOMETRY.gather != "cluster":  # there the cell reads the scales itself
            report_scales(operand.address, inbox.address, inbox.barrier, PRODUCT)
        multiply(weights, operand.address, inbox.address, inbox.barrier, block.tile_rows, PART.format, PRODUCT)
        if PRODUCT.reducers == 1:
            ptx.arrive_as_warp(inbox.barrier)
        if GEOMETRY.gather == "global":
            ptx.arrive_as_warp(freed)
        item = after(item, block, zero, 1)


@gluon.jit
def _run_products(link: Fields, block: Block, products: Value, PART: gl.constexpr) -> None:
    GEOMETRY: gl.constexpr = PART.geometry
    PRODUCT: gl.constexpr = GEOMETRY.product
    resident = load_resident(link.weights, block.index, block.direction, PART.matrix, PRODUCT)
    input_weights = resident
    if PART.stage.input_size:
        input_weights = load_resident(
            link.weights, block.index, block.direction, PART.input_matrix, GEOMETRY.input_product
        )
    if PRODUCT.reducers > 1 and not GEOMETRY.has_feeder:
        # Nobody waits for a warp without results, so it must not wait either: it could miss a barrier's phase.
        products = gl.where(has_results(PRODUCT), products, 0)
    if PRODUCT.scaled and needs_guard(link, block.direction, PART):
        _multiply_items(resident, input_weights, block, products, PART.guarded)
    else:
        _multiply_items(resident, input_weights, block, products, PART)


@gluon.jit
def _scan_stage(args: Fields, link: Fields, spread: Fields, launched: Span, index: Value, PART: gl.constexpr) -> None:
    GEOMETRY: gl.constexpr = PART.geometry
    set_up(spread.tiles, spread.tile_rows, GEOMETRY)
    await_earlier_kernels()
    direction = gl.program_id(2) + spread.first_direction
    rows_ahead = rows_in_steps(args, direction, spread.steps_ahead, PART.stage)
    span = own_span(args, direction, launched, PART.stage)
    if PART.stage.ends_early:
        span = span_until(args, direction, enrol(args, spread, link.order, GEOMETRY), PART.stage)
    block = Block(
        index, gl.program_id(1), direction, spread.tiles, spread.tile_rows, rows_ahead, span.first, span.steps
    )
    products = span.steps + PART.trailing_products
    warpgroup = ptx.warp_index() // 4
    if warpgroup < 2:
        ptx.set_registers(GEOMETRY.registers.product)
        _run_products(link, block, products, PART)
    elif warpgroup < 2 + GEOMETRY.cell_groups:
        ptx.set_registers(GEOMETRY.registers.cell)
        run_cell(args, link, block, (warpgroup - 2) % GEOMETRY.cell_groups, launched.first > 0, PART)
    else:
        ptx.set_registers(GEOMETRY.registers.last)
        if GEOMETRY.gather == "global":
            feed_operands(link, block, products, GEOMETRY)
        elif PART.stage.input_size:
            if GEOMETRY.product.scaled and needs_guard(link, direction, PART):
                feed_inputs(args, block, PART.guarded)
            else:
                feed_inputs(args, block, PART)


@gluon.jit
def hopper_scan(arguments: Fields, links: Fields, spread: Fields, span: Span, PARTS: gl.constexpr) -> None:
    """The grid is (block, team, direction). With two stages, the first blocks run one and the rest the other."""
    FIRST: gl.constexpr = PARTS.parts[0]
    memory = gl.allocate_shared_memory(gl.int32, (PARTS.shared_kilobytes, 256), gl.SwizzledSharedLayout(1, 1, 1, [0]))
    memory.index(0).store(gl.zeros((256,), gl.int32, gl.BlockedLayout([1], [32], [16], [0])))  # keeps the allocation
    block_barrier()
    if PARTS.count == 1 or gl.program_id(0) < FIRST.geometry.blocks:
        _scan_stage(arguments[0], links[0], spread, span, gl.program_id(0), FIRST)
    else:
        _scan_stage(arguments[1], links[1], spread, span, gl.program_id(0) - FIRST.geometry.blocks, PARTS.parts[1])
