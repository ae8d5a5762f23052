"""The members of a `vmap`, folded into the batch.

Data is time-major or packed rows. Sequence b of member m becomes sequence `b * members + m`, so in either layout
row r becomes row `r * members + m`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ostinato.backends.blas import pytorch_would_round
from ostinato.engine.call import Call, LayerGradients, Saved
from ostinato.engine.phases import input_rows
from ostinato.engine.products import operand_of, slot_sections


def fold(tensor: Tensor | None, dim: int | None, axis: int, members: int) -> Tensor | None:
    """Merge the members, which lie along `dim` or all share the tensor, into its `axis` of rows or sequences."""
    if tensor is None:
        return None
    if dim is None:
        tensor, dim = tensor.expand(members, *tensor.shape), 0
    return tensor.movedim(dim, axis + 1).flatten(axis, axis + 1)


def unfold(tensor: Tensor | None, axis: int, members: int) -> Tensor | None:
    """The inverse of `fold`, with the members first."""
    return None if tensor is None else tensor.unflatten(axis, (-1, members)).movedim(axis + 1, 0)


def member_gradients(
    call: Call, saved: Saved, gradients: Sequence[LayerGradients], wanted: Sequence[bool], members: int
) -> list[Tensor | None]:
    """As the backward weights phase, but [members, ...]: each member's rows are summed apart."""
    inputs = [input_rows(call, saved, index) for index in range(len(gradients))]

    def gradient(kind: str, index: int, direction: int) -> Tensor:
        layer = call.schedule.layers[index]
        lefts = slot_sections(layer, kind, direction, gradients[index].slots)
        left = (lefts[0] if len(lefts) == 1 else torch.cat(lefts, 1)).unflatten(0, (-1, members))
        right = operand_of(layer, kind, direction, inputs[index], saved.records[index])
        if kind.startswith("bias"):
            return left.sum(0)
        if pytorch_would_round(call.schedule.precision, left):
            left, right = left.double(), right.double()
        return (left.permute(1, 2, 0) @ right.unflatten(0, (-1, members)).transpose(0, 1)).to(inputs[index].dtype)

    keys = call.schedule.network.weight_keys
    return [gradient(*key) if want else None for key, want in zip(keys, wanted, strict=True)]
