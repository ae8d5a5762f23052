"""The backward products of a large float32 layer, from gate gradients that are `GateFactors`."""

from collections.abc import Sequence
from itertools import groupby

from torch import Tensor

from ostinato.engine.call import LayerGradients
from ostinato.layer import Layer, rounded_up
from ostinato.network import Weights
from ostinato.plan import Device
from ostinato.product_group import Halved


def new_scales(layer: Layer, slots: Tensor) -> Tensor:
    return slots.new_empty(layer.directions, layer.gate_factors.count, rounded_up(len(slots)))


def gate_factor(layer: Layer, given: LayerGradients, kind: str, direction: int) -> Halved:
    """The left factor for the gradient of a weight or bias of this kind."""
    from ostinato.kernels.portable.gate_factors import factor_values

    assert given.scales is not None
    values = factor_values(given.slots, layer.gate_factors, kind, direction)
    return Halved(values, given.scales[direction, layer.gate_factors.index_for(kind), : len(values)])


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

    Those that have the same left factor are made together.
    """
    from ostinato.kernels.portable.halving_host import multiply_transposed

    found: dict[str, Tensor] = {}
    index_for, new_empty = layer.gate_factors.index_for, given.slots.new_empty
    for _, [*own] in groupby(sorted(kinds, key=index_for), index_for):
        rights = {kind: operands[kind] for kind in own if kind in operands}
        rights = rights or {"dropped": operands["weight_hh"][:, :1]}  # the biases of frozen matrices need one too
        matrices = {kind: new_empty(layer.gate_size, right.shape[1]) for kind, right in rights.items()}
        biases = {kind: new_empty(layer.gate_size) for kind in own if kind not in operands}
        left = gate_factor(layer, given, own[0], direction)
        multiply_transposed([*matrices.values()], left, [*rights.values()], device, [*biases.values()])
        found |= matrices | biases
    return {kind: found[kind] for kind in kinds}
