"""From the plain arguments of a traced call back to a checked request."""

import json
from functools import cache

from torch import Tensor

from ostinato import checks
from ostinato.engine.run import Request
from ostinato.network import Network, network_for
from ostinato.sequences import Sequences

TO_JSON = {"(": "[", ")": "]", "'": '"', "True": "true", "False": "false", "None": "null", "inf": "Infinity"}


@cache
def network_from(text: str) -> Network:
    """`text` is the repr of the arguments of `network_for`, which Dynamo can make and a saved graph can hold."""
    for python, other in TO_JSON.items():
        text = text.replace(python, other)
    return network_for(*(tuple(value) if isinstance(value, list) else value for value in json.loads(text))).runnable


def request_from(
    x: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    lengths: Tensor | None,
    resets: Tensor | None,
    description: str,
    batch_major: bool,
    dropout: float,
    is_symbolic: bool,
) -> Request:
    """`states` is empty for zeros. Symbolic tensors have no values to check, and must gain no bound on a size."""
    network = network_from(description)
    checks.check_input(x, (2, 3), network, is_symbolic)
    checks.check_weights(weights, x, network)
    steps, batch_shape = checks.padded_shape(x, batch_major)
    initial, state_shape = (
        checks.unpack_states(None, network.cell.states),
        (network.num_layers * network.directions, *batch_shape),
    )
    initial[: len(states)] = states
    checks.check_states(initial, state_shape, x, network)
    lengths, resets = checks.checked_masks(lengths, resets, steps, batch_shape, x, not is_symbolic)
    resets = None if resets is None else resets.contiguous()
    sequences = Sequences.padded(steps, batch_shape[0] if batch_shape else 1, batch_major, lengths, resets)
    return Request(network, sequences, x, initial, weights, state_shape, dropout, True, batch_major)
