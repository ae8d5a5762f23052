"""The calls that a step's Python makes into PyTorch, and their rehearsal.

A step may depend on anything: an attribute, a global, a closure. So its Python runs once in every call, on stand-ins.
Calls on those are only compared with the script, which answers them. Calls on tensors from outside alone really run,
which is how parameters are read afresh and what depends only on them is computed once.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ostinato.cells.recording import function_name
from ostinato.compat.dynamo import untraced
from ostinato.compat.internals import is_any_autocast_on, is_in_custom_function, lacks_memory
from ostinato.scan.graph import Obstacle, Value, mapped
from ostinato.scan.recorder import Recorder, users_line
from ostinato.scan.spellings import SPELLINGS

# Questions about a step's own tensors whose answers are the same at every step.
ANSWERS = (
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "dtype", "type", "element_size"),
    *("device", "get_device", "layout", "promote_types", "result_type"),
    *("is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "is_quantized", "is_complex", "is_floating_point"),
    "is_contiguous",
)
CASTS = ("to", "type", "type_as", "half", "bfloat16", "float", "copy_", "__setitem__")
UNSEEN = ("register_hook", "detach_", "requires_grad_", "retain_grad", "backward", "grad")
PLAIN = (bool, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)


PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def casting() -> list[Any]:
    """What autocast asks for."""
    return [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]


def _is_alias(first: Tensor, second: Tensor) -> bool:
    places = [
        (own.untyped_storage(), own.storage_offset(), own.shape, own.stride())
        for own in (first, second)
        if not own.is_sparse
    ]
    return places[0] == places[-1] and not second.is_sparse


class Changed(Exception):
    """The step no longer follows the script."""


class Own(NamedTuple):
    """In an answer: a tensor that the step made or was given, by its number."""

    number: int  # type: ignore[assignment]


class Line(NamedTuple):
    call: Any
    answer: Any
    is_real: bool


class Follower(TorchFunctionMode):
    """Numbers the tensors that it meets. Ids stay valid since it keeps each tensor."""

    def __init__(self, given: list[Tensor]) -> None:
        super().__init__()
        self.own, self.numbers = list(given), {id(tensor): number for number, tensor in enumerate(given)}
        self.outside: list[Tensor] = []
        self.in_functions: list[Tensor] = []  # what an `autograd.Function` made
        self.aliases: list[Tensor] = []
        self.failure: Exception | None = None  # the step may catch it

    def described(self, value: Any) -> Any:
        """Equal for arguments that a traced graph cannot tell apart."""
        kind = type(value)
        if isinstance(value, Tensor):
            if (number := self.numbers.get(id(value))) is not None:
                return number
            if saved := [own for own in self.in_functions if _is_alias(own, value)]:  # a result, as backward gets it
                self.aliases.append(value)
                return self.numbers.setdefault(id(value), self.numbers[id(saved[-1])])
            self.outside.append(value)
            self.numbers[id(value)] = -len(self.outside)
            return (
                kind in PLAIN_TENSORS or kind,
                value.shape,
                value.dtype,
                value.device,
                value.layout,
                value.requires_grad,
            )
        if isinstance(value, tuple | list):
            return [self.described(each) for each in value]
        if isinstance(value, int | float):
            return kind, repr(value)  # which tells zeros apart, and makes NaN equal to itself
        if kind in PLAIN:
            return (value,)
        if kind is dict:
            return {key: self.described(each) for key, each in value.items()}
        if kind is slice:
            return kind, self.described((value.start, value.stop, value.step))
        if getattr(value, "shape", None) == ():  # a NumPy scalar
            return kind, repr(value)
        raise Obstacle(f"the step passes a {kind.__name__} to PyTorch", users_line())

    def adopt(self, tensor: Tensor) -> Own:
        if id(tensor) not in self.numbers:
            self.numbers[id(tensor)] = len(self.own)
            self.own.append(tensor)
            if is_in_custom_function():
                self.in_functions.append(tensor)
        return Own(self.numbers[id(tensor)])

    def numbered(self, number: int) -> Tensor:
        return self.own[number] if number >= 0 else self.outside[-1 - number]

    @untraced
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if (name := function_name(func)) in UNSEEN or name.endswith("= ..."):
                raise Obstacle(f"Tensor.{name} is not supported", users_line())
            call = func, self.described(args), kwargs and self.described(kwargs), is_any_autocast_on() and casting()
            return self.follow(call, func, args, kwargs or {})
        except (Obstacle, Changed) as failure:
            self.failure = failure
            raise

    def follow(self, call: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class Writer(Follower):
    """Runs the step, and writes its script. The recorder sees the operations within each call."""

    def __init__(self, given: list[Tensor], recorder: Recorder) -> None:
        super().__init__(given)
        self.recorder = recorder
        self.lines: list[Line] = []

    def value_of(self, tensor: Tensor) -> Value:
        self.described(tensor)
        if (number := self.numbers[id(tensor)]) < 0 and tensor not in self.recorder.values:
            if type(tensor) not in PLAIN_TENSORS or lacks_memory(tensor) or tensor.is_sparse:
                raise Obstacle(f"the step reads a sparse tensor or a subclass ({type(tensor).__name__})", users_line())
            return self.recorder.add_leaf(tensor, "outside", -1 - number)
        if number >= 0 and tensor is not self.own[number]:
            self.recorder.values[tensor] = self.recorder.value_of(self.own[number])
        return self.recorder.value_of(tensor)

    def follow(self, call: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors: list[Tensor] = []
        mapped((tuple(args), kwargs), tensors.append, Tensor)
        name, recorder = function_name(func), self.recorder
        is_real = name == "_set_grad_enabled" or (tensors and all(self.numbers[id(own)] < 0 for own in tensors))
        # A new tensor may be written next, and a Function's backward must scale its gradient to be run only once.
        is_new = (
            name.startswith("new_") or name.endswith("_like") or (recorder.has_gradients and is_in_custom_function())
        )
        is_real = bool(is_real) and (name == "_set_grad_enabled" or not is_new)
        values = (
            [] if is_real or (name in ANSWERS and name != "type") else [self.value_of(tensor) for tensor in tensors]
        )
        recorder.is_autocast = any(casting()) and name not in CASTS and kwargs.get("dtype") is None
        recorder.mode = "watch" if is_real else "ignore" if func is functional.one_hot else "record"
        try:
            result = (func if is_real else SPELLINGS.get(func, func))(*args, **kwargs)
        finally:
            recorder.mode = "between"
        if func is functional.one_hot and not is_real:  # its operations read the data, but only to check it
            if (classes := kwargs.get("num_classes", args[1] if args[1:] else -1)) < 0:
                raise Obstacle("the shape of one_hot without num_classes depends on the data", users_line())
            made = Value(torch.ops.aten.one_hot.default, (values[0], classes), tuple(result.shape), result.dtype)
            recorder.values[result], made.line = made, users_line()
        self.lines.append(Line(call, None if is_real else self._answer(name, result), is_real))
        return result

    def _answer(self, name: str, result: Any) -> Any:
        if isinstance(result, Tensor):
            self.recorder.value_of(result)
            return self.adopt(result)
        if isinstance(result, tuple | list) and result and isinstance(result[0], Tensor):
            return type(result), [self._answer(name, each) for each in result]
        if name == "requires_grad":  # a trace serves calls with and without
            raise Obstacle("the step reads requires_grad, which may differ from step to step", users_line())
        if not (name in ANSWERS or name == "__setitem__" or result is NotImplemented):
            raise Obstacle(f"Tensor.{name} makes Python depend on the data", users_line())
        return None, result


class Rehearsal(Follower):
    def __init__(self, lines: list[Line], stand_ins: list[Tensor], given: int) -> None:
        super().__init__(stand_ins[:given])
        self.lines, self.stand_ins = iter(lines), stand_ins

    def follow(self, call: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        line = next(self.lines, None)
        if line is None or line.call != call:
            raise Changed
        return func(*args, **kwargs) if line.is_real else self._answered(line.answer)

    def _answered(self, answer: Any) -> Any:
        if type(answer) is not Own:
            kind, given = answer
            return kind([self._answered(each) for each in given]) if kind else given
        if answer.number == len(self.own):
            stand_in = self.stand_ins[answer.number]
            self.adopt(stand_in.detach() if is_in_custom_function() else stand_in)  # a Function marks its results
        return self.numbered(answer.number)
