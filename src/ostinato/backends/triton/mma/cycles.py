"""Predicted cycles of the mma scan. The terms follow the kernel."""

from math import hypot

from ostinato.backends.problem import Problem
from ostinato.backends.triton.device import Costs
from ostinato.backends.triton.mma.geometry import TILE_ROWS, BlockProduct, Geometry


def slowest(*cycles: float) -> float:
    """Of things that overlap. Near-equal ones delay each other, so this is a little above the largest."""
    return sum(value**4 for value in cycles) ** 0.25


def _partial_sum_bytes(product: BlockProduct) -> int:
    return product.sources * product.gates * product.units * TILE_ROWS * 4


def _product_cycles(product: BlockProduct, costs: Costs) -> float:
    scaled_runs = product.warp_chunks // product.chain * product.warp_tiles
    arithmetic = costs.fragment * product.fragments * (costs.second_part if product.parts == 2 else 1)
    arithmetic += costs.scaled_run * scaled_runs if product.scaled and not product.has_one_scale else 0
    reads = costs.operand_value * product.warp_chunks * product.parts * product.chunk_width
    reads += (costs.scaled_overflow if product.scaled else costs.overflow) * product.overflow_fragments
    return costs.product + hypot(arithmetic, reads) + costs.stored_byte * _partial_sum_bytes(product)


def _sending_cycles(product: BlockProduct, costs: Costs) -> float:
    return costs.sent_byte * _partial_sum_bytes(product) if product.reducers > 1 else 0.0


def product_and_sending_cycles(product: BlockProduct, costs: Costs) -> float:
    return _product_cycles(product, costs) + _sending_cycles(product, costs) + 4 * product.sources * product.gates


def _stage_cycles(problem: Problem, stage: Geometry, tiles: int, tile_rows: int, costs: Costs) -> tuple[float, float]:
    """The time that one tile takes to pass through a stage, and the time that the stage needs for all its tiles."""
    product, work = stage.product, stage.lane_units * (problem.gates + 1)
    multiplying = _product_cycles(product, costs)
    inputs = _product_cycles(stage.input_product, costs) if stage.input_product else 0.0
    unit = costs.backward_unit if problem.backward else costs.forward_unit
    cell = costs.cell + costs.scaling * product.scaled + work * unit
    cell += costs.guarding * (product.parts == 2) + costs.partial_sum * product.sources * product.gates
    traffic, waiting, feeding = _sending_cycles(product, costs), costs.reducing * (product.reducers > 1), 0.0
    if stage.gather == "cluster":
        traffic, waiting = costs.cluster_byte * stage.gathered_bytes, costs.cluster_wait
        cell += costs.cluster_message * stage.blocks * product.parts
    elif stage.gather == "global":
        feeding = costs.feeding + costs.polling_round * stage.polling_rounds + costs.polled_byte * stage.gathered_bytes
        waiting += costs.grid_wait + feeding
        cell += costs.posting * product.operand_gates * max(1, stage.lane_units // 2)
    if inputs:
        feeding = costs.input + costs.input_value * problem.input_size
    traffic *= tile_rows / TILE_ROWS
    off_path = costs.off_path + work * (costs.backward_off_path if problem.backward else costs.forward_off_path)
    whole_cell = (cell + off_path) / min(stage.cell_groups, tiles)
    busiest = slowest(multiplying + inputs + traffic / 4, whole_cell, costs.busy_feeder * feeding, traffic)
    return multiplying + cell + waiting + traffic + costs.input_delay * inputs, tiles * busiest


def step_cycles(
    problem: Problem, stages: tuple[Geometry, ...], tiles: int, tile_rows: int, waves: int, costs: Costs
) -> float:
    """One step of the whole batch, where the device needs `waves` turns to run all teams."""
    passing, busy = zip(*(_stage_cycles(problem, stage, tiles, tile_rows, costs) for stage in stages), strict=True)
    forward_values = 1 + problem.gates * (not stages[0].input_product)
    values = 2 * problem.gates + problem.states + 1 if problem.backward else forward_values
    moved = problem.batch * problem.directions * problem.hidden_size * problem.element_bytes * values
    return slowest(waves * sum(passing), waves * max(busy), moved / costs.memory_bytes_per_cycle)
