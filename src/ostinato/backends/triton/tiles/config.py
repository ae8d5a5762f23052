"""The stages of a plain-Triton launch: their compile-time facts."""

from dataclasses import dataclass
from functools import cached_property

from ostinato.backends.triton.device import Device
from ostinato.backends.triton.step.stage import Stage
from ostinato.backends.triton.tiles.plan import Exchange, Method, Tile, TiledPlan
from ostinato.backends.triton.tiles.product import ProductConfig
from ostinato.spec.sizes import next_power_of_two, rounded_up

READ_REGISTERS = 64  # of each thread, for a message's loads in flight


def _message_pitch(stage: Stage, tile: Tile, plan: TiledPlan) -> int:
    if plan.multiplies_own:
        return tile.blocks * tile.blocks * tile.units
    return rounded_up(stage.shape.depth, 1 if plan.method == "direct" else tile.splits * tile.depth)


@dataclass(frozen=True)
class Factor:
    """How one side of a product lies in memory."""

    depth: int
    row_stride: int
    depth_stride: int = 1
    is_rounded: bool = False  # to TF32 already


@dataclass(frozen=True, repr=False)
class StageConfig(ProductConfig):
    """One stage of a launch."""

    stage: Stage
    tile: Tile
    method: Method
    producers: int  # blocks that publish this stage's operand
    message_pitch: int  # of a sequence's operand, or of its partial sums
    published_pitch: int
    exchange: Exchange
    multiplies_own: bool
    threads: int
    starts_early: bool

    @property
    def gates(self) -> int:
        return self.stage.shape.product_gates

    @property
    def width(self) -> int:
        return self.stage.width

    @property
    def reads_at_once(self) -> int:
        """Pieces of an operand, or blocks' partial sums."""
        values = self.tile.rows * (self.tile.units if self.multiplies_own else self.piece_depth)
        is_packed = self.stage.precision == "half" and not self.has_float32_messages
        return max(1, READ_REGISTERS * (1 + is_packed) * self.threads // values)

    @property
    def has_float32_messages(self) -> bool:
        return self.multiplies_own or self.exchange == "polled"

    @property
    def padded_operand_gates(self) -> int:
        return next_power_of_two(self.stage.shape.operand_gates)

    @property
    def rounds_published(self) -> bool:
        """Whether operands are rounded to TF32 once, by their writer, and not by each reader."""
        return self.dot_precision == "tf32" and self.method in ("resident", "streamed")

    @property
    def products_pitch(self) -> int:
        """Of a library's results."""
        return rounded_up(self.stage.shape.product_gates * self.stage.width)

    @cached_property
    def operand(self) -> Factor:
        return Factor(self.message_pitch, self.message_pitch, is_rounded=self.rounds_published)

    @property
    def stored_weights(self) -> Factor:
        """Backward reads the matrix transposed."""
        depth = self.stage.shape.depth
        return Factor(depth, 1, self.stage.width) if self.stage.backward else Factor(depth, depth)

    @property
    def weights(self) -> Factor:
        return self.stored_weights if self.method != "streamed" else self.operand

    @property
    def inputs(self) -> Factor:
        """Both x and the input weights."""
        return Factor(self.stage.input_size, self.stage.input_size)


def configs_of(stages: tuple[Stage, ...], plan: TiledPlan, device: Device) -> tuple[StageConfig, ...]:
    pitches = [_message_pitch(stage, tile, plan) for stage, tile in zip(stages, plan.tiles, strict=True)]
    return tuple(
        StageConfig(
            precision=stage.precision,
            platform=device.platform,
            stage=stage,
            tile=plan.tiles[index],
            method=plan.method,
            producers=plan.tiles[index - 1].blocks,  # without a projection, the stage before is the stage itself
            message_pitch=pitches[index],
            published_pitch=pitches[index - 1],
            exchange=plan.exchange,
            multiplies_own=plan.multiplies_own,
            threads=device.warp_lanes * plan.warps,
            starts_early=device.starts_kernels_early,
        )
        for index, stage in enumerate(stages)
    )
