"""The role that brings an operand from global memory: other blocks' results, or x where its product is fused."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ostinato.backends.triton.language import Fields, Value, Values, prefetch, ptx
from ostinato.backends.triton.mma import smem
from ostinato.backends.triton.mma.block import Block, Item, after, request_item
from ostinato.backends.triton.mma.exchange import poll, polled_words, posted_operand, store_untagged
from ostinato.backends.triton.mma.lanes import hold, release, tile_indices
from ostinato.backends.triton.mma.operand import encode, store_locally
from ostinato.backends.triton.step.places import nearest_row, settle_place


@gluon.jit
def feed_operands(buffers: Fields, block: Block, products: Value, GEOMETRY: gl.constexpr) -> None:
    zero = gl.to_tensor(0)
    item = Item(zero, zero)
    while item.step < products:
        posted = posted_operand(buffers.operands, block, item, GEOMETRY)
        operand, freed = smem.fed_operand_of(item, block, GEOMETRY)
        for round in gl.static_range(GEOMETRY.polling_rounds):
            starts = polled_words(round, GEOMETRY)
            vectors = poll([posted + start for start in starts], item.step)
            if round == 0:
                # A new barrier counts as just past this phase.
                ptx.await_phase(freed, operand.parity ^ 1, GEOMETRY.suspends_in_wait)
            store_untagged([operand.address + start.to(gl.int32) * 4 for start in starts], vectors)
        ptx.arrive_as_warp(operand.barrier)
        item = after(item, block, zero, 1)


@gluon.jit
def _load_input(args: Fields, block: Block, item: Item, CONFIG: gl.constexpr) -> Values:
    STAGE: gl.constexpr = CONFIG.stage
    PRODUCT: gl.constexpr = CONFIG.geometry.input_product
    PER_LANE: gl.constexpr = PRODUCT.chunk_width // 16
    request = request_item(args, block, item, tile_indices(PER_LANE)[0], CONFIG)
    place = settle_place(args, block.direction, request, STAGE)
    row = args.x + place.row.to(gl.int64) * STAGE.input_size
    later_row = args.x + nearest_row(args, place.row + block.rows_ahead).to(gl.int64) * STAGE.input_size
    chunks = ()
    for chunk in gl.static_range(PRODUCT.chunks):
        columns = chunk * PRODUCT.chunk_width + tile_indices(PER_LANE)[1]
        chunks += (gl.load(row + columns, place.active & (columns < STAGE.input_size), 0),)
        prefetch(later_row + gl.minimum(columns, STAGE.input_size - 1), PER_LANE)
    return hold(chunks)


@gluon.jit
def feed_inputs(args: Fields, block: Block, CONFIG: gl.constexpr) -> None:
    PRODUCT: gl.constexpr = CONFIG.geometry.input_product
    zero = gl.to_tensor(0)
    item = Item(zero, zero)
    loaded = _load_input(args, block, item, CONFIG)
    while item.step < block.steps:
        operand, freed = smem.fed_operand_of(item, block, CONFIG.geometry)
        encoded = encode(release(loaded, CONFIG.stage.dtype), False, CONFIG.is_guarded, CONFIG.format, PRODUCT)
        item = after(item, block, zero, 1)
        loaded = _load_input(args, block, item, CONFIG)
        ptx.await_phase(freed, operand.parity ^ 1, CONFIG.geometry.suspends_in_wait)
        store_locally(operand.address, encoded, CONFIG.format, PRODUCT)
        ptx.arrive_as_warp(operand.barrier)
