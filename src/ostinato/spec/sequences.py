"""Where the row of (step, sequence) lies in a batch, and which rows count."""

from array import array
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_ROWS = 2**31 - 2**16  # kernels number rows in 32 bits, and count a little past the last


class Span(NamedTuple):
    """Some consecutive steps."""

    first: int
    steps: int


class Rows(NamedTuple):
    """Equal runs of rows, evenly spaced."""

    first: int
    length: int
    runs: int = 1
    stride: int = 0

    def of(self, matrix: Tensor) -> Tensor:
        """A view [length, width], or [runs, length, width] if there are several."""
        pitch, skipped = matrix.stride(0), int(self.runs == 1)
        shape, strides = (self.runs, self.length, matrix.shape[1]), (self.stride * pitch, pitch, 1)
        return matrix.as_strided(shape[skipped:], strides[skipped:], matrix.storage_offset() + self.first * pitch)


class Sequences(NamedTuple):
    """The layout of a batch whose data is a contiguous matrix with one row for each (step, sequence).

    Padded data has that row at `step * step_stride + sequence * batch_stride`, and packed data at
    `offsets[step] + sequence`.
    """

    steps: int
    batch: int
    rows: int
    step_stride: int
    batch_stride: int
    lengths: Tensor | None = None  # int64 [batch]
    resets: Tensor | None = None  # bool [rows]
    offsets: Tensor | None = None  # int64 [steps + 1]
    caller_rows: Tensor | None = None  # int64 [batch]: where the caller had each sequence before packing sorted it
    host_offsets: Any = None  # an array of the same
    batch_major: bool = False

    @classmethod
    def padded(
        cls, steps: int, batch: int, batch_major: bool, lengths: Tensor | None = None, resets: Tensor | None = None
    ) -> "Sequences":
        step_stride, batch_stride = (1, steps) if batch_major else (batch, 1)
        return cls(steps, batch, steps * batch, step_stride, batch_stride, lengths, resets, batch_major=batch_major)

    @classmethod
    def packed(
        cls, batch_sizes: list[int], caller_rows: Tensor | None, device: torch.device, batch: int = 0
    ) -> "Sequences":
        """`batch` is needed only if there are empty sequences, which come last."""
        offsets = array("q", accumulate(batch_sizes, initial=0))
        sent = send_to(torch.frombuffer(offsets, dtype=torch.int64), device)
        caller_rows = None if caller_rows is None else caller_rows.to(device, torch.int64).contiguous()
        return cls(len(batch_sizes), batch or offsets[1], offsets[-1], 0, 1, None, None, sent, caller_rows, offsets)

    @property
    def layout(self) -> str:
        return "packed" if self.offsets is not None else "dense" if self.lengths is None else "lengths"

    @property
    def grid(self) -> tuple[int, ...]:
        """The rows as axes."""
        padded = (self.batch, self.steps) if self.batch_major else (self.steps, self.batch)
        return padded if self.offsets is None else (self.rows,)

    def rows_in(self, span: Span) -> Rows:
        if self.host_offsets:
            first = self.host_offsets[span.first]
            return Rows(first, self.host_offsets[span.first + span.steps] - first)
        if self.step_stride == self.batch:
            return Rows(span.first * self.batch, span.steps * self.batch)
        return Rows(span.first, span.steps, self.batch, self.batch_stride)

    def coordinates(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The step and the sequence of every row."""
        row = torch.arange(self.rows, device=device)
        if self.offsets is None:
            return row // self.step_stride % self.steps, row // self.batch_stride % self.batch
        step = torch.searchsorted(self.offsets, row, right=True) - 1
        return step, row - self.offsets[step]

    def active_rows(self, device: torch.device) -> Tensor | None:
        """A mask [rows, 1] that is false on padding, or None where there is no padding."""
        if self.lengths is None:
            return None
        step = torch.arange(self.steps, device=device)
        mask = step[:, None] < self.lengths if self.batch_stride == 1 else step < self.lengths[:, None]
        return mask.reshape(-1, 1)


def restarts_of(resets: Tensor, lengths: Tensor | None, is_reversed: bool) -> Tensor:
    """Where the states are zeroed before the step, [steps, batch]. In reverse, that is the step before a mark."""
    if lengths is None and not is_reversed:
        return resets
    steps = resets.shape[0]  # a slice of `steps - 1` would put a bound on an exported length
    marked = torch.arange(steps, device=resets.device) + int(is_reversed)
    is_inside = marked[:, None] < (steps if lengths is None else lengths)
    return resets.index_select(0, marked.where(marked < steps, 0)) & is_inside


def send_to(values: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to a device without waiting for it. Pinned memory makes that legal in a graph capture."""
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)
