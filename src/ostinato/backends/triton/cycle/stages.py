"""The scan of any cycle. A team of blocks takes a tile of sequences through all steps, a stage at a time.

Item i of each stage is block `i % team`'s. Stages meet in global memory, and `plan.py` works out where blocks must wait
for each other. Such a wait is an empty counted message of `persistent/exchange.py`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ostinato.backends.triton.cycle import places
from ostinato.backends.triton.language import Fields, Value, Values
from ostinato.backends.triton.persistent import exchange
from ostinato.backends.triton.tiles import product
from ostinato.backends.triton.tiles.block import TileIndex


class Part(NamedTuple):
    """What a launch runs. Only the interpreter, whose blocks run one after another, needs more than one."""

    first_step: int
    stop_step: int
    first_stage: int
    stop_stage: int


@triton.jit
def _block_of(args: Fields, item: Value, STAGE: tl.constexpr) -> Value:
    block = (item // STAGE.tile.blocks).to(tl.int64)
    return args.matrices[STAGE.multiply.matrix] + block * (STAGE.multiply.width * STAGE.multiply.depth)


@triton.jit
def _resident_weights(args: Fields, rank: Value, STAGE: tl.constexpr) -> Values:
    weights = (rank,)  # a stand-in
    if STAGE.is_resident:
        item = tl.minimum(rank, STAGE.items - 1)
        weights = product.load_by_result(_block_of(args, item, STAGE), item % STAGE.tile.blocks, STAGE)
    return weights


@triton.jit
def _multiply(
    args: Fields, step: Value, first: Value, item: Value, weights: Values, STAGE: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    MULTIPLY: tl.constexpr = STAGE.multiply
    sequence, block, chunk = (
        first + tl.arange(0, CONFIG.rows)[:, None],
        item // STAGE.tile.blocks,
        item % STAGE.tile.blocks,
    )
    rows, has_row = (
        places.rows_of(args, step, sequence, MULTIPLY.operand, CONFIG) + block * MULTIPLY.depth,
        sequence < args.batch,
    )
    if STAGE.is_resident:
        sums = product.no_sums(STAGE)
        for piece in tl.static_range(len(weights)):
            operand = product.operand_piece(rows, has_row, piece * STAGE.piece_depth, STAGE.operand, STAGE)
            sums = product.add_product(sums, weights[piece], operand, STAGE)
    else:
        sums = product.streamed_sums(_block_of(args, item, STAGE), chunk, rows, has_row, False, STAGE)
    if STAGE.tile.splits > 1:
        sums = tl.sum(sums, 0)
    result = tl.arange(0, STAGE.padded_gates * STAGE.tile.units)[None, :]
    gate, unit = result // STAGE.tile.units, chunk * STAGE.tile.units + result % STAGE.tile.units
    address = places.rows_of(args, step, sequence, MULTIPLY.result, CONFIG) + (
        block * MULTIPLY.width + gate * STAGE.width + unit
    )
    tl.store(address, tl.trans(sums), has_row & (gate < STAGE.gates) & (unit < STAGE.width))


@triton.jit
def _pointwise(
    args: Fields, step: Value, first: Value, number: Value, STAGE: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    stop = tl.minimum(first + CONFIG.rows, args.batch)
    item = places.item_at(first, number // STAGE.chunks * STAGE.lines, number % STAGE.chunks, stop, STAGE)
    read = ()
    for index in tl.static_range(STAGE.read_count):
        read += (places.load(args, step, item, STAGE.reads[index], CONFIG),)
    results = places.evaluate(read, item, STAGE, CONFIG)
    for index in tl.static_range(len(results)):
        places.store(args, step, item, results[index], STAGE.writes[index], CONFIG)


@triton.jit
def _run_stage(
    args: Fields, step: Value, first: Value, rank: Value, weights: Values, STAGE: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    item = rank
    while item < STAGE.items:
        if STAGE.is_product:
            _multiply(args, step, first, item, weights, STAGE, CONFIG)
        else:
            _pointwise(args, step, first, item, STAGE, CONFIG)
        item += CONFIG.producers


@triton.jit
def stages_scan(args: Fields, part: Part, CONFIG: tl.constexpr) -> None:
    team, rank = tl.program_id(0) // CONFIG.producers, tl.program_id(0) % CONFIG.producers
    weights = ()
    for index in tl.static_range(CONFIG.stage_count):
        weights += (_resident_weights(args, rank, CONFIG.stages[index]),)
    where, waits, first = TileIndex(0, 0, 0, rank, team), 0, team * CONFIG.rows
    while first < args.batch:
        step = part.first_step
        while step < part.stop_step:
            for index in tl.static_range(CONFIG.stage_count):
                if CONFIG.platform == "interpreter":
                    if (part.first_stage <= index) & (index < part.stop_stage):
                        _run_stage(args, step, first, rank, weights[index], CONFIG.stages[index], CONFIG)
                else:
                    if CONFIG.waits[index] == "team":
                        exchange.finish_message(args.counters, where, CONFIG)
                        exchange.await_message(args.counters, where, waits, CONFIG)
                        waits += 1
                    elif CONFIG.waits[index] == "block":
                        tl.debug_barrier()
                    _run_stage(args, step, first, rank, weights[index], CONFIG.stages[index], CONFIG)
            step += 1
        first += tl.num_programs(0) // CONFIG.producers * CONFIG.rows
