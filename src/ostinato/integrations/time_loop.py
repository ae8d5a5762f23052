"""A loop over time in an exported graph: PyTorch's `scan`, which each exporter turns into a loop of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato.compat.internals import SCAN_DROPS_GRADIENTS, scan, symbols_in, tensors_in
from ostinato.errors import UnsupportedError

CANNOT_UNROLL = "a dynamic length cannot be unrolled: export a fixed one, or leave unroll off"

Tensors = Sequence[Tensor]
Step = Callable[[Tensors, Any, Any], tuple[Tensors, Tensors]]


def over_time(
    step: Step, states: Tensors, by_step: Any, fixed: Any, is_reversed: bool, unroll: bool
) -> tuple[Tensors, Tensors]:
    """Repeat `states, outputs = step(states, one step of by_step, fixed)`. Gives the last states and all outputs.

    `by_step` and `fixed` may be nested, and hold all that `step` reads.
    """
    (sliced, with_sliced), (whole, with_whole), count = tensors_in(by_step), tensors_in(fixed), len(states)
    steps, is_onnx = sliced[0].shape[0], torch.onnx.is_in_onnx_export()
    if unroll and not isinstance(steps, int):
        raise UnsupportedError(CANNOT_UNROLL)
    if isinstance(steps, int) and (unroll or steps == 1):
        outputs = {}
        for at in range(steps)[:: -1 if is_reversed else 1]:
            states, outputs[at] = step(states, with_sliced(own[at] for own in sliced), fixed)
        return states, [torch.stack(own) for own in zip(*(outputs[at] for at in range(steps)), strict=True)]

    def body(*tensors: Tensor) -> list[Tensor]:
        end = count + len(sliced)
        new, outputs = step(tensors[:count], with_sliced(tensors[count:end]), with_whole(tensors[end:]))
        # Inductor's C++ does not compile if it reuses an output for a result of that size. A spare column stops that.
        return _apart([*new, *(own if is_onnx else torch.cat([own, own[..., :1]], -1) for own in outputs)])

    def in_order(tensors: Tensors) -> list[Tensor]:
        return [tensor.flip(0) if is_reversed else tensor for tensor in tensors]

    if SCAN_DROPS_GRADIENTS and not is_onnx:
        states = _needing_gradients(states, [own for own in (*sliced, *whole) if own.is_floating_point()])
    # Inductor sizes the outputs from these. They would leave the ONNX exporter nodes that it cannot translate.
    symbols = [] if is_onnx else symbols_in([steps, *states[0].shape])
    results = scan(body, _apart(states), in_order(sliced), (*_apart(whole), *symbols))
    return results[:count], in_order([own if is_onnx else own[..., :-1] for own in results[count:]])


def _apart(tensors: Tensors) -> list[Tensor]:
    """A scan refuses tensors that share memory, and states whose strides change."""
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def _needing_gradients(states: Tensors, sources: Tensors) -> Tensors:
    """The same values, which need a gradient whenever a source does."""
    link = torch.stack([source.flatten()[0] for source in sources]).sum()
    return [torch.where(link.new_zeros((), dtype=torch.bool), link, state) for state in states]
