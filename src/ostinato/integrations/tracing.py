"""What a compiler or an exporter sees of a module: casts, a seed, and one operator. Dynamo traces this file."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ostinato.backends.masks import Dropout
from ostinato.compat.internals import is_exporting, is_transformed
from ostinato.engine import checks
from ostinato.engine.call import needs_gradients
from ostinato.engine.choice import current_choice
from ostinato.errors import UnsupportedError
from ostinato.integrations.operators import recurrence


def can_trace(input: Any) -> bool:
    """If not, the call is a graph break. The shapes of a packed call depend on values, and a graph has no pieces."""
    is_packed = isinstance(input, PackedSequence)
    if is_packed and is_exporting():
        raise UnsupportedError("a PackedSequence cannot be exported: pass padded input and lengths")
    recomputes = current_choice().interval is not None and torch.is_grad_enabled() and not is_exporting()
    return not (is_packed or is_transformed() or (recomputes and torch.compiler.is_dynamo_compiling()))


def run_traced(
    network: str,
    state_sizes: tuple[int, ...],
    x: Tensor,
    initial: list[Any],
    weights: list[Tensor],
    lengths: Any = None,
    resets: Any = None,
    batch_major: bool = False,
    dropout: float = 0.0,
    has_masks: bool = False,
) -> list[Tensor]:
    """The output and then the final states."""
    x, weights = checks.autocast(x), [checks.autocast(weight) for weight in weights]
    states = [checks.autocast(state) for state in _all_or_none(initial, state_sizes)]
    if lengths is not None:
        # Unlike as_tensor, tensor keeps a list's values out of the compiler's guards.
        lengths = (lengths if isinstance(lengths, Tensor) else torch.tensor(lengths)).to(x.device)
    arguments = (x, states, weights, lengths, resets)
    seed = Dropout.draw_seed(x.device) if dropout or has_masks else None
    # An exported program is mostly run for inference, and its backward pass can run forward again.
    saves = needs_gradients((x, *states, *weights)) and not is_exporting()
    choice = current_choice()
    results = recurrence(*arguments, seed, network, batch_major, dropout, choice.name, choice.portable, saves)
    return results[: 1 + len(initial)]


def run_traced_step(
    network: str, sizes: tuple[int, ...], x: Any, initial: list[Any], weights: list[Tensor]
) -> list[Tensor]:
    """A cell's new states, from a sequence of one step."""
    checks.require_tensor("input", x)
    states = [None if state is None else state.unsqueeze(0) for state in initial]
    return [state.squeeze(0) for state in run_traced(network, sizes, x.unsqueeze(0), states, weights)[1:]]


def _all_or_none(states: list[Any], widths: tuple[int, ...]) -> list[Tensor]:
    """An operator's autograd cannot see into a list that mixes tensors with None."""
    given = [state for state in states if state is not None]
    if not given:
        return []
    return [
        given[0].new_zeros(*given[0].shape[:-1], width) if state is None else state
        for state, width in zip(states, widths, strict=True)
    ]
