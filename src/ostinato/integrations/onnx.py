"""A layer as ONNX's own LSTM, GRU or RNN node, where one can express it."""

from typing import Any

import torch
from torch import Tensor

from ostinato.engine.call import Call
from ostinato.integrations.decomposition import looped_layer, without_padding
from ostinato.spec.network import CELLS, Network, Weights

# For each cell: the node, and which of PyTorch's gates each of its gates is.
NODES = {"lstm": ("LSTM", (0, 3, 1, 2)), "gru": ("GRU", (1, 0, 2)), "tanh": ("RNN", (0,)), "relu": ("RNN", (0,))}
NODE_DTYPES = (torch.float32, torch.float16)  # ONNX Runtime's nodes take no others


def onnx_layer(call: Call, index: int, x: Tensor, states: list[Tensor], weights: list[Weights]) -> list[Tensor]:
    """A `LayerForm`."""
    if not _has_node(call):
        return looped_layer(call, index, x, states, weights)
    network, lengths = call.schedule.network, call.sequences.lengths
    (steps, batch, _), hidden, name = x.shape, network.hidden_size, network.cell.name
    direction = "bidirectional" if network.bidirectional else "reverse" if network.reverse else "forward"
    attributes: dict[str, Any] = {"hidden_size": hidden, "direction": direction}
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
    y = without_padding(y.transpose(1, 2).flatten(2), call.sequences)
    if network.all_states:
        return [y, y]
    if lengths is not None:
        final = [torch.where(lengths[:, None] > 0, *pair) for pair in zip(final, states, strict=True)]
    return [y, *final]


def _has_node(call: Call) -> bool:
    """ONNX's own clip is of the gates, so it is not `cell_clip`. A node returns no history but that of h."""
    network = call.schedule.network
    return (
        network.cell in CELLS.values()
        and call.schedule.dtype in NODE_DTYPES
        and call.sequences.resets is None
        and not network.proj_size
        and not (network.all_states and network.cell.states > 1)
    )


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
