"""Checking a call's arguments before anything is launched.

The exceptions have the types that `torch.nn` raises for the same mistakes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato.compat.internals import assert_on_device, is_any_autocast_on, lacks_memory
from ostinato.errors import UnsupportedError
from ostinato.spec.network import Network
from ostinato.spec.sequences import MAX_ROWS, Sequences, send_to

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)

Lengths = Tensor | Sequence[int] | None


class ArgumentError(ValueError, RuntimeError):
    """A wrong shape, dtype, device or value. `torch.nn` raises one base class or the other, so this is both."""


def require_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def require_like_input(name: str, tensor: Any, shape: Sequence[int], x: Tensor) -> None:
    require_tensor(name, tensor)
    if tensor.shape != shape:
        raise ArgumentError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if tensor.device != x.device:
        raise ArgumentError(f"{name} is on {tensor.device}, but input is on {x.device}")
    if tensor.dtype != x.dtype:
        raise ArgumentError(f"{name} has dtype {tensor.dtype}, but input has {x.dtype}")


def addressable(tensor: Any) -> Any:
    """A tensor as a kernel can read it: contiguous, and in memory of its own. None stays None."""
    if tensor is None:
        return None
    if lacks_memory(tensor):
        tensor = tensor.clone()  # which makes real zeros, and waits for the result of a collective
        if lacks_memory(tensor) and not tensor.is_cpu:
            raise UnsupportedError(f"the kernels cannot read a {type(tensor).__name__}: pass plain tensors")
    return tensor.resolve_neg().contiguous()


def autocast(tensor: Any) -> Any:
    """The tensor in the dtype that autocast asks for on its device, if any."""
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    kind = tensor.device.type
    enabled = kind != "meta" and torch.is_autocast_enabled(kind)
    return tensor.to(torch.get_autocast_dtype(kind)) if enabled else tensor


def check_tensors(
    x: Any, initial: list[Any], weights: list[Any], dimensions: tuple[int, ...], network: Network
) -> tuple[Tensor, list[Any], list[Any]]:
    """An eager call's tensors as autocast asks for them, with the input and the weights checked."""
    check_input(x, dimensions, network)
    if is_any_autocast_on():
        x, initial, weights = autocast(x), [*map(autocast, initial)], [*map(autocast, weights)]
    check_weights(weights, x, network)
    return x, initial, weights


def check_input(x: Any, dimensions: tuple[int, ...], network: Network, is_symbolic: bool = False) -> None:
    require_tensor("input", x)
    if x.dim() not in dimensions:
        raise ArgumentError(f"input must have {' or '.join(map(str, dimensions))} dimensions, got {x.dim()}")
    if x.shape[-1] != network.input_size:
        raise ArgumentError(
            f"input.size(-1) must be equal to input_size. Expected {network.input_size}, got {x.shape[-1]}"
        )
    if x.dtype not in DTYPES:
        raise ArgumentError(f"input has dtype {x.dtype}; expected one of {', '.join(map(str, DTYPES))}")
    if not is_symbolic and x.numel() > MAX_ROWS * network.input_size:
        raise ArgumentError(f"input has {x.numel() // network.input_size} steps in all; the limit is {MAX_ROWS}")


def unpack_states(hx: Any, count: int) -> list[Any]:
    if hx is None or count == 1:
        return [hx] * count
    if not isinstance(hx, (tuple, list, Tensor)) or len(hx) != count:
        raise ArgumentError(f"hx must be a tuple of {count} tensors")
    return list(hx)


def check_states(states: Sequence[Any], shape: tuple[int, ...], x: Tensor, network: Network) -> None:
    for index, state in enumerate(states):
        if state is not None:
            name = f"hx[{index}]" if len(states) > 1 else "hx"
            require_like_input(name, state, (*shape, network.state_sizes[index]), x)


def check_weights(weights: Sequence[Any], x: Tensor, network: Network) -> None:
    dtype, device = x.dtype, x.device
    for weight, (name, shape) in zip(weights, network.weight_shapes.items(), strict=True):
        if weight is None or weight.dtype != dtype or weight.shape != shape or weight.device != device:
            require_like_input(name, weight, shape, x)


