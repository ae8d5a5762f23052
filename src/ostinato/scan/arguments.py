"""A call of `Scan`, checked and flattened."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ostinato.compat.internals import tree_flatten
from ostinato.engine.checks import ArgumentError, checked_masks
from ostinato.scan.tracing import Subject
from ostinato.spec.sequences import restarts_of


class Arguments(NamedTuple):
    """Time is the first axis of the inputs and the masks."""

    subject: Subject
    inputs: list[Tensor]
    states: list[Any]
    steps: int
    batch: int
    reverse: bool
    lengths: Tensor | None
    resets: Tensor | None
    may_be_empty: bool  # the host cannot rule out that every length is 0

    @property
    def active(self) -> Tensor | None:
        if self.lengths is None:
            return None
        return torch.arange(self.steps, device=self.lengths.device)[:, None] < self.lengths

    @property
    def restarts(self) -> Tensor | None:
        return None if self.resets is None else restarts_of(self.resets, self.lengths, self.reverse)

    def filled_inputs(self, active: Tensor | None) -> list[Tensor]:
        return self.inputs if active is None else [with_plain_padding(own, active) for own in self.inputs]


def checked(
    step: nn.Module, xs: Any, state: Any, lengths: Any, resets: Any, batch_first: bool, reverse: bool, has_values: bool
) -> Arguments:
    (inputs, input_layout), (states, state_layout) = tree_flatten(xs), tree_flatten(state)
    if not inputs or not all(isinstance(own, Tensor) for own in inputs):
        found = next((type(own).__name__ for own in inputs if not isinstance(own, Tensor)), "no tensor")
        raise TypeError(f"xs must be a tensor, or nested tuples, lists and dicts of tensors, got {found}")
    first, leading = inputs[0], "batch and time" if batch_first else "time and batch"
    if first.dim() < 2 or any(own.shape[:2] != first.shape[:2] for own in inputs):
        shapes = ", ".join(str(list(own.shape)) for own in inputs)
        raise ArgumentError(f"every tensor of xs must start with the same axes of {leading}, got {shapes}")
    steps, batch = first.shape[:2][:: -1 if batch_first else 1]
    if not steps:
        raise ArgumentError("xs must have at least one step")
    given, may_be_empty = lengths, False
    if lengths is not None or resets is not None:
        like = first.new_empty(*first.shape[:2], 0)
        lengths, resets = checked_masks(lengths, resets, steps, (batch,), like, has_values)
    if lengths is not None:
        is_on_host = has_values and (not isinstance(given, Tensor) or given.is_cpu)
        may_be_empty = not (is_on_host and torch.as_tensor(given, device="cpu").any())
        lengths = lengths.to(first.device)
    if batch_first:
        inputs, resets = [own.transpose(0, 1) for own in inputs], None if resets is None else resets.T
    subject = Subject(step, list(step.modules()), input_layout, state_layout)
    return Arguments(subject, inputs, states, steps, batch, reverse, lengths, resets, may_be_empty)


def by_row(mask: Tensor, tensor: Tensor, otherwise: Tensor) -> Tensor:
    """`where`, with a mask over the tensor's first axes."""
    if tensor.shape[: mask.dim()] != mask.shape:
        shape = list(tensor.shape[mask.dim() - 1 :])
        raise ArgumentError(
            f"with lengths or resets, each output and each state that changes must have the batch of {mask.shape[-1]} "
            f"as its first axis, but one has shape {shape}"
        )
    mask = mask.view(*mask.shape, *[1] * (tensor.dim() - mask.dim()))
    if tensor.dtype == torch.bool:  # ONNX Runtime's `Where` takes none
        return (mask & tensor) | (~mask & otherwise)
    return torch.where(mask, tensor, otherwise)


def zeroed(tensor: Tensor, keeps: Tensor) -> Tensor:
    return by_row(keeps, tensor, tensor.new_zeros(()))


def with_plain_padding(tensor: Tensor, active: Tensor) -> Tensor:
    """The padding may hold anything, and a slope may be infinite at zeros. So it repeats a step that counts."""
    starts = active[0]
    rows = torch.where(starts, torch.arange(starts.shape[0], device=active.device), starts.int().argmax())
    stand_in = zeroed(tensor[0].detach().index_select(0, rows), starts.any().expand_as(starts))
    return by_row(active, tensor, stand_in)
