"""What passes from forward to backward.

In between, a hook may hand back another tensor, a parameter's `data` may be replaced, and a storage may be freed.
Autograd notices none of that, and kernels and replays read by address.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache
from math import prod
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ostinato.compat.internals import lacks_memory, saved_tensor_hooks
from ostinato.engine.checks import ArgumentError, addressable
from ostinato.spec.layer import Layer
from ostinato.spec.network import Network

Form = tuple[Sequence[int], torch.dtype, torch.device]
_form_of = attrgetter("shape", "dtype", "device")


def forms_of(tensors: Sequence[Any]) -> list[Any]:
    return [None if tensor is None else _form_of(tensor) for tensor in tensors]


def require_forms(tensors: Sequence[Any], forms: Sequence[Any]) -> None:
    for tensor, form in zip(tensors, forms, strict=True):
        if tensor is not None and _form_of(tensor) != form:
            raise ArgumentError(
                f"backward needs a tensor of {_described(form)}, but got one of {_described(_form_of(tensor))}. "
                "A hook or an assignment to .data may have changed it since the forward pass."
            )


def _described(form: Form) -> str:
    return f"shape {list(form[0])} and dtype {form[1]} on {form[2]}"


@lru_cache(maxsize=4096)
def forms_for(
    network: Network, shape: torch.Size, state_shape: tuple[int, ...], dtype: torch.dtype, where: torch.device
) -> list[Form]:
    """Of the results, x, the initial states, the weights, the resets, and what forward makes for backward."""
    results, made = result_shapes(network, shape[:-1], state_shape, dtype)
    inputs = shape, *((*state_shape, size) for size in network.state_sizes), *network.weight_shapes.values()
    before, after = ([(own, dtype, where) for own in shapes] for shapes in ((*results, *inputs), made))
    return [*before, (shape[:-1], torch.bool, where), *after]


def result_shapes(
    network: Network, rows: Sequence[int], state_shape: Sequence[int], dtype: torch.dtype
) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """Of y and the final states, and of the upper layers' inputs and the records."""
    output, layers = (*rows, network.output_size), network.num_layers
    record = (prod(rows), network.directions, _record_pitch(network, dtype))
    return network.result_shapes(rows, state_shape), [output] * (layers - 1) + [record] * layers


@cache
def _record_pitch(network: Network, dtype: torch.dtype) -> int:
    """All layers share the layout of their records."""
    return Layer(network.step, 0, network.directions, dtype, "exact").record.pitch


def readable(tensors: Sequence[Any], forms: Sequence[Any] | None = None) -> list[Any]:
    """As the kernels can read them: contiguous, in memory that is there, and of any given forms. None stays None."""
    if forms is not None:
        require_forms(tensors, forms)
    return [
        t
        if t is None
        or (
            t.is_contiguous()
            and not t.is_neg()
            and t.data_ptr()
            and t.untyped_storage().nbytes() >= t.nbytes + t.storage_offset() * t.itemsize
        )
        else _made_readable(t)
        for t in tensors
    ]


def _made_readable(tensor: Tensor) -> Tensor:
    tensor = tensor.to_dense()
    if tensor.numel() and not lacks_memory(tensor):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if tensor.untyped_storage().nbytes() <= (tensor.storage_offset() + last) * tensor.itemsize:
            raise ArgumentError(f"the memory of a tensor of {_described(_form_of(tensor))} has been freed")
    return addressable(tensor)


def pinned(inputs: Sequence[Any]) -> list[Any]:
    """For saving. An alias of a leaf keeps its memory if `data` is replaced, and follows a storage that is refilled."""
    return [tensor.detach() if tensor is not None and tensor.is_leaf else tensor for tensor in inputs]


def linked(ctx: Any, inputs: Sequence[Any]) -> list[Any]:
    """For higher derivatives: a function's first tensor inputs, which were `pinned`, joined to their leaves again."""
    nodes = (node for node, _ in ctx.next_functions)
    leaves = [None if tensor is None else getattr(next(nodes), "variable", None) for tensor in inputs]
    return [own if leaf is None else _Link.apply(leaf, own) for leaf, own in zip(leaves, inputs, strict=True)]


class _Link(torch.autograd.Function):
    """(leaf, values) -> the values, whose gradient goes to the leaf."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def checking_hooks() -> AbstractContextManager[Any]:
    """Around PyTorch's fused operators, which also trust the layout of what an unpack hook returns."""
    if (hooks := saved_tensor_hooks(False)) is None:
        return nullcontext()

    def pack(tensor: Tensor) -> tuple[Any, Form, bool]:
        form, is_contiguous = _form_of(tensor), tensor.is_contiguous()
        return hooks[0](tensor), form, is_contiguous

    def unpack(packed: tuple[Any, Form, bool]) -> Tensor:
        own, form, was_contiguous = packed
        tensor = hooks[1](own)
        return readable([tensor], [form])[0] if was_contiguous else tensor

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
