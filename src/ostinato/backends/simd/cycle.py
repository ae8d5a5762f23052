"""The scan of a `Cycle`. A team takes a group of sequences through all steps, a stage at a time.

Its members share each product's columns and each stage's units or sequences, and wait for each other after a stage.
Where units never meet, neither do the members.
"""

from functools import cache, partial
from typing import Any, NamedTuple

from ostinato.backends.simd.cell import Passes
from ostinato.backends.simd.language import Value, as_value, loop, where
from ostinato.backends.simd.memory import Floats, Integers
from ostinato.backends.simd.packing import KEPT
from ostinato.backends.simd.products import Matrix
from ostinato.backends.simd.threads import FLAG_BYTES, Barrier, write_entry
from ostinato.backends.simd.worker import clear_flags, share_of
from ostinato.cells.graph import inputs
from ostinato.spec.cycle import VECTOR, Access, Buffer, Cycle, Multiply
from ostinato.spec.sizes import rounded_up

CONSTANTS = ("product", "batch", "steps", "reverse", "groups", "table", "scratch", "member_bytes")


class Units(NamedTuple):
    """A pointwise stage."""

    groups: int
    size: int
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    passes: Passes

    @property
    def scratch_pitch(self) -> int:
        return rounded_up(self.size, VECTOR) + 2 * VECTOR


class CycleConfig(NamedTuple):
    """All that the scan is compiled for. The batch and the length are not part of it."""

    buffers: tuple[Buffer, ...]
    stages: tuple[Units | Multiply, ...]
    is_unitwise: bool


@cache
def config_of(cycle: Cycle) -> CycleConfig:
    stages = (own if isinstance(own, Multiply) else Units(*own[:4], Passes(own.results)) for own in cycle.stages)
    return CycleConfig(cycle.buffers, tuple(stages), cycle.is_unitwise)


def constants_of(config: CycleConfig) -> tuple[str, ...]:
    """Each product adds where its packed blocks start, and the elements of one."""
    matrices = (own.matrix for own in config.stages if isinstance(own, Multiply))
    return (*CONSTANTS, *(f"{name}_{matrix}" for matrix in matrices for name in ("rooms", "room")))


def write_cycle(config: CycleConfig) -> None:
    write_entry(constants_of(config), lambda args, index: _Member(args, index, config).scan(), clear_flags)


class _Member:
    """The addresses are the workspace, the buffers and the matrices."""

    def __init__(self, args: Any, index: Value, config: CycleConfig) -> None:
        self.args, self.config, self.team, self.member = args, config, index // args.team, index % args.team
        self.own = args.addresses[0] + args.workers * FLAG_BYTES + index * args.member_bytes
        self.barrier = Barrier(args, args.addresses[0] + self.team * args.team * FLAG_BYTES, self.member)

    def scan(self) -> None:
        args, config = self.args, self.config
        matrices = {stage: self._described(stage) for stage in config.stages if isinstance(stage, Multiply)}
        for group in loop(self.team, args.groups, args.workers // args.team):
            first, stop = (args.batch * own // args.groups for own in (group, group + 1))
            for step in loop(0, args.steps):
                self.step, self.time = step, where(args.reverse != 0, args.steps - 1 - step, step)
                for stage, following in zip(config.stages, (*config.stages[1:], None), strict=True):
                    if isinstance(stage, Units):
                        self._pointwise(stage, first, stop)
                    else:
                        self._multiply(stage, matrices[stage], first, stop)
                    if not (config.is_unitwise or _are_independent(stage, following)):
                        self.barrier.wait()

    def _slot(self, number: int) -> Floats:
        """This step's rows of a buffer."""
        buffer = self.config.buffers[number]
        slot = {"step": self.time, "fixed": 0, "even": self.step & 1, "odd": (self.step & 1) ^ 1}[buffer.timing]
        start = Floats(self.args.addresses[1 + number], buffer.dtype)
        return start + slot * buffer.width * (1 if buffer.is_shared else self.args.batch)

    def _columns(self, stage: Multiply) -> tuple[Value, Value]:
        """This member's, of each block. A store past the end of a block would race with another member's."""
        if stage.blocks > 1 and stage.width % VECTOR:
            return as_value(0), where(self.member == 0, stage.width, 0)
        return share_of(as_value(stage.width), self.member, self.args.team)

    def _described(self, stage: Multiply) -> Matrix:
        """The first block's. The others follow it."""
        args, (start, stop), first = self.args, self._columns(stage), Matrix(self.args.product, stage.blocks)
        source = Floats(args.addresses[1 + len(self.config.buffers) + stage.matrix])
        for block in loop(0, stage.blocks):
            room = Floats(self.own + getattr(args, f"rooms_{stage.matrix}")) + block * getattr(
                args, f"room_{stage.matrix}"
            )
            weights = source + (block * stage.width + start) * stage.depth
            first.following(block).describe(
                weights, as_value(stage.depth), 1, stop - start, as_value(stage.depth), KEPT, room
            )
        return first

    def _multiply(self, stage: Multiply, matrix: Matrix, first: Value, stop: Value) -> None:
        table, pitch = Integers(self.own + self.args.table), self.config.buffers[stage.result].width
        operands, results = (
            self._slot(stage.operand),
            self._slot(stage.result) + (first * pitch + self._columns(stage)[0]),
        )
        for block in loop(0, stage.blocks):
            for row in loop(first, stop):
                table[row - first] = (
                    operands + (row * self.config.buffers[stage.operand].width + block * stage.depth)
                ).address
            matrix.following(block).multiply(table, stop - first, results + block * stage.width, pitch)

    def _pointwise(self, stage: Units, first: Value, stop: Value) -> None:
        args, buffers, scratch = self.args, self.config.buffers, Floats(self.own + self.args.scratch)
        units, lines = (as_value(0), as_value(stage.size)), (first * stage.groups, stop * stage.groups)
        if stage.passes.rounds or stage.groups > 1 or not all(own.unit_stride for own in stage.writes):
            lines = tuple(lines[0] + (lines[1] - lines[0]) * own // args.team for own in (self.member, self.member + 1))  # type: ignore[assignment]
        else:
            units = share_of(units[1], self.member, args.team)
        slots = {number: self._slot(number) for number in sorted({own.buffer for own in (*stage.reads, *stage.writes)})}
        for line in loop(*lines):
            sequence, group = line // stage.groups, line % stage.groups

            def row_of(access: Access, sequence: Value = sequence, group: Value = group) -> Floats:
                pitch = 0 if buffers[access.buffer].is_shared else buffers[access.buffer].width
                return slots[access.buffer] + (sequence * pitch + group * access.group_stride + access.column)

            loaders = [row_of(own).load if own.unit_stride else partial(_spread, row_of(own)) for own in stage.reads]
            rows, known = [*map(row_of, stage.writes)], dict(zip(inputs("read", len(loaders)), loaders, strict=True))
            for unit, count, results in stage.passes.run(known, *units, scratch, as_value(stage.scratch_pitch)):  # type: ignore[arg-type]
                for access, row, result in zip(stage.writes, rows, results, strict=True):
                    row.store(*((unit, result, count) if access.unit_stride else (0, result, as_value(1))))


def _spread(row: Floats, unit: Value, count: Value) -> Value:
    return row.broadcast(0)


def _are_independent(stage: Units | Multiply, following: Units | Multiply | None) -> bool:
    return isinstance(stage, Multiply) and isinstance(following, Multiply) and following.operand != stage.result
