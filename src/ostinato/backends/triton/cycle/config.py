"""A cycle's stages as its kernels see them."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ostinato.backends.triton.runtime.constants import Constants
from ostinato.backends.triton.step.reduction import peak_in_block, reduce_in_block
from ostinato.backends.triton.tiles.config import Factor
from ostinato.backends.triton.tiles.plan import Tile
from ostinato.backends.triton.tiles.product import ProductConfig
from ostinato.spec.cycle import Access, Buffer, Multiply
from ostinato.spec.sizes import ceil_div


@dataclass(frozen=True, repr=False)
class Units(Constants):
    """A pointwise stage. A line is one group of one sequence, and an item is some units of some lines."""

    is_product: ClassVar[bool] = False
    weights_are: ClassVar[str] = "absent"

    groups: int
    width: int  # of a group
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    function: Any
    lines: int
    units: int
    items: int  # in a tile of sequences
    first_rank: int = 0  # the block that has item 0
    reduce: Any = reduce_in_block
    peak: Any = peak_in_block

    @property
    def read_count(self) -> int:
        """A jit function cannot take the length of a tuple of objects."""
        return len(self.reads)

    @property
    def chunks(self) -> int:
        """Items across a line."""
        return ceil_div(self.width, self.units)


@dataclass(frozen=True, repr=False)
class Product(ProductConfig):
    """An item is the same units of each of `gates` equal runs of one block's results."""

    is_product: ClassVar[bool] = True
    first_rank: ClassVar[int] = 0

    multiply: Multiply
    tile: Tile
    gates: int
    # In registers for all steps; loaded whole at every step, while the block waits; or loaded a piece at a time.
    weights_are: Literal["resident", "fetched", "streamed"] = "streamed"
    operands_at_once: bool = False  # whether all pieces of the operand are in flight together

    @property
    def width(self) -> int:
        return self.multiply.width // self.gates

    @property
    def items(self) -> int:
        return self.multiply.blocks * self.tile.blocks

    @property
    def weights(self) -> Factor:
        return Factor(self.multiply.depth, self.multiply.depth)

    operand = weights


@dataclass(frozen=True, repr=False)
class CycleConfig(Constants):
    exchange: ClassVar[str] = "counted"

    buffers: tuple[Buffer, ...]
    stages: tuple[Units | Product, ...]
    platform: str
    math: str
    rows: int = 0  # sequences in a tile
    producers: int = 1  # blocks in a team
    waits: tuple[str, ...] = ()  # before each stage: for the "team", for the "block", or ""

    @property
    def stage_count(self) -> int:
        return len(self.stages)

    @property
    def fetches(self) -> bool:
        return any(own.weights_are == "fetched" for own in self.stages)

    @property
    def cache(self) -> str:
        """L1 does not follow other processors' stores."""
        return ".cg" if self.producers > 1 else ""


@dataclass(frozen=True, repr=False)
class LanesConfig(CycleConfig):
    ahead: int = 1  # steps whose inputs are loaded together, while those before them run
    held: tuple[int, ...] = ()  # the writes of states, which stay in registers
    # For each read: its place among the held writes, or -1.
    state_of_read: tuple[int, ...] = ()
    linear: Units | None = None  # the held writes without their constant terms, if they are affine in the states
    role: Literal["whole", "maps", "chunks"] = "whole"  # all steps, or the first or second of two launches

    @property
    def streams(self) -> tuple[int, ...]:
        """The reads that have a slot for each step."""
        reads = enumerate(self.stages[0].reads)  # type: ignore[union-attr]
        return tuple(
            at for at, own in reads if self.state_of_read[at] < 0 and self.buffers[own.buffer].timing == "step"
        )

    def stream_of_read(self, read: int) -> int:
        return self.streams.index(read) if read in self.streams else -1

    def read_of_state(self, state: int) -> int:
        return self.state_of_read.index(state) if state in self.state_of_read else -1
