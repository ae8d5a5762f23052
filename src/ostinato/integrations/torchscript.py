"""TorchScript cannot record a kernel. A trace gets `torch.nn`'s forward, which is written to be traced."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from ostinato.engine.choice import current_choice
from ostinato.errors import UnsupportedError

USE_EXPORT = (
    "use torch.export.export, and then ostinato.decompose for a program that runs without ostinato; "
    "for ONNX, use torch.onnx.export with dynamo=True"
)


def require_traceable(extension: str) -> None:
    """`extension` is what `torch.nn` lacks for this call, if anything."""
    if extension:
        raise UnsupportedError(f"torch.jit.trace records PyTorch's operator, which has no {extension}: {USE_EXPORT}")
    if (name := current_choice().name) not in ("auto", "native"):
        raise UnsupportedError(f'torch.jit.trace cannot record algorithm "{name}": trace outside ostinato.algorithm')


def script_refusal(extension: str) -> UnsupportedError:
    """`extension` is what keeps `restore` from the module, if anything."""
    if extension:
        return UnsupportedError(f"torch.jit.script cannot compile a module with {extension}: {USE_EXPORT}")
    return UnsupportedError(
        f"torch.jit.script cannot compile ostinato's modules: call ostinato.restore(model) first, or {USE_EXPORT}"
    )


def by_packing(forward: Callable[..., Any], x: Tensor, hx: Any, lengths: Any, batch_first: bool) -> Any:
    """`torch.nn`'s forward with `lengths`, in operations that keep neither them nor a size as a constant."""
    if not isinstance(x, Tensor) or x.dim() != 3:
        raise UnsupportedError("torch.jit.trace takes lengths only with a padded batch: pass input of 3 dimensions")
    lengths = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths)
    # Packing refuses an empty sequence, so it sees one step of it.
    packed = pack_padded_sequence(x, lengths.masked_fill(lengths == 0, 1).cpu(), batch_first, enforce_sorted=False)
    packed, final = forward(packed, hx)
    y = pad_packed_sequence(packed, total_length=x.shape[int(batch_first)])[0]
    is_empty = lengths.to(x.device)[:, None] == 0
    y = y.masked_fill(is_empty, 0)
    if isinstance(final, Tensor):
        final = torch.where(is_empty, 0 if hx is None else hx, final)
    else:
        final = tuple(torch.where(is_empty, *pair) for pair in zip((0, 0) if hx is None else hx, final, strict=True))
    return y.transpose(0, 1) if batch_first else y, final
