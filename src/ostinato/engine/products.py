"""A layer's products outside the time loop."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from ostinato.cells.tracing import trace
from ostinato.engine.call import LayerGradients
from ostinato.layer import Layer
from ostinato.matmul import columns, matmul
from ostinato.network import Weights
from ostinato.plan import Device
from ostinato.sequences import Rows

# Up to about here (an estimate) one plain kernel makes all of a layer's gradients before the host could call cuBLAS.
SHORT_ROWS, SHORT_MULTIPLIES = 256, 3e8

Product = tuple[Tensor, Tensor, Tensor]  # out = left.T @ right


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


def weight_gradients(
    layer: Layer,
    wanted: Sequence[Sequence[str]],
    x: Tensor,
    record: Tensor,
    given: LayerGradients,
    device: Device | None,
) -> list[dict[str, Tensor]]:
    """For each direction, the gradients of the wanted kinds of weight."""
    summed_kinds, parts = ("bias_ih", "bias_hh", *layer.cell.vectors), given.bias_sums
    summed = None if parts is None else (x.new_empty(parts.shape[1:]), parts)
    sums = summed[0].view(-1).split_with_sizes(layer.summed_sizes * layer.directions) if summed else ()
    found: list[dict[str, Tensor]] = [{} for _ in wanted]
    products: list[Product] = []
    for direction, kinds in enumerate(wanted):
        for kind in kinds:
            if kind in summed_kinds:
                found[direction][kind] = sums[direction * len(summed_kinds) + summed_kinds.index(kind)]
            else:
                factors = gradient_factors(layer, kind, direction, x, record, given.slots)
                found[direction][kind], own = _matrix_gradient(*factors)
                products += own
    is_short = len(x) <= SHORT_ROWS and len(x) * sum(out.numel() for out, _, _ in products) <= SHORT_MULTIPLIES
    if device and products and is_short and (parts is None or parts.is_contiguous()):
        from ostinato.kernels.portable.gradients import write_gradients

        write_gradients(products, summed, layer.precision, device)
        return found
    for product in products:
        matmul(*product, layer.precision, transpose_left=True)
    if summed and layer.dtype == summed[1].dtype:
        torch.sum(summed[1], 0, out=summed[0])
    elif summed:
        summed[0].copy_(summed[1].sum(0))
    return found


def gradient_factors(
    layer: Layer, kind: str, direction: int, x: Tensor, record: Tensor, slots: Tensor
) -> tuple[list[Tensor], Tensor]:
    """A matrix's gradient is `cat(lefts, 1).T @ right`, and its bias's is the sum of `cat(lefts, 1)` over the rows."""
    layout, hidden = layer.record, layer.hidden_size
    if kind.endswith("_ih"):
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
    return [_section(slots, direction, start, width) for start, width in sections], operand


def _matrix_gradient(lefts: list[Tensor], right: Tensor) -> tuple[Tensor, list[Product]]:
    """Room for it, and the products that fill it."""
    widths = [left.shape[1] for left in lefts]
    gradient = right.new_empty((sum(widths), right.shape[1]))
    parts = [gradient] if len(lefts) == 1 else gradient.split_with_sizes(widths)
    return gradient, [(rows, left, right) for rows, left in zip(parts, lefts, strict=True)]
