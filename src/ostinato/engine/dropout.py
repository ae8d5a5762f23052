"""Dropout between layers, and the masks of a cell with noise."""

from typing import NamedTuple

import torch
from torch import Tensor

from ostinato.dropout import mask_bits, mix
from ostinato.layer import Layer
from ostinato.plan import Device
from ostinato.sequences import Rows, Sequences

NOISE_LAYERS = 1 << 30  # added to a layer's number, so that its noise is independent of its dropout


class Dropout(NamedTuple):
    """One call's masks. The seed is a device tensor, so that a replayed graph draws fresh ones."""

    probability: float
    seed: Tensor
    coordinates: tuple[Tensor, Tensor]  # each row's step, and its sequence's place in the caller's batch

    @classmethod
    def over(cls, sequences: Sequences, probability: float, seed: Tensor) -> "Dropout":
        step, sequence = sequences.coordinates(seed.device)
        caller_rows = sequences.caller_rows
        return cls(probability, seed, (step, sequence if caller_rows is None else caller_rows[sequence]))

    @staticmethod
    def draw_seed(where: torch.device) -> Tensor:
        return torch.randint(2**62, (1,), device=where)

    def __call__(self, data: Tensor, layer: int, device: Device | None, rows: Rows | None = None) -> Tensor:
        """Mask a layer's output or its gradient. Given a device for the kernels, this overwrites `data`.

        Only the kernels can keep to some `rows`.
        """
        threshold = round(self.probability * 2**32)
        if not threshold:
            return data
        scale = 1 / (1 - self.probability) if self.probability < 1 else 0.0
        if device is not None:
            from ostinato.kernels.dropout import drop_in_place

            rows = rows or Rows(0, len(self.coordinates[0]))
            drop_in_place(data, rows, self.seed, layer, self.coordinates, threshold, scale, device)
            return data
        step, sequence = (coordinate[:, None] for coordinate in self.coordinates)
        unit = torch.arange(data.shape[-1], device=data.device)
        keeps = mask_bits(mix, self.seed, layer, step, sequence, unit) >= threshold
        return torch.where(keeps.view(data.shape), data * scale, 0)

    def noise(self, index: int, layer: Layer, device: Device | None) -> Tensor:
        """A layer's mask, [rows, directions, hidden], of which only the zeros matter."""
        ones = self.seed.new_ones((len(self.coordinates[0]), layer.directions * layer.hidden_size), dtype=layer.dtype)
        mask = self._replace(probability=layer.cell.noise)(ones, NOISE_LAYERS + index, device)
        return mask.view(-1, layer.directions, layer.hidden_size)
