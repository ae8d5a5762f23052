"""One step of one layer: its products, its extra inputs and its cell.

    x @ weight_ih ──┐                ┌──> the other states
    state[0] ── recurrent ──> cell ──┤
    masks ──────────┘                └──> projection ──> state[0]

The input's product is not part of it, since that needs no state.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from ostinato.cells import Cell


class Product(NamedTuple):
    """A learned matrix in the time loop. The product of the cell's first result takes that result's place."""

    weight: str  # the parameter's name, without its layer
    operand: Literal["state", "cell"]
    gates: int
    width: int  # results in each gate
    depth: int  # the operand's width
    blocks: int = 1  # on the diagonal of each gate's matrix; the parameter holds only those

    @property
    def shape(self) -> tuple[int, int]:
        return self.gates * self.width, self.depth // self.blocks


class Mask(NamedTuple):
    """A random input of the cell, which is zero for a unit with some probability."""

    probability: float
    redrawn: Literal["step", "call"]  # the first kind follows the input's products; the second is the last state


@dataclass(frozen=True)
class Step:
    cell: Cell
    width: int  # the cell's units
    products: tuple[Product, ...] = ()
    inputs: tuple[Mask, ...] = ()

    @classmethod
    def usual(cls, cell: Cell, width: int, proj_size: int = 0, heads: int = 1, inputs: tuple[Mask, ...] = ()) -> "Step":
        """With `torch.nn`'s products."""
        recurrent = Product("weight_hh", "state", cell.gates, width, proj_size or width, heads)
        projection = Product("weight_hr", "cell", 1, proj_size, width)
        return cls(cell, width, (recurrent, projection) if proj_size else (recurrent,), inputs)

    @cached_property
    def proj_size(self) -> int:
        return next((product.width for product in self.products if product.operand == "cell"), 0)

    @cached_property
    def state_sizes(self) -> tuple[int, ...]:
        return (self.proj_size or self.width,) + (self.width,) * (self.cell.states - 1)

    def mask_probability(self, redrawn: str) -> float:
        return next((mask.probability for mask in self.inputs if mask.redrawn == redrawn), 0.0)

    @cached_property
    def dense(self) -> "Step":
        """The form that every back end runs: a full recurrent matrix, which has zeros where this step has no weight."""
        usual = Step.usual(self.cell, self.width, self.proj_size).products
        return self if self.products == usual else replace(self, products=usual)


class HasStep:
    """Short names for a step's sizes."""

    step: Step

    @cached_property
    def cell(self) -> Cell:
        return self.step.cell

    @cached_property
    def hidden_size(self) -> int:
        return self.step.width

    @cached_property
    def proj_size(self) -> int:
        return self.step.proj_size

    @cached_property
    def state_sizes(self) -> tuple[int, ...]:
        return self.step.state_sizes
