"""Plans that launch a plain-Triton kernel for each step, and so fit at any size."""

from collections.abc import Iterator

from ostinato.layer import SECTION_ALIGNMENT
from ostinato.plan.overheads import (
    BYTES_PER_MICROSECOND,
    LAUNCH_MICROSECONDS,
    input_product_microseconds,
    library_microseconds,
)
from ostinato.plan.portable import PortablePlan, Tile, passes, tile_of
from ostinato.plan.problem import Device, Problem, ceil_div, next_power_of_two

MAX_DIRECT_STEPS = 3  # too few to repay a copy of the weights
HOST_MICROSECONDS = 12.0  # the least that an eager step takes

# The shapes of a block that won somewhere in a search on an H200. The predictions below are fitted to that search.
# (rows, results, warps, splits, bytes of depth)
STREAMED_SHAPES = (
    (8, 16, 4, 4, 256),
    (16, 32, 4, 4, 128),
    (16, 64, 4, 1, 512),
    (32, 64, 4, 1, 256),
    (64, 64, 4, 1, 256),
    (128, 128, 8, 1, 128),
)
MAX_ELEMENTS = 16  # of the cell's tensors in a thread; more spill
LIBRARY_TILE = 16, 64  # rows and units of a block that only runs the cell
WHOLE_ROWS_ELEMENTS = 512  # or, where it needs all the units, this many or one row


def _cell_microseconds(problem: Problem, tile: Tile) -> float:
    return (
        tile.rows * tile.units * (problem.gates + 1 + problem.extra_values) * (7.3e-4 if problem.backward else 2.4e-4)
    )


def stepwise_plans(problem: Problem, device: Device) -> Iterator[PortablePlan]:
    """The first shape fits every device."""
    is_direct = problem.steps <= MAX_DIRECT_STEPS
    # Fusing saves a launch and a round trip through memory, but TF32 operands must then be rounded as they come.
    is_worthwhile = is_direct or (problem.batch >= 1024 and problem.precision == "half" and problem.input_size % 8 == 0)
    fuses_input = is_worthwhile and not problem.backward and problem.input_size > 0
    for rows, results, warps, splits, depth_bytes in STREAMED_SHAPES:
        tiles = tuple(
            tile_of(shape, rows, results, splits, depth_bytes // problem.element_bytes) for shape in problem.stages
        )
        if rows >= 2 * max(problem.batch, 8) or rows * max(tile.units for tile in tiles) > MAX_ELEMENTS * 32 * warps:
            continue
        piece_bytes = (rows + results) * splits * depth_bytes * min(2, passes(problem))
        pipelining = max(1, min(4, device.shared_bytes * 3 // 4 // piece_bytes))
        teams, total = ceil_div(problem.batch, rows), 0.0
        for shape, tile in zip(problem.stages, tiles, strict=True):
            depth = shape.depth + (problem.input_size if fuses_input and not shape.is_projection else 0)
            product = 1.25e-5 * (rows + results) * depth * problem.element_bytes * passes(problem)
            product *= 2.9 if is_direct else 1
            product += 4e-4 * splits * rows * results if splits > 1 else 0
            product *= 1 - 1 / problem.steps if problem.backward else 1  # its first step has none
            waves = ceil_div(tile.blocks * teams * problem.directions, device.processors)
            step = 2.1 + waves * (0.55 + product + _cell_microseconds(problem, tile))
            total += problem.steps * (step + max(step, HOST_MICROSECONDS)) / 2
        total += 0.0 if is_direct else 3 * LAUNCH_MICROSECONDS
        total += 0.0 if fuses_input else input_product_microseconds(problem, device)
        yield PortablePlan("direct" if is_direct else "streamed", tiles, warps, pipelining, fuses_input, teams, total)


def _whole_rows(width: int) -> Tile:
    units = next_power_of_two(width)
    return Tile(max(1, min(LIBRARY_TILE[0], WHOLE_ROWS_ELEMENTS // units)), units, 1, SECTION_ALIGNMENT)


def library_plan(problem: Problem, device: Device) -> PortablePlan:
    tiles, total = [], input_product_microseconds(problem, device) + 2 * LAUNCH_MICROSECONDS
    products = problem.steps - problem.backward  # backward's first step has none
    for shape in problem.stages:
        rows, units = LIBRARY_TILE[0], min(LIBRARY_TILE[1], next_power_of_two(shape.width))
        tile = Tile(rows, units, ceil_div(shape.width, units), SECTION_ALIGNMENT)
        tiles.append(_whole_rows(shape.width) if problem.reduced_words else tile)
        results = shape.product_gates * shape.width
        product = library_microseconds(problem, device, problem.batch, results, shape.depth)
        values = (3 * problem.gates + 3 if problem.backward else 2 * problem.gates + 2) * problem.element_bytes
        cell = problem.directions * problem.batch * shape.width * (values + 8 * shape.states) / BYTES_PER_MICROSECOND
        total += products * (product + max(product, 2 * HOST_MICROSECONDS * problem.directions)) / 2
        total += problem.steps * (LAUNCH_MICROSECONDS + cell)
        if results % SECTION_ALIGNMENT or shape.depth % SECTION_ALIGNMENT:
            total += 3 * library_microseconds(problem, device, 1, results, shape.depth)  # a padded copy
    return PortablePlan("library", tuple(tiles), 4, 1, False, ceil_div(problem.batch, tiles[0].rows), total)
