"""How a block holds its share of a stage: warps, registers and shared memory."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import Literal, NamedTuple

from ostinato.spec.sizes import ceil_div, next_power_of_two

PRODUCT_WARPS = 8
GROUP_THREADS = 128  # a warpgroup; a block has two for products and two for other roles
TILE_ROWS = 8  # sequences in one product: the narrow side of mma.m16n8k16
ROW_LANES = GROUP_THREADS // TILE_ROWS  # threads of a warpgroup for each sequence
FRAGMENT_BYTES = 16 * 32 * PRODUCT_WARPS  # one 16 x 16 piece of the weights for every warp
PARTIALS_BYTES = 16 * TILE_ROWS * ROW_LANES  # four partial sums of each sequence from each of 16 blocks
MAX_POLLED_VECTORS = 10  # 40 registers

Gather = Literal["local", "cluster", "global"]  # where a block's operand comes from


@dataclass(frozen=True)
class BlockProduct:
    """A block's weights times an operand of `TILE_ROWS` sequences.

    The operand lies in shared memory as chunks. A chunk is one gate of one producing block, laid out as
    [part][slice][sequence][slice_width] 16-bit values and then, if `scaled`, one float32 scale for each sequence.
    The results go to inboxes, [source][sequence][gate][unit] float32, one in each of `reducers` blocks.
    """

    units: int  # that a block owns
    gates: int  # results for each unit
    reducers: int  # blocks of a cluster that split the contraction and send each other partial sums
    chunk_width: int
    chunks: int
    operand_gates: int  # adjacent chunks come from one block, and share its scale
    output_warps: int  # warps that split the results; the rest split the chunks
    parts: int  # 2 where float32 is split into a high and a low float16
    scaled: bool
    register_limit: int = 1 << 30  # fragments that registers may hold; the others stay in shared memory

    @cached_property
    def depth_warps(self) -> int:
        return PRODUCT_WARPS // self.output_warps

    @cached_property
    def outputs(self) -> int:
        return self.reducers * self.gates * self.units

    @cached_property
    def warp_tiles(self) -> int:
        """Tiles of 16 results in each warp."""
        return ceil_div(self.outputs, 16 * self.output_warps)

    def may_be_idle(self, tile: int) -> bool:
        """Whether this tile of the last warp lies past the results."""
        return 16 * ((self.output_warps - 1) * self.warp_tiles + tile) >= self.outputs

    @cached_property
    def tiles_per_message(self) -> int:
        """Two tiles give a thread four adjacent results, which is one 16-byte message."""
        return 2 if self.warp_tiles % 2 == 0 else 1

    @cached_property
    def warp_chunks(self) -> int:
        return ceil_div(self.chunks, self.depth_warps)

    @cached_property
    def has_one_scale(self) -> bool:
        return self.operand_gates >= self.chunks

    @cached_property
    def chain(self) -> int:
        """Chunks in one run of dependent mma instructions. They share a scale, and four runs hide its latency."""
        shared = not self.scaled or self.has_one_scale
        longest = self.warp_chunks if shared else gcd(self.operand_gates, self.warp_chunks)
        lengths = [length for length in range(1, longest + 1) if longest % length == 0]
        return max((n for n in lengths if self.warp_tiles * self.warp_chunks >= 4 * n), default=1)

    @cached_property
    def whole_depth(self) -> int:
        """Over all the blocks that split the contraction."""
        return self.reducers * self.chunks * self.chunk_width

    @cached_property
    def slice_width(self) -> int:
        """Values of one sequence that four lanes read with one instruction."""
        return 16 if self.chunk_width % 32 else 32

    @cached_property
    def lane_values(self) -> int:
        """Values of a chunk that one lane writes. With 48 in a chunk, four of the 16 lanes are idle."""
        return next_power_of_two(self.chunk_width // ROW_LANES)

    @cached_property
    def part_bytes(self) -> int:
        return 2 * TILE_ROWS * self.chunk_width

    @cached_property
    def scale_offset(self) -> int:
        return self.parts * self.part_bytes

    @cached_property
    def chunk_bytes(self) -> int:
        return self.scale_offset + (4 * TILE_ROWS if self.scaled else 0)

    @cached_property
    def operand_bytes(self) -> int:
        return self.depth_warps * self.warp_chunks * self.chunk_bytes

    @cached_property
    def fragments(self) -> int:
        return self.warp_chunks * self.chunk_width // 16 * self.warp_tiles * self.parts

    @cached_property
    def overflow_fragments(self) -> int:
        """Those in shared memory."""
        return max(0, self.fragments - self.register_limit)

    def fragment(self, chunk: int, piece: int, tile: int, part: int) -> int:
        """The index of a warp's weights for 16 values (a piece) of a chunk."""
        return ((chunk * self.chunk_width // 16 + piece) * self.warp_tiles + tile) * self.parts + part

    def overflow_before(self, fragment: int) -> int:
        """How many earlier fragments are in shared memory. They are spread evenly, so that reading them overlaps."""
        return fragment * self.overflow_fragments // self.fragments

    def overflows(self, fragment: int) -> bool:
        return self.overflow_before(fragment + 1) > self.overflow_before(fragment)

    @cached_property
    def sources(self) -> int:
        """Partial sums that make one result."""
        return self.reducers * self.depth_warps

    @cached_property
    def inbox_pitch(self) -> int:
        return 4 * self.gates * self.units + 16  # the padding spreads four sequences over all banks

    @cached_property
    def source_bytes(self) -> int:
        return TILE_ROWS * self.inbox_pitch

    @cached_property
    def inbox_scales_offset(self) -> int:
        """After the sums comes each block's largest inverse scale, [sequence][reducer]."""
        return self.sources * self.source_bytes

    @cached_property
    def inbox_bytes(self) -> int:
        scales = 4 * TILE_ROWS * self.reducers * self.scaled
        return self.inbox_scales_offset + max(64, scales)  # idle lanes read 64 more


class Registers(NamedTuple):
    """For each thread of each warpgroup. They add up to at most 512."""

    product: int  # two warpgroups
    cell: int
    last: int  # the feeder, a second warpgroup for the cell, or nothing


@dataclass(frozen=True)
class Geometry:
    """One stage on one team of blocks. The offsets are bytes of shared memory."""

    blocks: int
    gather: Gather
    states: int
    product: BlockProduct
    input_product: BlockProduct | None
    cell_groups: int = 1  # warpgroups that run the cell; two take tiles by turns
    registers: Registers = Registers(0, 0, 0)  # noqa: RUF009 (it is immutable)
    reduced_words: int = 0
    suspends_in_wait: bool = True

    @cached_property
    def units(self) -> int:
        return self.product.units

    @cached_property
    def lane_units(self) -> int:
        return next_power_of_two(self.units // ROW_LANES)

    @cached_property
    def cluster(self) -> int:
        return self.blocks if self.gather == "cluster" else self.product.reducers

    @cached_property
    def fed_product(self) -> BlockProduct | None:
        """The product whose operand the feeder brings from global memory."""
        return self.product if self.gather == "global" else self.input_product

    @cached_property
    def gathered_bytes(self) -> int:
        return self.product.chunks * self.product.chunk_bytes

    @cached_property
    def polling_rounds(self) -> int:
        return ceil_div(self.gathered_bytes, 16 * GROUP_THREADS * MAX_POLLED_VECTORS)

    @cached_property
    def polled_vectors(self) -> int:
        """16-byte loads that each thread of the feeder has in flight."""
        return ceil_div(self.gathered_bytes, 16 * GROUP_THREADS * self.polling_rounds)

    # First the weights that overflow the registers. Then the feeder's four barriers and two operands.

    @cached_property
    def feed_offset(self) -> int:
        return self.product.overflow_fragments * FRAGMENT_BYTES

    @cached_property
    def tiles_offset(self) -> int:
        return self.feed_offset + 32 + (2 * self.fed_product.operand_bytes if self.fed_product else 0)

    # Each tile of the batch has four barriers, its states and its order. A buffer is doubled if its writer runs ahead.

    @cached_property
    def tile_order_offset(self) -> int:
        return 32 + self.states * self.lane_units * 4 * GROUP_THREADS

    @cached_property
    def tile_operand_offset(self) -> int:
        return self.tile_order_offset + 4 * TILE_ROWS

    @cached_property
    def tile_inbox_offset(self) -> int:
        return self.tile_operand_offset + (0 if self.gather == "global" else 2 * self.product.operand_bytes)

    @cached_property
    def inboxes(self) -> int:
        return 2 if self.product.reducers > 1 else 1

    @cached_property
    def tile_input_inbox_offset(self) -> int:
        return self.tile_inbox_offset + self.inboxes * self.product.inbox_bytes

    @cached_property
    def tile_partials_offset(self) -> int:
        return self.tile_input_inbox_offset + (2 * self.input_product.inbox_bytes if self.input_product else 0)

    @cached_property
    def partials_bytes(self) -> int:
        """Of one of the two buffers, after two more barriers, in which a cluster's blocks reduce across the units."""
        return ceil_div(self.reduced_words, 4) * PARTIALS_BYTES if self.blocks > 1 else 0

    @cached_property
    def tile_bytes(self) -> int:
        return self.tile_partials_offset + (16 + 2 * self.partials_bytes if self.partials_bytes else 0)

    def shared_bytes(self, tiles: int) -> int:
        return self.tiles_offset + tiles * self.tile_bytes
