"""Any recurrence, as stages that read and write buffers at every step. Its derivative is another such cycle.

    before ──> Multiply ──> result ──> Pointwise ──> operand ──> Multiply ──> result ──> Pointwise ──> after
       └────────────────────── carried to the next step ─────────────────────────────────────────────────┘

A buffer has a row for each sequence, and sequences never meet. A step writes each column at most once.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Literal, NamedTuple

import numpy
import torch

from ostinato.cells.graph import Nodes, Program, inputs
from ostinato.spec.sizes import rounded_up

VECTOR = 16  # a product may store this many columns at once, past its last too

# Which of a buffer's slots a step uses: its own, the only one, or two in turn, starting from the first or the second.
Timing = Literal["step", "fixed", "even", "odd"]


class Buffer(NamedTuple):
    """A contiguous tensor [slots, batch, width]."""

    width: int
    dtype: torch.dtype
    timing: Timing = "fixed"
    is_shared: bool = False  # one row serves all sequences
    starts_zeroed: bool = False  # some columns are read that no stage writes


class Access(NamedTuple):
    """Unit u of group g has the column `column + g * group_stride + u * unit_stride`."""

    buffer: int
    column: int
    group_stride: int
    unit_stride: int  # 0 or 1; a write with 0 has one value for the group

    def columns(self, groups: int, size: int) -> numpy.ndarray:
        starts = self.column + self.group_stride * numpy.arange(groups)
        return (starts[:, None] + self.unit_stride * numpy.arange(size)).ravel()


class Pointwise(NamedTuple):
    """Expressions of the inputs `read`, for groups of units. A reduction is across one group."""

    groups: int
    size: int
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    results: Nodes

    @property
    def arguments(self) -> Nodes:
        return inputs("read", len(self.reads))

    @property
    def program(self) -> Program:
        return Program({"read": len(self.reads)}, self.results)

    def whole(self, buffer: int) -> Access:
        return Access(buffer, 0, self.size, 1)

    def __str__(self) -> str:
        groups, rounds = f"{self.groups} groups of " * (self.groups > 1), len(self.program.rounds)
        return f"pointwise over {groups}{self.size} units" + f", {rounds} rounds of reductions" * bool(rounds)


class Multiply(NamedTuple):
    """By a matrix [blocks, width, depth], each of whose blocks has its own run of the operand and of the result."""

    operand: int
    result: int
    matrix: int
    blocks: int
    width: int
    depth: int

    def __str__(self) -> str:
        return f"product of {f'{self.blocks} blocks of ' * (self.blocks > 1)}{self.depth} by {self.width}"


def room_for_product(blocks: int, width: int) -> int:
    return (blocks - 1) * width + rounded_up(width, VECTOR)


class Carry(NamedTuple):
    """What a step writes to `after`, the next finds in `before`. The two share their memory."""

    before: int
    after: int


@dataclass(frozen=True)
class Cycle:
    buffers: tuple[Buffer, ...]
    stages: tuple[Pointwise | Multiply, ...]
    carries: tuple[Carry, ...]
    dtype: torch.dtype  # that it computes in

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.buffers, self.stages, self.carries))

    @cached_property
    def products(self) -> list[Multiply]:
        return sorted((stage for stage in self.stages if isinstance(stage, Multiply)), key=lambda own: own.matrix)

    @cached_property
    def read(self) -> frozenset[int]:
        accesses = (access for stage in self.stages if isinstance(stage, Pointwise) for access in stage.reads)
        return frozenset({own.buffer for own in accesses} | {own.operand for own in self.products})

    @cached_property
    def written(self) -> frozenset[int]:
        accesses = (access for stage in self.stages if isinstance(stage, Pointwise) for access in stage.writes)
        return frozenset({own.buffer for own in accesses} | {own.result for own in self.products})

    @cached_property
    def is_unitwise(self) -> bool:
        """Whether units never meet either, so that each can be walked through time by itself."""
        (stage, *others), after = self.stages, dict(self.carries)
        if others or isinstance(stage, Multiply) or stage.program.rounds:
            return False
        carried = (own._replace(buffer=after[own.buffer]) for own in stage.reads if own.buffer in after)
        return all(own.unit_stride for own in stage.writes) and set(carried) <= set(stage.writes)

    @cache  # noqa: B019 (its kernels stay loaded for good, too)
    def keeping(self, kept: frozenset[int]) -> "Cycle":
        """With a slot for every step in those of these buffers that it makes."""
        steps = self.written.intersection(kept).union(*(carry for carry in self.carries if set(carry) & set(kept)))
        buffers = (own._replace(timing="step") if at in steps else own for at, own in enumerate(self.buffers))
        return replace(self, buffers=tuple(buffers))
