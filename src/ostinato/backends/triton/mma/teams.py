"""Every way for a team of blocks to hold a layer's weights."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product as combinations
from typing import NamedTuple

from ostinato.backends.problem import Problem
from ostinato.backends.triton.device import Costs, Device
from ostinato.backends.triton.mma.cycles import product_and_sending_cycles
from ostinato.backends.triton.mma.geometry import BlockProduct, Gather, Geometry
from ostinato.backends.triton.mma.registers import MAX_REGISTERS, with_equal_registers, with_registers
from ostinato.spec.sizes import ceil_div, next_power_of_two

UNITS = (16, 32, 48, 64)  # in a block
MAX_CLUSTER = 16
MAX_TILES = 32
SPLITS = 2  # ways to share a product among warps that are worth trying: the best may need too much memory
MAX_FUSED_INPUT = 256
ALWAYS_IN_BLOCK, ALWAYS_IN_CLUSTER = 32, 128  # units, up to which an exchange through L2 is not worth planning


@dataclass(frozen=True)
class Team:
    """The blocks that together hold one direction's weights. This much is compiled; none of it depends on the batch."""

    stages: tuple[Geometry, ...]
    max_tiles: int

    @cached_property
    def blocks(self) -> int:
        return sum(stage.blocks for stage in self.stages)

    @property
    def cluster(self) -> int:
        return self.stages[0].cluster

    @property
    def is_global(self) -> bool:
        return self.stages[0].gather == "global"

    @property
    def shared_kilobytes(self) -> int:
        return ceil_div(max(stage.shared_bytes(self.max_tiles) for stage in self.stages), 1024)


class _Arrangement(NamedTuple):
    units: tuple[int, ...]  # in a block of each stage
    gather: Gather
    reducers: int = 1
    fuses_input: bool = False


def fusable_input(problem: Problem) -> int:
    """The input's width if some team could multiply it in the scan, or 0."""
    can_fuse = not (problem.backward or problem.proj_size) and problem.input_size <= MAX_FUSED_INPUT
    return problem.input_size if can_fuse else 0


@cache
def possible_teams(problem: Problem, device: Device) -> list[Team]:
    """Every way to hold the weights."""
    shapes, hidden = problem.stages, problem.hidden_size
    options: list[_Arrangement] = []
    for units in UNITS:
        blocks = ceil_div(hidden, units)
        if len(shapes) > 1 or blocks > MAX_CLUSTER or units >= hidden + 16:
            continue
        if problem.backward:
            options.append(_Arrangement((units,), "local", blocks))
        else:
            fusings = (False, True) if fusable_input(problem) else (False,)
            options += [_Arrangement((units,), "cluster" if blocks > 1 else "local", 1, fused) for fused in fusings]
    most_on_chip = ALWAYS_IN_CLUSTER if device.has_clusters else ALWAYS_IN_BLOCK
    if (len(shapes) > 1 or hidden > most_on_chip) and not problem.reduced_words:
        widths = combinations(UNITS, repeat=len(shapes))
        options += [_Arrangement(units, "global", reducers) for units in widths for reducers in (1, 2, 4, 8)]
    teams = (_team(problem, device, option, split) for option in options for split in range(SPLITS))
    return [team for team in teams if team]


def _team(problem: Problem, device: Device, option: _Arrangement, split: int) -> Team | None:
    share_registers = with_registers if device.moves_registers else with_equal_registers
    drafts = [_geometry(problem, device, option, index, split) for index in range(len(option.units))]
    stages = tuple(filter(None, (share_registers(problem, draft) for draft in drafts)))
    if len(stages) < len(drafts) or stages[0].cluster > len(device.resident_clusters):
        return None
    max_tiles = min(MAX_TILES, *((device.shared_bytes - stage.tiles_offset) // stage.tile_bytes for stage in stages))
    has_registers = all(own.product.register_limit >= 8 and own.registers.cell <= MAX_REGISTERS for own in stages)
    return Team(stages, max_tiles) if max_tiles >= 1 and has_registers else None


def _geometry(problem: Problem, device: Device, option: _Arrangement, index: int, split: int) -> Geometry:
    """Of one stage. The one before it produces its operand."""
    shape, (units, gather, reducers, fuses_input), costs = problem.stages[index], option, device.costs.mma
    groups = [ceil_div(each.width, own * reducers) for each, own in zip(problem.stages, units, strict=True)]
    product = BlockProduct(
        units=units[index],
        gates=shape.product_gates,
        reducers=reducers,
        chunk_width=units[index - 1],
        chunks=groups[index - 1] * shape.operand_gates,
        operand_gates=shape.operand_gates,
        output_warps=8,
        parts=2 if problem.precision == "exact" else 1,
        scaled=problem.precision != "half",
    )
    inputs = None
    if fuses_input:
        width = min(64, max(16, next_power_of_two(problem.input_size)))
        chunks = ceil_div(problem.input_size, width)
        inputs = _splits(replace(product, chunk_width=width, chunks=chunks, operand_gates=chunks), costs)[0]
    blocks, product = groups[index] * reducers, _splits(product, costs)[split]
    geometry = Geometry(blocks, gather, shape.states, product, inputs, reduced_words=problem.reduced_words)
    return replace(geometry, suspends_in_wait=device.suspends_in_wait)


def _splits(product: BlockProduct, costs: Costs) -> list[BlockProduct]:
    splits = (replace(product, output_warps=warps) for warps in (8, 4, 2, 1))
    return sorted(splits, key=lambda own: product_and_sending_cycles(own, costs))
