"""The backward products of a large float32 layer, from gate gradients that are `GateFactors`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ostinato.engine.call import LayerGradients
from ostinato.layer import Layer, rounded_up
from ostinato.matmul import columns
from ostinato.network import Weights
from ostinato.plan import Device
from ostinato.product_group import Halved


def new_scales(layer: Layer, slots: Tensor) -> Tensor:
    return slots.new_empty(layer.directions, layer.gate_factors.count, rounded_up(len(slots)))


def gate_factor(layer: Layer, given: LayerGradients, kind: str, direction: int) -> Halved:
    """The left factor for the gradient of a weight or bias of this kind."""
    assert given.scales is not None
    factors, halves = layer.gate_factors, given.slots.view(torch.float16)
    index, pitch = 0 if kind.endswith("_ih") else factors.count - 1, halves.shape[2]
    values = columns(halves, direction * pitch + index * factors.pitch, factors.pitch, layer.directions * pitch)
    return Halved(values, given.scales[direction, index, : len(values)])


def halved_after_scan(layer: Layer, given: LayerGradients, device: Device) -> LayerGradients:
    from ostinato.kernels.portable.gate_factors import halve_in_place

    halve_in_place(given.slots, scales := new_scales(layer, given.slots), layer.gate_factors, device)
    return given._replace(scales=scales)


def write_input_gradient(
    layer: Layer, weights: Sequence[Weights], given: LayerGradients, dx: Tensor, device: Device
) -> None:
    from ostinato.kernels.portable.halving_host import halve_columns, multiply_halved

    for direction, own in enumerate(weights):
        assert own.weight_ih is not None
        left, right = gate_factor(layer, given, "weight_ih", direction), halve_columns(own.weight_ih, device)
        multiply_halved(dx.view(-1, layer.input_size), left, right, device, accumulate=direction > 0)


def weight_gradients(
    layer: Layer,
    kinds: Sequence[str],
    direction: int,
    operands: dict[str, Tensor],
    given: LayerGradients,
    device: Device,
) -> dict[str, Tensor]:
    """Of some among the two matrices, by whose kinds `operands` goes, and their biases."""
    from ostinato.kernels.portable.halving_host import multiply_transposed

    found = {kind: given.slots.new_empty(layer.gate_size) for kind in kinds if kind not in operands}
    matrix_of = {"bias_ih": "weight_ih", "bias_hh": "weight_hh" if layer.gate_factors.count > 1 else "weight_ih"}
    for kind, operand in operands.items():
        biases = [found[bias] for bias, matrix in matrix_of.items() if bias in found and matrix == kind]
        if kind in kinds or biases:
            right = operand if kind in kinds else operand[:, :1]  # a frozen matrix's gradient is dropped
            found[kind] = right.new_empty(layer.gate_size, right.shape[1])
            multiply_transposed(found[kind], gate_factor(layer, given, kind, direction), right, device, biases)
    return {kind: found[kind] for kind in kinds}
