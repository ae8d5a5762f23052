"""The backward products of a large float32 layer, from gate gradients that are `GateFactors`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ostinato.engine.call import LayerGradients
from ostinato.layer import Layer, rounded_up
from ostinato.matmul import section
from ostinato.network import Weights
from ostinato.plan import Device
from ostinato.product_group import Halved


def new_scales(layer: Layer, slots: Tensor) -> Tensor:
    return slots.new_empty(layer.directions, layer.gate_factors.count, rounded_up(len(slots)))


def gate_factor(layer: Layer, given: LayerGradients, kind: str, direction: int) -> Halved:
    """The left factor for the gradient of a weight or bias of this kind."""
    assert given.scales is not None
    index, pitch = layer.gate_factors.index_for(kind), layer.gate_factors.pitch
    values = section(given.slots.view(torch.float16), direction, index * pitch, pitch)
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
    """The wanted `kinds` of matrix and bias. `operands` has what each of the two matrices multiplied.

    A bias's gradient comes with the first product that has its factor.
    """
    from ostinato.kernels.portable.halving_host import multiply_transposed

    found = {kind: given.slots.new_empty(layer.gate_size) for kind in kinds if kind not in operands}
    index_for, unsummed = layer.gate_factors.index_for, list(found)
    for kind, operand in operands.items():
        biases = [bias for bias in unsummed if index_for(bias) == index_for(kind)]
        unsummed = [bias for bias in unsummed if bias not in biases]
        if kind in kinds or biases:
            right = operand if kind in kinds else operand[:, :1]  # a frozen matrix's gradient is dropped
            found[kind] = right.new_empty(layer.gate_size, right.shape[1])
            left, sums = gate_factor(layer, given, kind, direction), [found[bias] for bias in biases]
            multiply_transposed(found[kind], left, right, device, sums)
    return {kind: found[kind] for kind in kinds}
