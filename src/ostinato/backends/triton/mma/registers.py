"""Sharing a block's registers among its roles. Their needs are fitted to the compiler's reports of spills."""

from dataclasses import replace

from ostinato.backends.problem import Problem
from ostinato.backends.triton.mma.geometry import ROW_LANES, Geometry, Registers
from ostinato.spec.sizes import rounded_up

# Counts are for one thread. Four threads, one from each warpgroup, share the total.
TOTAL_REGISTERS, MAX_REGISTERS = 512, 232
IDLE_REGISTERS = 24  # the fewest that a warpgroup can keep
STEP = 8  # a warpgroup asks for a multiple of this
FRAGMENT_REGISTERS = 4
# What the cell gives up where weights overflow. On an H200's whole GPU that saved 1-4%, but in a cluster it lost.
CELL_MARGIN = 16
# Beyond a product's needs. With little room the assembler runs its independent chains of mma one after another, which
# cost an H200 up to 6% of a step. A doubled cell needs room too: if it would keep less than CELL_ROOM, the product
# gets only FAIR_ROOM. A cell is not doubled if that leaves the product less than LEAST_ROOM.
LEAST_ROOM, FAIR_ROOM, ENOUGH_ROOM = 16, 24, 40
CELL_ROOM = 32


def with_registers(problem: Problem, stage: Geometry) -> Geometry:
    """The product takes what the others leave, and keeps in shared memory the weights that do not fit."""
    cell, last, working = _cell_needs(problem, stage), _feeder_needs(stage), _product_needs_besides_weights(stage)
    whole_product = FRAGMENT_REGISTERS * stage.product.fragments + working
    if stage.gather == "global" and 2 * whole_product + cell + last > TOTAL_REGISTERS:
        cell -= CELL_MARGIN
    doubles_cell = not stage.fed_product and 2 * (whole_product + LEAST_ROOM + cell) <= TOTAL_REGISTERS
    last = cell if doubles_cell else last
    product = min(MAX_REGISTERS, (TOTAL_REGISTERS - cell - last) // (2 * STEP) * STEP)
    spare = product - rounded_up(whole_product + ENOUGH_ROOM, STEP)
    if doubles_cell and spare < CELL_ROOM:
        spare += ENOUGH_ROOM - FAIR_ROOM
    if spare > 0:
        product, cell, last = product - spare, min(MAX_REGISTERS, cell + spare), min(MAX_REGISTERS, last + spare)
    held = replace(stage.product, register_limit=(product - working) // FRAGMENT_REGISTERS)
    return replace(stage, product=held, cell_groups=1 + doubles_cell, registers=Registers(product, cell, last))


def with_equal_registers(problem: Problem, stage: Geometry) -> Geometry | None:
    """For a GPU whose warps cannot trade registers. None if the cell or the feeder would spill."""
    share, cell = TOTAL_REGISTERS // 4, _cell_needs(problem, stage)
    if max(cell - CELL_MARGIN, _feeder_needs(stage)) > share:
        return None
    held = replace(stage.product, register_limit=(share - _product_needs_besides_weights(stage)) // FRAGMENT_REGISTERS)
    return replace(stage, product=held, cell_groups=1 + (not stage.fed_product), registers=Registers(*[share] * 3))


def _cell_needs(problem: Problem, stage: Geometry) -> int:
    if problem.backward:
        per_unit = 3 * (problem.gates + problem.extra_values) + 2 * stage.states + 6
    else:
        per_unit = 2 * problem.gates + problem.extra_values + 2 * stage.states + 2
    return rounded_up(48 + stage.lane_units * per_unit + 2 * problem.reduced_words, STEP)


def _feeder_needs(stage: Geometry) -> int:
    if stage.gather == "global":
        return rounded_up(24 + 4 * stage.polled_vectors, STEP)
    if inputs := stage.input_product:
        return rounded_up(40 + 2 * inputs.chunks * inputs.chunk_width // ROW_LANES, STEP)
    return IDLE_REGISTERS


def _product_needs_besides_weights(stage: Geometry) -> int:
    product, inputs = stage.product, stage.input_product
    sums = 4 * product.warp_tiles * (1 if product.chain == product.warp_chunks else 2)
    scales = 2 * product.warp_tiles * product.scaled
    input_weights = FRAGMENT_REGISTERS * inputs.fragments + 2 * inputs.warp_tiles if inputs else 0
    return 26 + sums + scales + input_weights
