"""What a plain-Triton plan is. `persistent` and `stepwise` make them."""

from dataclasses import dataclass
from typing import Literal

from ostinato.backends.problem import Problem, StageShape
from ostinato.backends.triton.overheads import PredictedPlan
from ostinato.spec.sizes import ceil_div, next_power_of_two

# Where the weights are while they are multiplied:
#   resident  on the chip, for the whole sequence
#   streamed  in a padded, rounded copy, read at every step
#   direct    in the parameter, for too few steps to repay a copy
#   library   with cuBLAS, whose products beat Triton's when they are large; the kernel does only the cell
Method = Literal["resident", "streamed", "direct", "library"]
Exchange = Literal["none", "polled", "counted"]  # how resident blocks wait for each other


@dataclass(frozen=True)
class Tile:
    """What one block computes of one stage."""

    rows: int  # sequences
    units: int
    blocks: int  # that together cover the stage's width
    depth: int  # of one dot product; its results, where a block multiplies its own operand
    splits: int = 1  # warps that share the contraction; 1 leaves the distribution to Triton


@dataclass(frozen=True)
class TiledPlan(PredictedPlan):
    method: Method
    tiles: tuple[Tile, ...]  # one for each stage
    warps: int
    pipelining: int  # pieces of streamed weights in flight
    fuses_input: bool
    teams: int  # groups of blocks for each direction; a team works on one tile of the batch at a time
    exchange: Exchange = "none"
    multiplies_own: bool = False  # whether a block multiplies its own part of the operand, and not all of it

    @property
    def blocks(self) -> int:
        """In a team."""
        return sum(tile.blocks for tile in self.tiles)

    def interpreter_rank(self, batch: int) -> tuple[bool, int]:
        return self.method == "library", self.blocks * ceil_div(batch, self.tiles[0].rows)

    def can_reduce(self, problem: Problem) -> bool:
        """These kernels reduce only within a block."""
        return self.blocks == 1 or not problem.reduced_words

    def __str__(self) -> str:
        tile = self.tiles[0]
        products = ", library products" * (self.method == "library")
        fused = ", input product fused" if self.fuses_input else products
        return f"{self.family}: {self.teams} x {self.blocks} blocks of {tile.rows} rows and {tile.units} units{fused}"


def tile_of(shape: StageShape, rows: int, results: int, splits: int, depth: int) -> Tile:
    units = results // next_power_of_two(shape.product_gates)
    depth = min(depth, max(16, next_power_of_two(ceil_div(shape.depth, splits))))
    return Tile(rows, units, ceil_div(shape.width, units), depth, splits)


def passes(problem: Problem) -> int:
    """Products that make one product of the wanted precision."""
    return 3 if problem.precision == "exact" else 1
