"""ONNX's own LSTM, GRU and RNN nodes, one for each layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato.engine.autograd import split_inputs
from ostinato.errors import UnsupportedError
from ostinato.spec.network import CELLS, Network, Weights
from ostinato.spec.sequences import Sequences

# For each cell: the node, and which of PyTorch's gates each of its gates is.
NODES = {"lstm": ("LSTM", (0, 3, 1, 2)), "gru": ("GRU", (1, 0, 2)), "tanh": ("RNN", (0,)), "relu": ("RNN", (0,))}


def emit_nodes(
    network: Network, sequences: Sequences, state_shape: tuple[int, ...], inputs: Sequence[Any], dropout: float
) -> list[Tensor]:
    """The output and then the final states, from (x, *initial states, *weights)."""
    refuse_inexpressible(network, sequences)
    (x, given, weights), lengths = split_inputs(network, inputs), sequences.lengths
    is_batched = x.dim() == 3
    x = x.transpose(0, 1) if sequences.batch_major else x if is_batched else x.unsqueeze(1)
    initial = [
        x.new_zeros(state_shape[0], x.shape[1], size) if state is None else state if is_batched else state[:, None]
        for state, size in zip(given, network.state_sizes, strict=True)
    ]
    finals = []
    for layer in range(network.num_layers):
        if layer and dropout:
            x = torch.nn.functional.dropout(x, dropout)
        states = [state[layer * network.directions : (layer + 1) * network.directions] for state in initial]
        x, *final = _emit_layer(network, x, states, network.layer_weights(weights, layer), lengths)
        finals.append(final)
    results = [x.transpose(0, 1) if sequences.batch_major else x, *map(torch.cat, zip(*finals, strict=True))]
    return results if is_batched else [result.squeeze(1) for result in results]


def refuse_inexpressible(network: Network, sequences: Sequences) -> None:
    used = {
        "resets": sequences.resets is not None,
        "proj_size": network.proj_size > 0,
        f"the cell {network.cell.name!r}": network.cell not in CELLS.values(),  # ONNX's own clip is of the gates
        "reverse": network.reverse,
        "return_all_states": network.all_states,
    }
    for name, is_used in used.items():
        if is_used:
            raise UnsupportedError(f"ONNX's recurrent nodes cannot express {name}")


def _emit_layer(
    network: Network, x: Tensor, states: list[Tensor], weights: list[Weights], lengths: Tensor | None
) -> list[Tensor]:
    (steps, batch, _), hidden, name = x.shape, network.hidden_size, network.cell.name
    attributes: dict[str, Any] = {"hidden_size": hidden, "direction": ("forward", "bidirectional")[len(weights) - 1]}
    if name == "gru":
        attributes["linear_before_reset"] = 1
    if NODES[name][0] == "RNN":
        attributes["activations"] = [name.capitalize()] * len(weights)
    matrices = [torch.stack(kind) for kind in zip(*(_node_weights(network, own) for own in weights), strict=True)]
    # ONNX does not say what an empty sequence gives, so the node sees one step of it.
    node_lengths = None if lengths is None else lengths.clamp(min=1).int()
    results = torch.onnx.ops.symbolic_multi_out(
        NODES[name][0],
        [x, *matrices, node_lengths, *states],
        attributes,
        dtypes=[x.dtype] * (1 + len(states)),
        shapes=[(steps, len(weights), batch, hidden), *(state.shape for state in states)],
    )
    y, *final = (result.to(x.device) for result in results)  # the exporter makes them on the CPU
    y = y.transpose(1, 2).flatten(2)
    if lengths is None:
        return [y, *final]
    is_active = torch.arange(steps, device=x.device)[:, None, None] < lengths[:, None]
    final = [torch.where(lengths[:, None] > 0, *pair) for pair in zip(final, states, strict=True)]
    return [y.masked_fill(~is_active, 0), *final]


def _node_weights(network: Network, weights: Weights) -> tuple[Tensor, Tensor, Tensor]:
    """One direction's W, R and B."""
    recurrent, hidden, order = weights.matrices[0], network.hidden_size, NODES[network.cell.name][1]

    def reordered(weight: Tensor) -> Tensor:
        return torch.cat([weight[gate * hidden : (gate + 1) * hidden] for gate in order])

    if weights.input_matrix is None:
        of_input = torch.eye(hidden, dtype=recurrent.dtype, device=recurrent.device).repeat(len(order), 1)
    else:
        of_input = reordered(weights.input_matrix)
    biases = [
        recurrent.new_zeros(len(order) * hidden) if bias is None else reordered(bias)
        for bias in (weights.input_bias, weights.recurrent_bias)
    ]
    return of_input, reordered(recurrent), torch.cat(biases)
