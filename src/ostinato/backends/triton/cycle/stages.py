"""The scan of any cycle. A team of blocks takes a tile of sequences through all steps, a stage at a time.

The blocks take each stage's items in turn. Stages meet in global memory, and `hazards.py` works out where blocks must
wait for each other. Such a wait is an empty counted message of `persistent/exchange.py`.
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
def _weights_of(args: Fields, item: Value, STAGE: tl.constexpr) -> Values:
    return product.load_by_result(_block_of(args, item, STAGE), item % STAGE.tile.blocks, STAGE)


@triton.jit
def _resident_weights(args: Fields, rank: Value, STAGE: tl.constexpr) -> Values:
    weights = (rank,)  # a stand-in
    if STAGE.weights_are == "resident":
        weights = _weights_of(args, tl.minimum(rank, STAGE.items - 1), STAGE)
    return weights


@triton.jit
def _held_sums(weights: Values, rows: Value, has_row: Value, STAGE: tl.constexpr) -> Value:
    """Each product has a barrier, and no load moves across one."""
    AT_ONCE: tl.constexpr = len(weights) if STAGE.operands_at_once else 1
    sums = product.no_sums(STAGE)
    for start in tl.static_range(0, len(weights), AT_ONCE):
        operands = ()
        for piece in tl.static_range(start, start + AT_ONCE):
            operands += (product.operand_piece(rows, has_row, piece * STAGE.piece_depth, STAGE.operand, STAGE),)
        for offset in tl.static_range(AT_ONCE):
            sums = product.add_product(sums, weights[start + offset], operands[offset], STAGE)
    return sums


@triton.jit
def _multiply(
    args: Fields, step: Value, first: Value, item: Value, weights: Values, STAGE: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    MULTIPLY: tl.constexpr = STAGE.multiply
    sequence = first + tl.arange(0, STAGE.tile.rows)[:, None]
    block, chunk = item // STAGE.tile.blocks, item % STAGE.tile.blocks
    rows = places.rows_of(args, step, sequence, MULTIPLY.operand, CONFIG) + block * MULTIPLY.depth
    has_row = sequence < tl.minimum(first + CONFIG.rows, args.batch)
    if STAGE.weights_are == "streamed":
        sums = product.streamed_sums(_block_of(args, item, STAGE), chunk, rows, has_row, False, STAGE)
    else:
        sums = _held_sums(weights, rows, has_row, STAGE)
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
def _wait(args: Fields, where: TileIndex, number: Value, WAIT: tl.constexpr, CONFIG: tl.constexpr) -> None:
    if WAIT == "team":
        exchange.await_message(args.counters, where, number, CONFIG)
    elif WAIT == "block":
        tl.debug_barrier()


@triton.jit
def _run_stage(
    args: Fields,
    step: Value,
    first: Value,
    where: TileIndex,
    waits: Value,
    weights: Values,
    WAIT: tl.constexpr,
    STAGE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    item = tl.program_id(0) % CONFIG.producers
    if CONFIG.fetches:  # a zero that hides the addresses from hoisting, which would spill them
        item, first = item + (step >> 31), first + (step >> 31)
    if STAGE.first_rank > 0:
        item = (item + (CONFIG.producers - STAGE.first_rank)) % CONFIG.producers
    if WAIT == "team":
        exchange.finish_message(args.counters, where, CONFIG)
    if STAGE.weights_are == "fetched":
        if item < STAGE.items:
            fetched = _weights_of(args, item, STAGE)
            _wait(args, where, waits, WAIT, CONFIG)
            _multiply(args, step, first, item, fetched, STAGE, CONFIG)
        else:
            _wait(args, where, waits, WAIT, CONFIG)
    else:
        _wait(args, where, waits, WAIT, CONFIG)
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
                        _run_stage(args, step, first, where, waits, weights[index], "", CONFIG.stages[index], CONFIG)
                else:
                    _run_stage(
                        args,
                        step,
                        first,
                        where,
                        waits,
                        weights[index],
                        CONFIG.waits[index],
                        CONFIG.stages[index],
                        CONFIG,
                    )
                    if CONFIG.waits[index] == "team":
                        waits += 1
            step += 1
        first += tl.num_programs(0) // CONFIG.producers * CONFIG.rows
