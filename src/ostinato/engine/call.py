"""What the three phases are given, and what they hand each other."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ostinato.engine.dropout import Dropout
from ostinato.engine.selection import Stack
from ostinato.sequences import Sequences

OptionalStates = Sequence[Tensor | None]


class Call(NamedTuple):
    """Everything about a call but its differentiable tensors."""

    stack: Stack
    sequences: Sequences
    dropout: Dropout | None
    state_shape: tuple[int, ...]  # without the width; it has layers * directions * batch elements
    returns_output: bool = True


class Saved(NamedTuple):
    """What the backward phases need, for each layer."""

    inputs: Sequence[Tensor]
    records: Sequence[Tensor]


class LayerGradients(NamedTuple):
    """What backward data leaves for backward weights."""

    slots: Tensor  # [rows, directions, pitch]
    bias_sums: Tensor | None