def padded_shape(x: Tensor, batch_major: bool) -> tuple[int, tuple[int, ...]]:
    """The number of steps, and the shape of the batch, which is empty for unbatched input."""
    steps, batch_shape = (x.shape[1], x.shape[:1]) if batch_major else (x.shape[0], x.shape[1:-1])
    if not steps:
        raise ArgumentError("input must have at least one step")
    return steps, batch_shape


def checked_batch(
    network: Network, x: Tensor, initial: Sequence[Any], lengths: Any, resets: Any, batch_major: bool, has_values: bool
) -> tuple[Sequences, tuple[int, ...]]:
    """Of padded data: its layout, and the states' shape without their width."""
    steps, batch_shape = padded_shape(x, batch_major)
    masks = checked_masks(lengths, resets, steps, batch_shape, x, has_values)
    state_shape = (network.num_layers * network.directions, *batch_shape)
    check_states(initial, state_shape, x, network)
    return Sequences.padded(steps, batch_shape[0] if batch_shape else 1, batch_major, *masks), state_shape


def checked_masks(
    lengths: Any, resets: Any, steps: int, batch_shape: tuple[int, ...], x: Tensor, has_values: bool = True
) -> tuple[Tensor | None, Tensor | None]:
    """Either may be None. Without `has_values`, as under a transform, the lengths' bounds are checked later."""
    resets = None if resets is None else _checked_resets(resets, x)
    if lengths is not None:
        lengths = (
            checked_lengths(lengths, steps, batch_shape, x) if has_values else _shaped_lengths(lengths, batch_shape)
        )
    return lengths, addressable(resets) if has_values else resets


def checked_lengths(lengths: Any, steps: int, batch_shape: tuple[int, ...], x: Tensor) -> Tensor:
    """As int64 [batch] beside the input."""
    return bounded_lengths(_shaped_lengths(lengths, batch_shape), steps, x.device)


def _shaped_lengths(lengths: Any, batch_shape: tuple[int, ...]) -> Tensor:
    """As int64 [batch]. This reads no values."""
    if not isinstance(lengths, Tensor):
        try:
            lengths = torch.as_tensor(lengths, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"lengths must be a list of integers or an integer tensor: {error}") from error
    if lengths.numel() and (lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool):
        raise ArgumentError(f"lengths must hold integers, got {lengths.dtype}")
    if lengths.shape != batch_shape and (batch_shape or lengths.shape != (1,)):
        raise ArgumentError(
            f"lengths must have shape {list(batch_shape)}, one for each sequence, got {list(lengths.shape)}"
        )
    return lengths.flatten().long().contiguous()


def bounded_lengths(lengths: Tensor, steps: int, where: torch.device) -> Tensor:
    """A copy on the input's device. Lengths on a GPU are checked there, without waiting."""
    lengths, message = addressable(lengths), f"lengths must lie between 0 and the input's {steps} steps"
    if lengths.is_cpu:
        if (wrong := lengths[(lengths < 0) | (lengths > steps)]).numel():
            raise ArgumentError(f"{message}, got {int(wrong[0])}")
        return send_to(lengths.clone(), where)  # the caller may refill its own, even before a pinned one is sent
    if lengths.device != where:
        raise ArgumentError(f"lengths is on {lengths.device}, but input is on {where}")
    bounded = lengths.clamp(0, steps)
    assert_on_device((bounded == lengths).all(), message)
    return bounded


def _checked_resets(resets: Any, x: Tensor) -> Tensor:
    """As a bool tensor. Any value but zero counts as true."""
    require_tensor("resets", resets)
    if resets.shape != x.shape[:-1]:
        raise ArgumentError(
            f"resets must have shape {list(x.shape[:-1])}, as input without its last axis, got {list(resets.shape)}"
        )
    if resets.device != x.device:
        raise ArgumentError(f"resets is on {resets.device}, but input is on {x.device}")
    return resets.bool()
