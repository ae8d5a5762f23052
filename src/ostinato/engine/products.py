"""A layer's products outside the time loop."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from ostinato.cells.tracing import trace
from ostinato.layer import Layer
from ostinato.matmul import columns, matmul
from ostinato.network import Weights
from ostinato.sequences import Rows


def write_input_products(
    layer: Layer, weights: Sequence[Weights], x: Tensor, record: Tensor, rows: Rows | None = None
) -> None:
    x = _matrix(x, rows)
    for direction, own in enumerate(weights):
        products = _matrix(_section(record, direction, 0, layer.gate_size), rows)
        if own.weight_ih is None:
            products.unflatten(-1, (layer.cell.gates, -1)).copy_(x[..., None, :])
        else:
            matmul(products, x, own.weight_ih, layer.precision, transpose_right=True)


def write_input_gradient(
    layer: Layer, weights: Sequence[Weights], slots: Tensor, dx: Tensor, rows: Rows | None = None
) -> None:
    """Only a layer with an input matrix can keep to some `rows`."""
    dx = _matrix(dx, rows)
    for direction, own in enumerate(weights):
        if own.weight_ih is None:
            # One sum over both directions, so that it is rounded once.
            torch.sum(slots[..., : layer.gate_size].unflatten(2, (layer.cell.gates, -1)), (1, 2), out=dx)
            return
        of_products = _matrix(_section(slots, direction, 0, layer.gate_size), rows)
        matmul(dx, of_products, own.weight_ih, layer.precision, accumulate=direction > 0)


def room_for_gradients(layer: Layer, record: Tensor, consumes_record: bool) -> Tensor:
    return record if consumes_record else record.new_empty((*record.shape[:2], layer.record.gradient_pitch))


def _matrix(data: Tensor, rows: Rows | None) -> Tensor:
    matrix = data if data.dim() == 2 else data.view(-1, data.shape[-1])
    return rows.of(matrix) if rows else matrix


def _section(record: Tensor, direction: int, start: int, width: int) -> Tensor:
    _, directions, pitch = record.shape
    return columns(record, direction * pitch + start, width, directions * pitch)


def matrix_gradient(layer: Layer, kind: str, direction: int, x: Tensor, record: Tensor, slots: Tensor) -> Tensor:
    layout, hidden = layer.record, layer.hidden_size
    if kind == "weight_ih":
        operand, sections = x, [(0, layer.gate_size)]
    elif kind == "weight_hr":
        operand, sections = (
            _section(record, direction, layout.unprojected, hidden),
            [(layout.projected, layer.proj_size)],
        )
    else:
        operand = _section(record, direction, layout.states[0], layer.output_size)
        # Gates whose slots are adjacent share a product.
        runs = [
            list(run)
            for _, run in groupby(enumerate(trace(layer.cell).recurrent_slots), lambda pair: pair[1] - pair[0])
        ]
        sections = [(run[0][1] * hidden, len(run) * hidden) for run in runs]
    gradient = x.new_empty((sum(width for _, width in sections), operand.shape[1]))
    row = 0
    for start, width in sections:
        rows = gradient if len(sections) == 1 else gradient[row : row + width]
        matmul(rows, _section(slots, direction, start, width), operand, layer.precision, transpose_left=True)
        row += width
    return gradient
