"""Predicted cycles of the Hopper scan.

The terms follow the kernel. The factors are a least-squares fit to 294 timings of plans on an H200 (9% error), and
are near the hardware's own: 12 cycles for two warps' mma, 13 bytes a cycle in a cluster, 36 from L2.
"""

from math import hypot

from ostinato.plan.geometry import TILE_ROWS, Geometry, Product
from ostinato.plan.problem import Problem

MEMORY_BYTES_PER_CYCLE = 2000


def slowest(*cycles: float) -> float:
    """Of things that overlap. Near-equal ones delay each other, so this is a little above the largest."""
    return sum(value**4 for value in cycles) ** 0.25


def _partial_sum_bytes(product: Product) -> int:
    return product.sources * product.gates * product.units * TILE_ROWS * 4


def _product_cycles(product: Product) -> float:
    scaled_runs = product.warp_chunks // product.chain * product.warp_tiles
    arithmetic = 12 * product.fragments * (1.5 if product.parts == 2 else 1)
    arithmetic += 15 * scaled_runs if product.scaled and not product.has_one_scale else 0
    reads = 1.3 * product.warp_chunks * product.parts * product.chunk_width
    reads += (48 if product.scaled else 23) * (product.fragments - product.register_fragments)
    return 140 + hypot(arithmetic, reads) + 0.015 * _partial_sum_bytes(product)


def _mail_cycles(product: Product) -> float:
    return 0.09 * _partial_sum_bytes(product) if product.reducers > 1 else 0.0


def product_and_mail_cycles(product: Product) -> float:
    return _product_cycles(product) + _mail_cycles(product) + 4 * product.sources * product.gates


def _stage_cycles(problem: Problem, stage: Geometry, tiles: int, tile_rows: int) -> tuple[float, float]:
    """The time that one tile takes to pass through a stage, and the time that the stage needs for all its tiles."""
    product, work = stage.product, stage.lane_units * (problem.gates + 1)
    multiplying = _product_cycles(product)
    inputs = _product_cycles(stage.input_product) if stage.input_product else 0.0
    cell = 17 + 180 * product.scaled + work * (3 if problem.backward else 1) + 4.1 * product.sources * product.gates
    traffic, waiting, feeding = _mail_cycles(product), 70.0 * (product.reducers > 1), 0.0
    if stage.gather == "cluster":
        traffic, waiting = 0.077 * stage.gathered_bytes, 110
        cell += 19 * stage.blocks * product.parts
    elif stage.gather == "global":
        feeding = 180 + 450 * stage.polling_rounds + 0.028 * stage.gathered_bytes
        waiting += 930 + feeding
        cell += 30 * product.operand_gates * max(1, stage.lane_units // 2)  # posting
    if inputs:
        feeding = 170 + 1.2 * problem.input_size
    traffic *= tile_rows / TILE_ROWS
    whole_cell = (cell + 93 + work * (41 if problem.backward else 23)) / min(stage.cell_groups, tiles)
    busiest = slowest(multiplying + inputs + traffic / 4, whole_cell, 0.94 * feeding, traffic)
    return multiplying + cell + waiting + traffic + 0.18 * inputs, tiles * busiest


def step_cycles(problem: Problem, stages: tuple[Geometry, ...], tiles: int, tile_rows: int, waves: int) -> float:
    """One step of the whole batch, where the device needs `waves` turns to run all teams."""
    passing, busy = zip(*(_stage_cycles(problem, stage, tiles, tile_rows) for stage in stages), strict=True)
    values = (
        2 * problem.gates + problem.states + 1
        if problem.backward
        else 1 + problem.gates * (not stages[0].input_product)
    )
    moved = problem.batch * problem.directions * problem.hidden_size * problem.element_bytes * values
    return slowest(waves * sum(passing), waves * max(busy), moved / MEMORY_BYTES_PER_CYCLE)
