"""What a back end plans for: the sizes of one pass over one layer."""

from typing import NamedTuple

from ostinato.cells.tracing import trace
from ostinato.spec.layer import Layer, Precision
from ostinato.spec.sizes import next_power_of_two

FEW_STEPS = 3  # too few to repay a copy of the weights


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

    @classmethod
    def of(
        cls, layer: Layer, backward: bool, batch: int, steps: int, is_ragged: bool, saves: bool, all_states: bool
    ) -> "Problem":
        """Plans change slowly with the length, so calls of similar lengths share a problem."""
        cell, traced = layer.cell, trace(layer.cell)
        fusable_size = 0 if cell.masks else layer.input_size  # a mask comes in beside the input products
        sizes = cell.gates, cell.states, fusable_size, layer.hidden_size, layer.proj_size, layer.directions
        extra = max(0, traced.slots - cell.gates - 1) + len(cell.vectors) + cell.states * all_states
        steps = steps if steps <= FEW_STEPS else next_power_of_two(steps)
        return cls(*sizes, layer.precision, backward, batch, steps, extra, traced.reduced_words, is_ragged, saves)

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
