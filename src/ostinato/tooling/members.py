"""The members of a `vmap`, folded into the batch.

Data is time-major or packed rows. Sequence b of member m becomes sequence `b * members + m`, so in either layout
row r becomes row `r * members + m`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ostinato.cells.tracing import trace
from ostinato.engine.call import Call, LayerGradients, Saved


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


def weight_gradients(
    call: Call, saved: Saved, gradients: Sequence[LayerGradients], wanted: Sequence[bool], members: int
) -> list[Tensor | None]:
    """As the backward weights phase, but [members, ...]: each member's rows are summed apart."""
    network, hidden = call.stack.network, call.stack.network.hidden_size
    results: list[Tensor | None] = []
    for (kind, index, direction), want in zip(network.weight_keys, wanted, strict=True):
        if not want:
            results.append(None)
            continue
        layer, record, slots = call.stack.layers[index], saved.records[index][:, direction], gradients[index].slots
        layout, slots = layer.record, slots[:, direction]
        if kind.endswith("ih"):
            left, right = slots[:, : layer.gate_size], saved.inputs[index]
        elif kind.endswith("hh"):
            sections = [slots[:, slot * hidden :][:, :hidden] for slot in trace(layer.cell).recurrent_slots]
            left, right = torch.cat(sections, 1), record[:, layout.states[0] :][:, : layer.output_size]
        else:
            left, right = (
                slots[:, layout.projected :][:, : layer.proj_size],
                record[:, layout.unprojected :][:, :hidden],
            )
        left = left.unflatten(0, (-1, members))
        if kind.startswith("bias"):
            results.append(left.sum(0))
            continue
        if (kind, index) == ("weight_ih", 0) and (active := call.sequences.active_rows(right.device)) is not None:
            right = torch.where(active, right, 0)  # padding may hold NaN, which a zero gradient does not cancel
        results.append(left.permute(1, 2, 0) @ right.unflatten(0, (-1, members)).transpose(0, 1))
    return results
