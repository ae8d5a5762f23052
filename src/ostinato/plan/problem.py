"""The two inputs of planning: a scan's sizes and a device's facts."""

from typing import Literal, NamedTuple

from ostinato.layer import Precision

CYCLES_PER_MICROSECOND = 1900


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


class Device(NamedTuple):
    backend: Literal["cuda", "hip", "interpreter"]
    arch: int | str  # as Triton names it: 90, "gfx942"
    processors: int
    shared_bytes: int  # the most that one block may use
    resident_clusters: tuple[int, ...] = ()  # Hopper only: for widths from 1, with one block on each processor

    @property
    def starts_kernels_early(self) -> bool:
        return self.backend == "cuda" and int(self.arch) >= 90

    @property
    def warp_lanes(self) -> int:
        return 64 if str(self.arch).startswith("gfx9") else 32


class StageShape(NamedTuple):
    """One product of a step and the pointwise work after it. A step has one, or two with a projection."""

    is_projection: bool
    width: int  # units
    states: int
    product_gates: int  # results of the product for each unit
    operand_width: int
    operand_gates: int

    @property
    def depth(self) -> int:
        return self.operand_gates * self.operand_width


class Problem(NamedTuple):
    """One pass over one layer."""

    gates: int
    states: int
    input_size: int
    hidden_size: int
    proj_size: int
    directions: int
    precision: Precision
    backward: bool
    batch: int
    steps: int
    extra_values: int = 0  # that a unit holds, beyond what the gates and states of a built-in cell imply
    reduced_words: int = 0  # in the cell's largest round of reductions across the units
    is_ragged: bool = False  # whether some sequences may end early
    saves: bool = False  # whether forward writes the record that backward needs

    @property
    def element_bytes(self) -> int:
        return 2 if self.precision == "half" else 4

    @property
    def stages(self) -> tuple[StageShape, ...]:
        """In the order that a step runs them. Each multiplies what the one before it published."""
        gates, states, hidden, projected = self.gates, self.states, self.hidden_size, self.proj_size
        if self.backward and projected:
            return StageShape(True, projected, 1, 1, hidden, gates), StageShape(False, hidden, states, 1, projected, 1)
        if self.backward:
            return (StageShape(False, hidden, states, 1, hidden, gates),)
        cell = StageShape(False, hidden, states, gates, projected or hidden, 1)
        return (cell, StageShape(True, projected, 1, 1, hidden, 1)) if projected else (cell,)
