"""Plans that launch a plain-Triton kernel for each step, and so fit at any size."""

from collections.abc import Iterator
from dataclasses import dataclass

from ostinato.backends.problem import FEW_STEPS, Problem, StageShape
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.overheads import input_product_microseconds, library_microseconds
from ostinato.backends.triton.tiles.plan import Method, Tile, TiledPlan, passes, tile_of
from ostinato.spec.sizes import SECTION_ALIGNMENT, ceil_div, next_power_of_two

# The shapes of a block that won somewhere in a search on an H200.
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


@dataclass(frozen=True)
class StepwisePlan(TiledPlan):
    algorithm, family = "stepwise", "triton stepwise"

    def launches_a_step(self, directions: int) -> int:
        """With the calls of a library."""
        return len(self.tiles) * (1 + directions * (self.method == "library"))

    def predict(self, problem: Problem, device: Device) -> float:
        inputs = 0.0 if self.fuses_input else input_product_microseconds(problem, device)
        if self.method == "library":
            stages = sum(_library_stage(problem, device, shape) for shape in problem.stages)
            return inputs + 2 * device.costs.gpu.launch + stages
        costs, total = device.costs.stepwise, 0.0 if self.method == "direct" else 3 * device.costs.gpu.launch
        for shape, tile in zip(problem.stages, self.tiles, strict=True):
            depth = shape.depth + (problem.input_size if self.fuses_input and not shape.is_projection else 0)
            results = tile.units * next_power_of_two(shape.product_gates)
            product = costs.streamed_byte * (tile.rows + results) * depth * problem.element_bytes * passes(problem)
            product *= costs.direct if self.method == "direct" else 1
            product += costs.split_sum * tile.splits * tile.rows * results if tile.splits > 1 else 0
            product *= 1 - 1 / problem.steps if problem.backward else 1  # its first step has none
            values = tile.rows * tile.units * (problem.gates + 1 + problem.extra_values)
            cell = values * (costs.backward_value if problem.backward else costs.forward_value)
            waves = ceil_div(tile.blocks * self.teams * problem.directions, device.processors)
            step = costs.step + waves * (costs.wave + product + cell)
            weights = problem.directions * shape.product_gates * shape.width * depth * problem.element_bytes
            if weights > device.l2_bytes:
                step = max(step, weights / device.costs.gpu.bytes_per_microsecond)
            total += problem.steps * (step + max(step, device.costs.host.step)) / 2
        return total + inputs


def _library_stage(problem: Problem, device: Device, shape: StageShape) -> float:
    gpu, results = device.costs.gpu, shape.product_gates * shape.width
    product = library_microseconds(problem, device, problem.batch, results, shape.depth)
    values = (3 * problem.gates + 3 if problem.backward else 2 * problem.gates + 2) * problem.element_bytes
    cell = problem.directions * problem.batch * shape.width * (values + 8 * shape.states) / gpu.bytes_per_microsecond
    products = problem.steps - problem.backward  # backward's first step has none
    total = products * (product + max(product, 2 * device.costs.host.step * problem.directions)) / 2
    if results % SECTION_ALIGNMENT or shape.depth % SECTION_ALIGNMENT:
        total += 3 * library_microseconds(problem, device, 1, results, shape.depth)  # a padded copy
    return total + problem.steps * (gpu.launch + cell)


def stepwise_plans(problem: Problem, device: Device) -> Iterator[StepwisePlan]:
    plans = *_own_product_plans(problem, device), library_plan(problem)
    return (plan.priced(problem, device) for plan in plans if plan.can_reduce(problem))


def _own_product_plans(problem: Problem, device: Device) -> Iterator[StepwisePlan]:
    """The first shape fits every device."""
    is_direct = problem.steps <= FEW_STEPS
    # Fusing saves a launch and a round trip through memory, but TF32 operands must then be rounded as they come.
    is_worthwhile = is_direct or (problem.batch >= 1024 and problem.precision == "half" and problem.input_size % 8 == 0)
    fuses_input = is_worthwhile and not problem.backward and problem.input_size > 0
    # A direct product holds more at once, and without `wgmma` its operands too are in registers.
    most_elements = MAX_ELEMENTS // 2 if is_direct and not device.holds_large_tiles else MAX_ELEMENTS
    for rows, results, warps, splits, depth_bytes in STREAMED_SHAPES:
        depth = depth_bytes // problem.element_bytes
        tiles = tuple(tile_of(shape, rows, results, splits, depth) for shape in problem.stages)
        if rows >= 2 * max(problem.batch, 8) or rows * max(tile.units for tile in tiles) > most_elements * 32 * warps:
            continue
        piece_bytes = (rows + results) * splits * depth_bytes * min(2, passes(problem))
        pipelining = max(1, min(4, device.shared_bytes * 3 // 4 // piece_bytes))
        method: Method = "direct" if is_direct else "streamed"
        yield StepwisePlan(method, tiles, warps, pipelining, fuses_input, ceil_div(problem.batch, rows))


def _library_tile(width: int, needs_all_units: bool) -> Tile:
    rows, units = LIBRARY_TILE[0], next_power_of_two(width)
    if needs_all_units:
        rows = max(1, min(rows, WHOLE_ROWS_ELEMENTS // units))
    else:
        units = min(LIBRARY_TILE[1], units)
    return Tile(rows, units, ceil_div(width, units), SECTION_ALIGNMENT)


def library_plan(problem: Problem) -> StepwisePlan:
    tiles = [_library_tile(shape.width, problem.reduced_words > 0) for shape in problem.stages]
    return StepwisePlan("library", tuple(tiles), 4, 1, False, ceil_div(problem.batch, tiles[0].rows))
