"""The three layouts of x, y and their gradients."""

from collections.abc import Sized
from typing import Literal, get_args

import torch
from torch import Tensor

from ostinato.engine.checks import ArgumentError, Lengths, checked_lengths
from ostinato.spec.sequences import Sequences

DataLayout = Literal["time_major", "batch_major", "packed"]


def dimensions_of(layout: DataLayout) -> int:
    if layout not in get_args(DataLayout):
        raise ArgumentError(f"layout must be one of {', '.join(map(repr, get_args(DataLayout)))}, got {layout!r}")
    return 2 if layout == "packed" else 3


def sequences_of(x: Tensor, layout: DataLayout, lengths: Lengths) -> Sequences:
    if not x.numel():
        raise ArgumentError(f"input must have at least one step and one sequence, got shape {list(x.shape)}")
    if layout == "packed":
        return _packed(x, lengths)
    batch_major = layout == "batch_major"
    steps, batch = x.shape[batch_major], x.shape[not batch_major]
    checked = None if lengths is None else checked_lengths(lengths, steps, (batch,), x)
    return Sequences.padded(steps, batch, batch_major, checked)


def packed_lengths(lengths: Lengths, longest: int) -> Tensor:
    """As int64 on the CPU, if they can describe packed data."""
    if not isinstance(lengths, Sized):
        raise ArgumentError(f"packed input needs lengths, one for each sequence, got {lengths!r}")
    if isinstance(lengths, Tensor) and not lengths.is_cpu:
        raise ArgumentError(f"the lengths of packed input must be on the CPU, but are on {lengths.device}")
    checked = checked_lengths(lengths, longest, (len(lengths),), torch.empty(0, device="cpu"))
    if (checked[1:] > checked[:-1]).any():
        raise ArgumentError("the lengths of packed input must never rise; the padded layouts take them in any order")
    return checked


def _packed(x: Tensor, lengths: Lengths) -> Sequences:
    rows, checked = len(x), packed_lengths(lengths, len(x))
    if (total := int(checked.sum())) != rows:
        raise ArgumentError(f"lengths sum to {total}, but the packed input has {rows} rows")
    steps, batch = int(checked[0]), len(checked)
    if steps * batch == rows:
        return Sequences.padded(steps, batch, False)
    batch_sizes = batch - checked.bincount().cumsum(0)[:-1]
    return Sequences.packed(batch_sizes.tolist(), None, x.device, batch)
