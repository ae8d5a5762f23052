"""The backward products of a large float32 layer, from gate gradients that are `GateFactors`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ostinato.engine.call import LayerGradients
from ostinato.layer import Layer
from ostinato.matmul import columns
from ostinato.network import Weights
from ostinato.plan import Device
from ostinato.product_group import Halved


def new_scales(layer: Layer, slots: Tensor) -> Tensor:
    return slots.new_empty(layer.directions, layer.gate_factors.count, len(slots))


def gate_factor(layer: Layer, given: LayerGradients, kind: str, direction: int) -> Halved:
    """The left factor for the gradient of a weight or bias of this kind."""
    assert given.scales is not None
    factors, halves = layer.gate_factors, given.slots.view(torch.float16)
    index, pitch = 0 if kind.endswith("_ih") else factors.count - 1, halves.shape[2]
    values = columns(halves, direction * pitch + index * factors.pitch, factors.pitch, layer.directions * pitch)
    return Halved(values, given.scales[direction, index])


def halve_in_place(layer: Layer, given: LayerGradients, device: Device) -> LayerGradients:
    """After a scan that has written float32 slots."""
    from ostinato.kernels.portable.halving_host import write_factors

    halved = given._replace(scales=new_scales(layer, given.slots))
    for direction in range(layer.directions):
        first = gate_factor(layer, halved, "weight_ih", direction)
        write_factors(given.slots[:, direction], layer.gate_factors, first, device)
    return halved


def write_input_gradient(
    layer: Layer, weights: Sequence[Weights], given: LayerGradients, dx: Tensor, device: Device
) -> None:
    from ostinato.kernels.portable.halving_host import halve_columns, multiply_halved

    for direction, own in enumerate(weights):
        assert own.weight_ih is not None
        left, right = gate_factor(layer, given, "weight_ih", direction), halve_columns(own.weight_ih, device)
        multiply_halved(dx.view(-1, layer.input_size), left, right, device, accumulate=direction > 0)


def matrix_gradient(layer: Layer, left: Halved, operand: Tensor, device: Device | None) -> Tensor:
    from ostinato.kernels.portable.halving_host import halve_columns, multiply_halved

    assert device is not None
    gradient = operand.new_empty(layer.gate_size, operand.shape[1])
    multiply_halved(gradient, left, halve_columns(operand, device, left.scales), device, transpose_left=True)
    return gradient
