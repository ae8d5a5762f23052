"""All of a network's weights in one buffer, as cuDNN and MIOpen keep them."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from ostinato.engine.checks import ArgumentError, require_tensor
from ostinato.phases.description import Description, listed_weights, require_description
from ostinato.spec.network import BIAS_KINDS, WeightKey

WeightLayout = Literal["cudnn", "miopen"]

# MIOpen's blocks (i f o g; z r n) as PyTorch numbers them. Each order is its own inverse.
MIOPEN_GATES = {"lstm": (0, 1, 3, 2), "gru": (1, 0, 2)}


class Piece(NamedTuple):
    """A weight's part of the buffer. A bias that the network lacks is there as zeros."""

    name: str
    shape: tuple[int, ...]
    gate_order: tuple[int, ...]

    def reordered(self, values: Tensor) -> Tensor:
        """A flat copy with the gates in the other side's order."""
        gates = values.reshape(len(self.gate_order), -1)
        return torch.cat([gates[gate] for gate in self.gate_order])


def pieces_of(description: Description, layout: WeightLayout) -> list[Piece]:
    """In the buffer's order. Both layouts have all matrices first, and then all biases."""
    network, gate_order = description.network, (0,)
    both_biases = BIAS_KINDS[True]
    matrices = [key for key in network.weight_keys if key.kind not in both_biases]
    places = product(range(network.num_layers), range(network.directions), both_biases)
    biases = [WeightKey(kind, layer, direction) for layer, direction, kind in places]
    if layout == "cudnn":
        return [Piece(key.name, network.weight_shape(key), gate_order) for key in matrices + biases]
    if layout != "miopen":
        raise ArgumentError(f"layout must be 'cudnn' or 'miopen', got {layout!r}")
    if network.proj_size:
        raise ArgumentError(f"the 'miopen' layout cannot hold a projection (proj_size={network.proj_size})")
    keys = sorted(matrices + biases * bool(network.bias), key=_miopen_order)
    return [Piece(key.name, network.weight_shape(key), MIOPEN_GATES.get(description.cell, gate_order)) for key in keys]


def _miopen_order(key: WeightKey) -> tuple[int, ...]:
    """A layer has the input weights of both directions before the recurrent ones."""
    return key.kind.startswith("bias"), key.layer, key.kind.endswith("hh"), key.direction


@torch.no_grad()
def flatten_weights(description: Description, weights: Mapping[str, Tensor], layout: WeightLayout) -> Tensor:
    """Weights or their gradients, given by `state_dict` name, as one new 1-D tensor."""
    require_description(description)
    first, *_ = listed_weights("weights", weights, description.network)
    parts = []
    for piece in pieces_of(description, layout):
        weight = weights[piece.name] if piece.name in weights else first.new_zeros(piece.shape)
        if weight.shape != piece.shape:
            raise ArgumentError(f"{piece.name} must have shape {list(piece.shape)}, got {list(weight.shape)}")
        parts.append(piece.reordered(weight))
    return torch.cat(parts)


@torch.no_grad()
def unflatten_weights(description: Description, flat: Tensor, layout: WeightLayout) -> dict[str, Tensor]:
    """Copies of a buffer's weights, by `state_dict` name."""
    require_description(description)
    pieces = pieces_of(description, layout)
    sizes = [math.prod(piece.shape) for piece in pieces]
    require_tensor("flat", flat)
    if flat.shape != (sum(sizes),):
        found = len(flat) if flat.dim() == 1 else f"{flat.numel()} in shape {list(flat.shape)}"
        raise ArgumentError(f"this network's {layout!r} buffer is 1-D with {sum(sizes)} elements, but flat has {found}")
    if not flat.is_floating_point():
        raise ArgumentError(f"flat must hold floating-point numbers, got {flat.dtype}")
    names = description.network.weight_shapes
    weights = {}
    for piece, part in zip(pieces, flat.split(sizes), strict=True):
        if piece.name in names:
            weights[piece.name] = piece.reordered(part).view(piece.shape)
        elif part.any():
            raise ArgumentError(f"flat has a {piece.name} that is not zero, but bias={description.bias!r} has none")
    return {name: weights[name] for name in names}


def to_flat(module: nn.Module, layout: WeightLayout) -> Tensor:
    """The weights of an LSTM, GRU or RNN as one new 1-D tensor, in the layout "cudnn" or "miopen"."""
    description = Description.of(module)
    return flatten_weights(description, {name: getattr(module, name) for name in description.weight_shapes}, layout)


@torch.no_grad()
def load_flat(module: nn.Module, flat: Tensor, layout: WeightLayout) -> None:
    """Fill an LSTM, GRU or RNN from a buffer of any float dtype, on any device. A refusal changes nothing."""
    weights = unflatten_weights(Description.of(module), flat, layout)
    parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    if derived := [name for name in weights if name not in parameters]:
        raise ArgumentError(f"{derived[0]} is computed from other parameters: load the buffer before parametrising it")
    for name, weight in weights.items():
        parameters[name].copy_(weight)
