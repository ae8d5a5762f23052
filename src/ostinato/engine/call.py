"""What a front end hands the engine, and what the three phases hand each other."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ostinato.backends.interface import Backend
from ostinato.backends.loop import LOOP
from ostinato.backends.masks import Dropout
from ostinato.compat.internals import allows_tf32
from ostinato.engine.choice import AUTOMATIC, Choice
from ostinato.engine.routing import Route, route
from ostinato.engine.schedule import Schedule, schedule_for
from ostinato.engine.segments import needs_segments
from ostinato.spec.network import Network
from ostinato.spec.sequences import Rows, Sequences

OptionalStates = Sequence[Tensor | None]
MASK_LAYERS = 1 << 30  # added to a layer's number, so that its step's mask is independent of its dropout


class Call(NamedTuple):
    """Everything about a checked call but x, the initial states and the weights."""

    schedule: Schedule
    sequences: Sequences
    state_shape: tuple[int, ...]  # without the width; it has layers * directions * batch elements
    dropout: float = 0.0  # 0 unless there is a layer above the first
    returns_output: bool = True  # false for a Cell class
    masks: Dropout | None = None  # once `seeded`

    @property
    def is_random(self) -> bool:
        return bool(self.dropout or ((step := self.schedule.network.step).inputs and step.cell.masks))

    def seeded(self, seed: Tensor | None) -> "Call":
        return self if seed is None else self._replace(masks=Dropout(self.dropout, seed, self.sequences))

    def dropped(self, data: Tensor, layer: int, backend: Backend, rows: Rows | None = None) -> Tensor:
        """A layer's output or its gradient, after any dropout. That may overwrite it."""
        return backend.drop(data, self.masks, layer, rows) if self.masks and self.masks.threshold else data

    def step_mask(self, index: int, backend: Backend) -> Tensor | None:
        """A layer's, if it has one: [rows, directions, hidden], of which only the zeros matter."""
        network = self.schedule.network
        if not (self.masks and network.cell.masks):
            return None
        masks = self.masks._replace(probability=network.step.mask_probability("step"))
        shape = self.sequences.rows, masks.first_direction + network.directions, network.hidden_size
        ones = masks.seed.new_ones(shape, dtype=self.schedule.dtype).flatten(1)
        mask = backend.drop(ones, masks, MASK_LAYERS + masks.first_layer + index).view(shape)
        return mask[:, masks.first_direction :].contiguous() if masks.first_direction else mask


def schedule_of(
    network: Network,
    sequences: Sequences,
    x: Tensor,
    initial: OptionalStates,
    trains: bool,
    choice: Choice,
    obstacle: str,
    kernel_obstacle: str = "",
    is_cell: bool = False,
) -> Schedule:
    """`obstacle` says what keeps PyTorch's operator from the call, if anything."""
    choice = choice if trains and not (kernel_obstacle or x.is_meta) else choice.saving_all
    chosen = route(choice, x.device, x.dtype, obstacle, torch.get_num_threads(), kernel_obstacle)
    sizes, variant = (sequences.steps, sequences.batch), (sequences.resets is None, initial[0] is None)
    if choice == AUTOMATIC and not (obstacle or needs_segments(network, sequences)):
        reason = chosen.backend.yields_to_native(network, x.dtype, *sizes, trains, is_cell)
        if is_cell and not x.is_meta and torch.is_autocast_enabled(x.device.type):
            reason = "under autocast PyTorch's cell casts its weights once for all steps"
        chosen = Route(LOOP, reason, is_native=True) if reason else chosen
    precision = chosen.backend.precision(x.dtype, x.device)
    if is_cell and precision == "tf32" and not allows_tf32("matmul"):  # PyTorch's cells follow that switch
        precision = "exact"
    return schedule_for(network, x.dtype, precision, *sizes, sequences.layout, trains, chosen, choice, variant)


def needs_gradients(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


class Saved(NamedTuple):
    """What the backward phases need, for each layer."""

    inputs: Sequence[Tensor]
    records: Sequence[Tensor]

    @property
    def made(self) -> tuple[Tensor, ...]:
        """All but x, which autograd's wiring passes as a flat list."""
        return *self.inputs[1:], *self.records

    @classmethod
    def of(cls, x: Tensor, made: Sequence[Tensor]) -> "Saved":
        """The scans expect them aligned as they were."""
        made, upper = [tensor.clone() if tensor.data_ptr() & 15 else tensor for tensor in made], len(made) // 2
        return cls([x, *made[:upper]], made[upper:])


class LayerGradients(NamedTuple):
    """What backward data leaves for backward weights."""

    slots: Tensor  # [rows, directions, pitch]
    bias_sums: Tensor | None
