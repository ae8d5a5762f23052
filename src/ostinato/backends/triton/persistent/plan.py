"""Plans for the persistent plain-Triton scan.

The shapes are those that won somewhere in a search on an H200.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ostinato.backends.problem import Problem
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.overheads import input_product_microseconds, with_host
from ostinato.backends.triton.tiles.plan import Exchange, Tile, TiledPlan, passes, tile_of
from ostinato.spec.sizes import ceil_div, next_power_of_two

BYTES_PER_WARP = 20 * 1024  # of weights: 160 registers of each thread
GATHERING_SHAPES = ((16, 4, 4), (16, 8, 8), (32, 4, 4), (64, 4, 1), (128, 8, 1), (256, 8, 1))  # results, warps, splits
SENDING_UNITS = (16, 32, 64)
MAX_POLLED_VALUES = 4096  # polling beat the counter by 10% at this size, and lost by 20% at 6144

Shape = tuple[tuple[Tile, ...], int, bool]  # the tiles, the warps, and whether a block multiplies its own operand


@dataclass(frozen=True)
class PersistentPlan(TiledPlan):
    algorithm, family = "persistent", "triton persistent"

    def waiting_blocks(self, directions: int) -> int:
        return 1 if self.exchange == "none" else self.teams * self.blocks * directions

    def predict(self, problem: Problem, device: Device) -> float:
        costs, step = device.costs.persistent, 0.0
        sides = _weight_sides(problem, self.tiles, self.multiplies_own)
        for tile, (owned, shared) in zip(self.tiles, sides, strict=True):
            values, depth_bytes = tile.rows * shared / self.warps, shared * problem.element_bytes
            if self.exchange == "polled":
                step += costs.polled + costs.polled_block * tile.blocks + costs.polled_value * values
            elif self.exchange == "counted":
                each = costs.counted_sum if self.multiplies_own else costs.counted_byte * problem.element_bytes
                step += costs.counted + costs.counted_block * tile.blocks + values * each
            step += costs.step + costs.multiplied_byte * owned * depth_bytes * passes(problem) * tile.rows
            step += 0.0 if self.multiplies_own else costs.depth_byte * depth_bytes / tile.splits
            step += costs.split_sum * tile.splits * tile.rows * owned if tile.splits > 1 else 0.0
            work = tile.rows * tile.units * (problem.gates + 1 + problem.extra_values) / self.warps
            step += work * (costs.backward_value if problem.backward else costs.forward_value)
        turns = ceil_div(problem.batch, self.tiles[0].rows * self.teams)
        scan = 3 * device.costs.gpu.launch + problem.steps * step * turns
        return with_host(problem, device, scan + input_product_microseconds(problem, device), 3, False)


def persistent_plans(problem: Problem, device: Device) -> Iterator[PersistentPlan]:
    served: set[tuple[int, ...]] = set()  # shapes that take the whole batch at once in smaller tiles
    # Without `wgmma`, warps that split 64 rows each hold a copy of the weights, and spill kilobytes.
    for rows in (8, 16, 32, 64) if device.holds_large_tiles else (8, 16, 32):
        for tiles, warps, multiplies_own in _shapes(problem, rows):
            key = (tiles[0].units, tiles[0].splits, multiplies_own)
            capacity = device.processors // (sum(tile.blocks for tile in tiles) * problem.directions)
            if key in served or not capacity or not _fits(problem, device, tiles, warps, multiplies_own):
                continue
            teams = min(capacity, ceil_div(problem.batch, rows))
            if rows * teams >= problem.batch:
                served.add(key)
            exchange = _exchange(problem, device, tiles, warps, multiplies_own)
            plan = PersistentPlan("resident", tiles, warps, 1, False, teams, exchange, multiplies_own)
            if plan.can_reduce(problem):
                yield plan.priced(problem, device)


def _shapes(problem: Problem, rows: int) -> Iterator[Shape]:
    hidden, gates = problem.hidden_size, next_power_of_two(problem.gates)
    whole = max(16, next_power_of_two(hidden))
    if not problem.proj_size:
        results = whole if problem.backward else whole * gates
        yield (Tile(rows, whole, 1, whole),), 8 if results >= 128 else 4, True
    if problem.backward and gates > 1 and not problem.proj_size:
        # A multiple of the units, so that every partial sum is written.
        piece = min(whole, 256 if -hidden % 256 < 128 else 128)
        for units in (units for units in SENDING_UNITS if units < hidden):
            # Four warps took about twice as long as eight over the large ones.
            is_large = gates * units >= 128 or _held_bytes(problem, gates * units, hidden) > 64 * 1024
            yield (Tile(rows, units, ceil_div(hidden, units), piece),), 8 if is_large else 4, True
        return
    for results, warps, splits in GATHERING_SHAPES:
        tiles = tuple(tile_of(shape, rows, results, splits, 32 if splits > 1 else 128) for shape in problem.stages)
        pairs = zip(tiles, problem.stages, strict=True)
        is_too_wide = all(tile.units >= 2 * max(16, shape.width) for tile, shape in pairs)
        if sum(tile.blocks for tile in tiles) > 1 and not is_too_wide and all(tile.units for tile in tiles):
            yield tiles, warps, False


def _held_bytes(problem: Problem, across: int, along: int) -> int:
    return across * along * problem.element_bytes * min(2, passes(problem))


def _weight_sides(problem: Problem, tiles: tuple[Tile, ...], multiplies_own: bool) -> list[tuple[int, int]]:
    """Of each stage's block of weights: the side that the block owns, and the side that the team shares."""
    if multiplies_own:
        return [(next_power_of_two(problem.gates) * tiles[0].units, tiles[0].blocks * tiles[0].units)]
    pairs = zip(tiles, problem.stages, strict=True)
    return [(next_power_of_two(shape.product_gates) * tile.units, shape.depth) for tile, shape in pairs]


def _fits(problem: Problem, device: Device, tiles: tuple[Tile, ...], warps: int, multiplies_own: bool) -> bool:
    sides = _weight_sides(problem, tiles, multiplies_own)
    # Hopper multiplies 64 or more results straight from shared memory.
    room = BYTES_PER_WARP * (8 if device.has_wgmma and sides[0][0] >= 64 else warps)
    room = min(room, device.shared_bytes)  # elsewhere they pass through it
    elements = tiles[0].rows * max(tile.units for tile in tiles) / (32 * warps)  # of the cell's tensors, in a thread
    # With 8 elements a backward step took up to 1.7 times as long as with 4.
    return max(_held_bytes(problem, *own) for own in sides) <= room and elements <= (4 if problem.backward else 8)


def _exchange(problem: Problem, device: Device, tiles: tuple[Tile, ...], warps: int, multiplies_own: bool) -> Exchange:
    if multiplies_own:
        return "counted" if tiles[0].blocks > 1 else "none"
    rows = tiles[0].rows
    is_small = rows * max(shape.depth for shape in problem.stages) <= MAX_POLLED_VALUES
    # Polled values are float32, which doubles a 16-bit message.
    is_small &= rows <= (8 if problem.precision == "half" else 16)
    has_no_copies = all(rows * tile.depth * tile.splits >= warps * device.warp_lanes for tile in tiles)
    return "polled" if is_small and has_no_copies and device.can_poll else "counted"
