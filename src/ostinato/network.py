"""What a network is: its sizes and options, and how its weights are named."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from math import copysign, inf
from numbers import Real
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ostinato import cells
from ostinato.cells import Cell
from ostinato.cells.builtin import ClippedLSTM
from ostinato.cells.freezing import thaw
from ostinato.cells.regularisers import with_recurrent_dropout, with_zoneout

Bias = bool | Literal["input", "recurrent"]
BIAS_KINDS: dict[Bias, tuple[str, ...]] = {
    True: ("bias_ih", "bias_hh"),
    False: (),
    "input": ("bias_ih",),
    "recurrent": ("bias_hh",),
}
FLOAT32_MAX = torch.finfo(torch.float32).max
CELLS = {"LSTM": cells.LSTM, "GRU": cells.GRU, "RNN_TANH": cells.RNN_TANH, "RNN_RELU": cells.RNN_RELU}


class Weights(NamedTuple):
    """One direction of one layer. The fields are named and ordered as in `torch.nn`."""

    weight_ih: Tensor | None  # None where the layer takes its input as it is
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None
    vectors: tuple[Tensor, ...] = ()  # the cell's


class WeightKey(NamedTuple):
    kind: str  # a field of `Weights`, or the name of a vector
    layer: int
    direction: int

    @property
    def name(self) -> str:
        return f"{self.kind}_l{self.layer}{'_reverse' * self.direction}"


@dataclass(frozen=True)
class Network:
    """A stack of recurrent layers, without its weights."""

    cell: Cell
    input_size: int
    hidden_size: int
    num_layers: int = 1
    bias: Bias = True
    bidirectional: bool = False
    proj_size: int = 0
    skip_input: bool = False
    reverse: bool = False
    heads: int = 1
    recurrent_dropout: float = 0.0
    all_states: bool = False  # each state's history, [layers, *rows, directions * width], replaces its final value

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Kept, since every eager call needs it. It is of numbers alone, so it stays right in another process."""
        sizes = (self.cell.gates, self.cell.states, self.input_size, self.hidden_size, self.num_layers, self.proj_size)
        return hash((*sizes, self.bidirectional, self.reverse, self.all_states))

    @cached_property
    def runnable(self) -> "Network":
        """What the engine runs. For heads and recurrent dropout, `nn.options` adapts a call to it."""
        cell = with_recurrent_dropout(self.cell, self.recurrent_dropout) if self.recurrent_dropout else self.cell
        return (
            self if cell is self.cell and self.heads == 1 else replace(self, cell=cell, heads=1, recurrent_dropout=0.0)
        )

    @cached_property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @cached_property
    def state_sizes(self) -> tuple[int, ...]:
        """The width of each state. The first is the output, which a projection narrows."""
        return (self.proj_size or self.hidden_size,) + (self.hidden_size,) * (self.cell.states - 1)

    @cached_property
    def output_size(self) -> int:
        return self.directions * self.state_sizes[0]

    def state_result_shapes(self, rows: Sequence[int], state_shape: Sequence[int]) -> list[tuple[int, ...]]:
        """Of the final states, or of the histories. `rows` is the input's shape without its last axis."""
        if self.all_states:
            return [(self.num_layers, *rows, self.directions * size) for size in self.state_sizes]
        return [(*state_shape, size) for size in self.state_sizes]

    def layer_input_size(self, layer: int) -> int:
        """The width of the input matrix: 0 for a layer without one, whose input is added to every gate."""
        return self.output_size if layer else 0 if self.skip_input else self.input_size

    @cached_property
    def extension(self) -> str:
        """An option of this network that `torch.nn` lacks, or an empty string."""
        used = {
            "skip_input": self.skip_input,
            "single bias": isinstance(self.bias, str),
            "cell_clip": isinstance(self.cell.function, ClippedLSTM),
            f"cell {self.cell.name!r}": self.cell not in CELLS.values(),
            "reverse": self.reverse,
            "return_all_states": self.all_states,
        }
        return next((name for name, is_used in used.items() if is_used), "")

    @cached_property
    def weight_kinds(self) -> tuple[tuple[str, ...], ...]:
        """The kinds of weight that each layer has."""
        kinds = ("weight_hh", *BIAS_KINDS[self.bias]) + ("weight_hr",) * (self.proj_size > 0) + self.cell.vectors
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
        matrices = {
            "weight_ih": (gate_rows, self.layer_input_size(key.layer)),
            "weight_hh": (gate_rows, self.state_sizes[0] // self.heads),
            "weight_hr": (self.proj_size, self.hidden_size),
        }
        return matrices.get(key.kind, (self.hidden_size if key.kind in self.cell.vectors else gate_rows,))

    @cached_property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight's `state_dict` name and shape, in the order of a flat list of weights."""
        return {key.name: self.weight_shape(key) for key in self.weight_keys}

    @cached_property
    def _positions(self) -> list[list[list[int | None]]]:
        """Where a flat list has each weight, by layer, direction and field of `Weights`, with the vectors last."""
        kinds = (*Weights._fields[:-1], *self.cell.vectors)
        found = {key: position for position, key in enumerate(self.weight_keys)}
        return [
            [[found.get(WeightKey(kind, layer, d)) for kind in kinds] for d in range(self.directions)]
            for layer in range(self.num_layers)
        ]

    def layer_weights(self, weights: Sequence[Tensor], layer: int) -> list[Weights]:
        """One layer's part of a flat list of weights, a direction at a time."""
        found: Any = [[None if at is None else weights[at] for at in own] for own in self._positions[layer]]
        return [Weights._make((*own[:5], tuple(own[5:]))) for own in found]


@cache
def network_for(
    mode: str,
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    bias: Bias = True,
    bidirectional: bool = False,
    proj_size: int = 0,
    skip_input: bool = False,
    cell_clip: tuple[float, float] | None = None,
    clamp_nan: bool = False,
    reverse: bool = False,
    heads: int = 1,
    recurrent_dropout: float = 0.0,
    zoneout: float = 0.0,
    training: bool = True,
    all_states: bool = False,
) -> Network:
    """`mode` is `torch.nn`'s name for the cell, or a frozen cell. This checks the options that `torch.nn` lacks."""
    definition = CELLS.get(mode) or thaw(mode)
    if skip_input and input_size != hidden_size:
        raise ValueError(f"skip_input needs input_size equal to hidden_size, got {input_size} and {hidden_size}")
    if cell_clip is not None:
        if definition is not cells.LSTM:
            raise ValueError(f"cell_clip needs an LSTM, but the cell is {definition.name!r}")
        definition = replace(definition, function=ClippedLSTM(*clip_bounds(cell_clip), bool(clamp_nan)))
    elif clamp_nan:
        raise ValueError("clamp_nan needs cell_clip")
    if reverse and bidirectional:
        raise ValueError("reverse cannot be combined with bidirectional")
    if heads < 1 or hidden_size % heads:
        raise ValueError(f"heads must be a positive divisor of hidden_size {hidden_size}, got {heads}")
    if proj_size % heads:
        raise ValueError(f"heads must be a divisor of proj_size {proj_size}, got {heads}")
    if proj_size and (recurrent_dropout or zoneout):
        raise ValueError("proj_size cannot be combined with recurrent_dropout or zoneout")
    if zoneout:
        definition = with_zoneout(definition, zoneout, training)
    # The cache takes numpy.int64(5) for 5 and 1 for True, so only plain values may be stored.
    return Network(
        definition,
        int(input_size),
        int(hidden_size),
        int(num_layers),
        checked_bias(bias),
        bool(bidirectional),
        int(proj_size),
        bool(skip_input),
        bool(reverse),
        int(heads),
        float(recurrent_dropout * training),
        bool(all_states),
    )


def checked_bias(bias: Any) -> Bias:
    if bias not in BIAS_KINDS:
        raise ValueError(f"bias must be True, False, 'input' or 'recurrent', got {bias!r}")
    return next(kind for kind in BIAS_KINDS if kind == bias)


def clip_bounds(cell_clip: Any) -> tuple[float, float]:
    """`cell_clip` as a hashable pair. A bound past float32's range, such as C's DBL_MAX, means none."""
    is_pair = isinstance(cell_clip, tuple | list) and len(cell_clip) == 2
    if not (is_pair and all(isinstance(bound, Real) for bound in cell_clip) and cell_clip[0] <= cell_clip[1]):
        raise ValueError(f"cell_clip must be two numbers (low, high) with low <= high, got {cell_clip!r}")
    low, high = (copysign(inf, bound) if abs(bound) > FLOAT32_MAX else float(bound) for bound in cell_clip)
    return low, high
