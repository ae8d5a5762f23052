"""Running part of a step's graph for all steps at once, as PyTorch operations that autograd follows.

A value that changes from step to step gets a leading axis of time.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ostinato.backends.interface import Backend
from ostinato.cells.primitives import Surrogate
from ostinato.engine.linear import linear
from ostinato.scan.graph import Scope, Value, mapped

LEAST_MULTIPLIES = 2**22  # fewer do not repay the Python around a back end's product
OVER_LAST_AXES = ("native_layer_norm", "one_hot")  # whatever axes lead


class Hoisted:
    """The tensors of one call, by value. `leaves` has those of each kind of leaf. Without `steps`, of one step."""

    def __init__(
        self, leaves: dict[str, Sequence[Tensor]], steps: Any, device: torch.device, backend: Backend | None = None
    ) -> None:
        self.leaves, self.steps, self.device, self.backend = leaves, steps, device, backend
        self.tensors: dict[Value, Any] = {}
        self.drawn: dict[Value, Tensor] = {}  # random values that are given

    def run(self, values: Sequence[Value]) -> None:
        """They are in order, and their operands are known."""
        for value in values:
            self.tensors[value] = self.made(value)

    def over_time(self, value: Value) -> Tensor:
        tensor = self.tensors[value]
        return tensor if value.scope else tensor.expand(self.steps, *value.shape)

    def made(self, value: Value) -> Any:
        op, args, tensors = value.op, value.args, self.tensors
        time = (self.steps,) if value.scope and self.steps else ()
        if not time and value.is_flat:  # the commonest case in a loop, and the quickest
            result = op(*[tensors[own] if type(own) is Value else own for own in args])
            return result if value.is_tuple or result.dtype == value.dtype else result.to(value.dtype)
        match op:
            case "input" | "carried" | "outside":
                return self._on_device(self.leaves[op][args[0]])
            case "constant":
                return self._on_device(args[0])
            case "full":
                return torch.full(value.shape, args[0], dtype=value.dtype, device=self.device)
            case "count":
                return torch.arange(value.size, dtype=value.dtype, device=self.device)
            case "random" if value in self.drawn:
                return self.drawn[value]
            case "random":
                room = torch.empty(*time, *value.shape, dtype=value.dtype, device=self.device)
                return args[0](room, *args[1:], **value.kwargs)
            case "reshape":
                return tensors[args[0]].reshape((*time, *value.shape))
            case "permute":
                return tensors[args[0]].permute((0, *(axis + 1 for axis in args[1])) if time else args[1])
            case "slice":
                return tensors[args[0]][(slice(None),) * (len(time) + args[1]) + (args[2],)]
            case "expand":
                return self._aligned(args[0], value).expand((*time, *value.shape))
            case "cat":
                return torch.cat([*map(self.over_time if time else tensors.get, args[0])], len(time) + args[1])  # type: ignore[list-item]
            case "cast" | "rounded":
                return tensors[args[0]].to(value.dtype)
            case "item":
                return tensors[args[0]][args[1]]
            case "surrogate":
                return Surrogate.apply(*map(self.over_time if time else tensors.get, args))
        if time and not value.is_pointwise:
            return self._batched(value)
        args, kwargs = mapped((args, value.kwargs), lambda operand: self._aligned(operand, value))
        result = op(*args, **kwargs)
        # An operation in place keeps its dtype, and a scalar with an axis of time takes part in promotion.
        return result.to(value.dtype) if isinstance(result, Tensor) and result.dtype != value.dtype else result

    def _on_device(self, tensor: Tensor) -> Tensor:
        """PyTorch takes a scalar on the CPU beside tensors on a GPU. Filling, unlike copying, does not wait."""
        if tensor.device == self.device or tensor.dim() or tensor.requires_grad:
            return tensor.to(self.device)
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=self.device)

    def _aligned(self, operand: Value, result: Value) -> Tensor:
        tensor, missing = self.tensors[operand], len(result.shape) - len(operand.shape)
        return tensor[(slice(None),) + (None,) * missing] if operand.scope and self.steps and missing > 0 else tensor

    def _batched(self, value: Value) -> Any:
        timed = list(dict.fromkeys(operand for operand in value.operands if operand.scope != Scope.CALL))

        def call(*given: Tensor) -> Any:
            own = dict(zip(timed, given, strict=True))
            args, kwargs = mapped((value.args, value.kwargs), lambda each: own.get(each, self.tensors[each]))
            return value.op(*args, **kwargs)

        first = self.tensors[timed[0]]
        if value.name in OVER_LAST_AXES and timed == [value.args[0]] and value.operands.count(timed[0]) == 1:
            return call(first)
        if (rows := _rows_of(value)) and timed == [rows] and value.operands.count(rows) == 1:
            product = partial(self._linear, value) if self._multiplies_faster(value) else call
            return product(first.flatten(0, 1)).unflatten(0, first.shape[:2])
        return torch.vmap(call)(*(self.tensors[own] for own in timed))

    def _multiplies_faster(self, value: Value) -> bool:
        is_plain = value.name != "convolution" and not value.kwargs and value.dtype in (torch.float32, torch.float64)
        is_large = is_plain and self.steps * value.size * value.args[-1].shape[0] >= LEAST_MULTIPLIES
        return is_large and self.backend is not None and self.backend.outruns_library

    def _linear(self, value: Value, x: Tensor) -> Tensor:
        *bias, _, matrix = value.args
        return linear(self.backend, x, self.tensors[matrix].T, *(self.tensors[own] for own in bias))  # type: ignore[arg-type]


def _rows_of(value: Value) -> Value | None:
    """The operand whose first axis alone gives the result's, so that time can join that axis."""
    if value.name == "addmm":
        return value.args[1] if value.args[0].shape[:-1] in ((), (1,)) else None
    return value.args[0] if value.name in ("mm", "convolution") else None
