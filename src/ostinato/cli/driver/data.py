"""A job's tensors, and their layouts."""

import math

import torch
from torch import Tensor

from ostinato.cli.driver.flags import Job

# Standard deviations of a product for an operand of 1. The input's keep a deep stack's values near 1, so that gates
# leave their linear range; the recurrent one lets rounding errors fade from step to step.
INPUT_GAINS = {"lstm": 2.5, "gru": 1.5, "tanh": 1.0}
RECURRENT_GAIN = 0.5
VALUE_SCALE = 0.5


class Data:
    """The same on every run and device. Tensors are on the CPU, and x and dy are in the job's layout."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.lengths = job.lengths()
        self._generator = torch.Generator().manual_seed(0)
        description = job.description
        # A ReLU's sum that rounds across zero would flip a whole slope, so all terms of a unit's sum get one sign.
        self._signs = torch.where(torch.arange(description.hidden_size) % 3 == 1, -1, 1)
        self.weights = {name: self._weight(name, shape) for name, shape in description.weight_shapes.items()}
        self.x = self._sequences(description.input_size)
        self.initial = [self._normal(shape) for shape in description.state_shapes(job.batch)]
        if description.cell == "relu":
            self.x.abs_().mul_(self._signs if description.skip_input else 1)
            self.initial[0].abs_()
        self.output_gradients: list[Tensor] = []
        if job.runs_backward:
            dy = self._sequences(description.network.output_size)
            self.output_gradients = [dy, *map(self._normal, description.state_shapes(job.batch))]

    def _sequences(self, width: int) -> Tensor:
        if self.job.layout == "packed":
            return self._normal((self.job.rows, width))
        grid = self._normal((self.job.steps, self.job.batch, width))
        return grid.transpose(0, 1).contiguous() if self.job.layout == "batch_major" else grid

    def _normal(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape).normal_(0, VALUE_SCALE, generator=self._generator).to(self.job.dtype)

    def _weight(self, name: str, shape: tuple[int, ...]) -> Tensor:
        weight, cell = torch.empty(shape).uniform_(-1, 1, generator=self._generator), self.job.description.cell
        is_input = name.startswith("weight_ih")
        if len(shape) == 1:
            weight *= VALUE_SCALE
        elif cell == "relu":
            weight *= (1 + is_input) / shape[1]
        else:
            weight *= (INPUT_GAINS[cell] if is_input else RECURRENT_GAIN) * math.sqrt(3 / shape[1])
        if cell == "relu":
            weight.abs_().view(len(weight), -1).mul_(self._signs[:, None])
        return weight.to(self.job.dtype)

    def _places(self) -> tuple[Tensor, Tensor]:
        """The step and the sequence of each packed row."""
        lengths, order = self.lengths.sort(descending=True, stable=True)
        step, rank = (torch.arange(self.job.steps)[:, None] < lengths).nonzero(as_tuple=True)
        return step, order[rank]

    def packed(self, grid: Tensor) -> Tensor:
        """The rows that are not padding, step by step, with the longest sequence first."""
        return grid[self._places()]

    def grid(self, values: Tensor) -> Tensor:
        """From the job's layout to [steps, batch, width]."""
        if self.job.layout == "packed":
            return values.new_zeros(self.job.steps, self.job.batch, values.shape[1]).index_put_(self._places(), values)
        return values.transpose(0, 1) if self.job.layout == "batch_major" else values

    def repacked(self, values: Tensor) -> Tensor:
        """From the job's layout to `packed`."""
        return values if self.job.layout == "packed" else self.packed(self.grid(values))
