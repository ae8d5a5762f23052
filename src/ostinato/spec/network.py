"""A stack of layers, and how its weights are named."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, Literal, NamedTuple

from torch import Tensor

from ostinato import cells
from ostinato.spec.step import HasStep, Step

Bias = bool | Literal["input", "recurrent"]
BIAS_KINDS: dict[Bias, tuple[str, ...]] = {
    True: ("bias_ih", "bias_hh"),
    False: (),
    "input": ("bias_ih",),
    "recurrent": ("bias_hh",),
}
MAX_HEADS = 32  # of a `FedNetwork`: each adds arguments to a kernel
CELLS = {"LSTM": cells.LSTM, "GRU": cells.GRU, "RNN_TANH": cells.RNN_TANH, "RNN_RELU": cells.RNN_RELU}


class Weights(NamedTuple):
    """One direction of one layer."""

    input_matrix: Tensor | None  # None where the layer takes its input as it is
    input_bias: Tensor | None
    recurrent_bias: Tensor | None
    matrices: tuple[Tensor, ...]  # of the step's products
    vectors: tuple[Tensor, ...]  # the cell's


class WeightKey(NamedTuple):
    kind: str  # such as weight_ih, or the name of a vector
    layer: int
    direction: int

    @property
    def name(self) -> str:
        return f"{self.kind}_l{self.layer}{'_reverse' * self.direction}"


@dataclass(frozen=True)
class Network(HasStep):
    """A stack of recurrent layers, without its weights."""

    step: Step
    input_size: int
    num_layers: int = 1
    bias: Bias = True
    bidirectional: bool = False
    skip_input: bool = False
    reverse: bool = False
    all_states: bool = False  # each state's history, [layers, *rows, directions * width], replaces its final value

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Kept, since every eager call needs it. It is of numbers alone, so it stays right in another process."""
        return hash((self.cell.gates, *self.state_sizes, self.input_size, self.num_layers, self.bidirectional))

    @cached_property
    def dense(self) -> "Network":
        """What the engine runs. `nn.lowering` makes its weights."""
        return self if self.step.dense is self.step else replace(self, step=self.step.dense)

    @cached_property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @cached_property
    def output_size(self) -> int:
        return self.directions * self.state_sizes[0]

    def result_shapes(self, rows: Sequence[int], state_shape: Sequence[int]) -> list[tuple[int, ...]]:
        """Of y, and of the final states or the histories. `rows` is the input's shape without its last axis."""
        leading, factor = ((self.num_layers, *rows), self.directions) if self.all_states else (state_shape, 1)
        return [(*rows, self.output_size), *((*leading, factor * size) for size in self.state_sizes)]

    def layer_input_size(self, layer: int) -> int:
        """The width of the input matrix: 0 for a layer without one, whose input is added to every gate."""
        return self.output_size if layer else 0 if self.skip_input else self.input_size

    @cached_property
    def extension(self) -> str:
        """An option of this network that `torch.nn` lacks, or an empty string."""
        used = {
            "skip_input": self.skip_input,
            "single bias": isinstance(self.bias, str),
            f"cell {self.cell.name!r}": self.cell not in CELLS.values(),
            "reverse": self.reverse,
            "return_all_states": self.all_states,
        }
        return next((name for name, is_used in used.items() if is_used), "")

    @cached_property
    def weight_kinds(self) -> tuple[tuple[str, ...], ...]:
        """The kinds of weight that each layer has."""
        before, after = (
            [own.weight for own in self.step.products if own.operand == name] for name in ("state", "cell")
        )
        kinds = (*before, *BIAS_KINDS[self.bias], *after, *self.cell.vectors)
        return tuple(
            ("weight_ih", *kinds) if self.layer_input_size(layer) else kinds for layer in range(self.num_layers)
        )

    @cached_property
    def weight_keys(self) -> tuple[WeightKey, ...]:
        """In the order of a flat list of weights."""
        places = product(range(self.num_layers), range(self.directions))
        return tuple(WeightKey(kind, *place) for place in places for kind in self.weight_kinds[place[0]])

    def weight_shape(self, key: WeightKey) -> tuple[int, ...]:
        gate_rows = self.cell.gates * self.hidden_size
        matrices = {product.weight: product.shape for product in self.step.products}
        matrices["weight_ih"] = gate_rows, self.layer_input_size(key.layer)
        return matrices.get(key.kind, (self.hidden_size if key.kind in self.cell.vectors else gate_rows,))

    @cached_property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight's `state_dict` name and shape, in the order of a flat list of weights."""
        return {key.name: self.weight_shape(key) for key in self.weight_keys}

    @cached_property
    def _positions(self) -> list[list[list[int | None]]]:
        """Where a flat list has each weight, by layer, direction and field of `Weights`."""
        kinds = (
            "weight_ih",
            *BIAS_KINDS[True],
            *(product.weight for product in self.step.products),
            *self.cell.vectors,
        )
        found = {key: position for position, key in enumerate(self.weight_keys)}
        return [
            [[found.get(WeightKey(kind, layer, d)) for kind in kinds] for d in range(self.directions)]
            for layer in range(self.num_layers)
        ]

    def layer_weights(self, weights: Sequence[Tensor], layer: int) -> list[Weights]:
        """One layer's part of a flat list of weights, a direction at a time."""
        found: Any = [[None if at is None else weights[at] for at in own] for own in self._positions[layer]]
        end = 3 + len(self.step.products)
        return [Weights._make((*own[:3], tuple(own[3:end]), tuple(own[end:]))) for own in found]


@dataclass(frozen=True)
class FedNetwork(Network):
    """One layer whose x is its cell's inputs, [heads, inputs, units]. The heads are independent, like directions."""

    heads: int = 1

    __hash__ = Network.__hash__

    @cached_property
    def directions(self) -> int:
        return self.heads

    def layer_input_size(self, layer: int) -> int:
        return 0
