"""The dropout mask between layers: a function of (seed, layer, step, the caller's row, unit) and nothing else.

The two functions use only integer operators on 64-bit values, so PyTorch and Triton both run them as they stand.
"""

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ostinato.spec.sequences import Sequences

Operand: TypeAlias = Any  # quoted below, because Triton would evaluate the annotation


def mix(bits: "Operand") -> "Operand":
    """A bijection of 32-bit values. The factors are below 2^31, so that no product overflows."""
    bits = bits & 0xFFFFFFFF
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D & 0xFFFFFFFF
    bits = (bits ^ (bits >> 15)) * 0x31848BAB & 0xFFFFFFFF
    return bits ^ (bits >> 16)


def mask_bits(
    mix: "Operand", seed: "Operand", layer: "Operand", step: "Operand", row: "Operand", unit: "Operand"
) -> "Operand":
    """An element is kept if these bits are at least `round(p * 2**32)`."""
    return mix(mix(mix(mix(mix(seed ^ layer) + step) ^ (seed >> 32)) + row) ^ unit)


class Dropout(NamedTuple):
    """One call's masks. The seed is a device tensor, so that a replayed graph draws fresh ones."""

    probability: float
    seed: Tensor
    sequences: Sequences
    # Where a piece lies in its call. The step is a tensor, so that all pieces share one replay.
    first_step: Tensor | None = None
    first_layer: int = 0
    first_direction: int = 0

    def of_piece(self, sequences: Sequences, step: int, layer: int, direction: int) -> "Dropout":
        return Dropout(self.probability, self.seed, sequences, torch.full_like(self.seed, step), layer, direction)

    @property
    def coordinates(self) -> tuple[Tensor, Tensor]:
        """Each row's step, and its sequence's place in the caller's batch."""
        step, sequence = self.sequences.coordinates(self.seed.device)
        step, caller_rows = step if self.first_step is None else step + self.first_step, self.sequences.caller_rows
        return step, sequence if caller_rows is None else caller_rows[sequence]

    @staticmethod
    def draw_seed(where: torch.device) -> Tensor:
        return torch.randint(2**62, (1,), device=where)

    @property
    def threshold(self) -> int:
        return round(self.probability * 2**32)

    @property
    def scale(self) -> float:
        return 1 / (1 - self.probability) if self.probability < 1 else 0.0
