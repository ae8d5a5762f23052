"""A layer's products outside the time loop."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ostinato.backends.gemm import INPUT_GRADIENT, INPUT_PRODUCT, ColumnSum, Gemm
from ostinato.backends.interface import Backend
from ostinato.cells.tracing import trace
from ostinato.engine.call import LayerGradients
from ostinato.spec.layer import Layer
from ostinato.spec.network import Weights
from ostinato.spec.sequences import Rows


def input_products(
    layer: Layer, weights: Sequence[Weights], x: Tensor, record: Tensor, rows: Rows | None = None
) -> list[Gemm]:
    """One for each direction."""
    return [
        Gemm(gates, (_matrix(x),), (matrix,), rows) for gates, matrix in _gates_and_matrices(layer, weights, record)
    ]


def input_gradient(
    layer: Layer, weights: Sequence[Weights], slots: Tensor, dx: Tensor, rows: Rows | None = None
) -> Gemm:
    lefts, rights = zip(*_gates_and_matrices(layer, weights, slots), strict=True)
    return Gemm(_matrix(dx), lefts, rights, rows)


def _gates_and_matrices(layer: Layer, weights: Sequence[Weights], record: Tensor) -> list[tuple[Tensor, Any]]:
    return [(section(record, direction, 0, layer.gate_size), own.input_matrix) for direction, own in enumerate(weights)]


def write_input_products(layer: Layer, weights: Sequence[Weights], x: Tensor, record: Tensor, backend: Backend) -> None:
    if layer.input_size:
        backend.multiply(input_products(layer, weights, x, record), INPUT_PRODUCT, layer.precision)
    elif layer.is_fed:
        _inputs_in(layer, record).copy_(x.view(len(record), layer.directions, -1))
    else:
        _by_gate(layer, record).copy_(_matrix(x)[:, None, None])


def write_input_gradient(layer: Layer, weights: Sequence[Weights], slots: Tensor, dx: Tensor, backend: Backend) -> None:
    if layer.input_size:
        backend.multiply([input_gradient(layer, weights, slots, dx)], INPUT_GRADIENT, layer.precision)
    elif layer.is_fed:
        dx.view(len(slots), layer.directions, -1).copy_(_inputs_in(layer, slots))
    else:  # one sum over both directions, so that it is rounded once
        torch.sum(_by_gate(layer, slots), (1, 2), out=_matrix(dx))


def room_for_gradients(layer: Layer, record: Tensor, consumes_record: bool) -> Tensor:
    return record if consumes_record else record.new_empty((*record.shape[:2], layer.record.gradient_pitch))


def section(record: Tensor, direction: int, start: int, width: int) -> Tensor:
    """Some of a direction's columns in a contiguous tensor [rows, directions, pitch]. Slicing costs the host more."""
    rows, directions, pitch = record.shape
    return record.as_strided(
        (rows, width), (directions * pitch, 1), record.storage_offset() + direction * pitch + start
    )


def _matrix(data: Tensor) -> Tensor:
    return data if data.dim() == 2 else data.view(-1, data.shape[-1])


def _inputs_in(layer: Layer, record: Tensor) -> Tensor:
    return record[..., : layer.cell.inputs * layer.hidden_size]


def _by_gate(layer: Layer, record: Tensor) -> Tensor:
    return record[..., : layer.gate_size].unflatten(2, (layer.cell.gates, -1))


class WeightGradients(NamedTuple):
    """Room for a layer's gradients, and the work that fills it."""

    by_kind: list[dict[str, Tensor]]  # for each direction
    products: list[Gemm]
    column_sums: list[ColumnSum]


def weight_gradients(
    layer: Layer, wanted: Sequence[Sequence[str]], x: Tensor, record: Tensor, given: LayerGradients
) -> WeightGradients:
    summed_kinds, parts = ("bias_ih", "bias_hh", *layer.cell.vectors), given.bias_sums
    column_sums = [] if parts is None else [ColumnSum(x.new_empty(parts.shape[1:]), parts)]
    sums = column_sums[0].out.view(-1).split_with_sizes(layer.summed_sizes * layer.directions) if column_sums else ()
    found: list[dict[str, Tensor]] = [{} for _ in wanted]
    products: list[Gemm] = []
    for direction, kinds in enumerate(wanted):
        for kind in kinds:
            if kind in summed_kinds:
                found[direction][kind] = sums[direction * len(summed_kinds) + summed_kinds.index(kind)]
            else:
                lefts = slot_sections(layer, kind, direction, given.slots)
                found[direction][kind], own = _matrix_gradient(lefts, operand_of(layer, kind, direction, x, record))
                products += own
    return WeightGradients(found, products, column_sums)


def operand_of(layer: Layer, kind: str, direction: int, x: Tensor, record: Tensor) -> Tensor:
    """What a matrix of this kind has multiplied."""
    if kind.endswith("_ih"):
        return x
    if kind == "weight_hr":
        return section(record, direction, layer.record.unprojected, layer.hidden_size)
    return section(record, direction, layer.record.states[0], layer.output_size)


def slot_sections(layer: Layer, kind: str, direction: int, slots: Tensor) -> list[Tensor]:
    """A matrix's gradient is `cat(these, 1).T @ operand`, and its bias's is the sum of their rows."""
    if kind == "weight_hr":
        return [section(slots, direction, layer.record.projected, layer.proj_size)]
    # Gates whose slots are adjacent share a product.
    hidden = layer.hidden_size
    numbered = enumerate(range(layer.cell.gates) if kind.endswith("_ih") else trace(layer.cell).recurrent_slots)
    runs = [list(run) for _, run in groupby(numbered, lambda pair: pair[1] - pair[0])]
    return [section(slots, direction, run[0][1] * hidden, len(run) * hidden) for run in runs]


def _matrix_gradient(lefts: list[Tensor], right: Tensor) -> tuple[Tensor, list[Gemm]]:
    """Room for it, and the products that fill it."""
    widths = [left.shape[1] for left in lefts]
    gradient = right.new_empty((sum(widths), right.shape[1]))
    parts = [gradient] if len(lefts) == 1 else gradient.split_with_sizes(widths)
    return gradient, [Gemm(rows, (left,), (right,)) for rows, left in zip(parts, lefts, strict=True)]
