"""The aten operations of a step, as a graph in which nothing is changed in place and views have few forms."""

import os
import sys
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ostinato.compat.dynamo import untraced
from ostinato.compat.internals import DispatchMode, function_modes_off, written_arguments
from ostinato.scan.graph import Obstacle, Value, joined, mapped, values_in

aten = torch.ops.aten
LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1]))

RESHAPES = ("view", "_unsafe_view", "squeeze", "unsqueeze", "_reshape_alias")
COPIES = ("clone", "alias", "lift_fresh", "lift_fresh_copy")
FILLS = {"zeros": 0, "ones": 1, "empty": 0, "zero": 0}
GIVEN_FILLS = {"full": 1, "full_like": 1, "new_full": 2, "fill": 1, "scalar_tensor": 0}  # the number's position
DRAWS = {"rand": aten.uniform_.default, "randn": aten.normal_.default}
READS_MEMORY = ("as_strided", "set", "resize", "resize_as")


def users_line() -> str:
    """The innermost running line that is neither PyTorch's nor this package's."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(LIBRARIES):
        if frame.f_code.co_name == "run_once":  # the step itself is PyTorch's
            return ""
        frame = frame.f_back
    return f'\n  File "{frame.f_code.co_filename}", line {frame.f_lineno}' if frame else ""


def generator_state() -> bytes:
    """Of the CPU's, which `torch.manual_seed` sets with all others."""
    return torch.get_rng_state().numpy().tobytes()


class Recorder(DispatchMode):
    def __init__(self, states: list[Tensor], has_gradients: bool) -> None:
        super().__init__()
        self.device, self.has_gradients = states[0].device, has_gradients
        self.state_dtypes = {own.dtype for own in states}
        self.is_autocast = False  # whether any cast within the current call is autocast's
        torch.rand(1, device="cpu")  # or the step could set the seed that the generator has just been given
        self.drawn = generator_state()
        self.values: dict[Tensor, Value] = {}  # tensors hash by identity, and being keys keeps them alive
        self.first: dict[Tensor, Value] = {}  # before any change in place
        self.foreign: list[Tensor] = []  # whose memory the step must not write
        self.overwritten: set[Tensor] = set()
        # "record", "ignore", "watch" a call that runs again in every rehearsal, or "between" the calls of Python.
        self.mode = "between"

    def add_leaf(self, tensor: Tensor, op: str, *args: Any) -> Value:
        self.foreign.append(tensor)
        self.values[tensor] = Value(op, args, tuple(tensor.shape), tensor.dtype)
        return self.values[tensor]

    def value_of(self, tensor: Tensor) -> Value:
        if tensor in self.overwritten:
            raise Obstacle("the step reads a tensor that it changed in place through a view", users_line())
        if tensor not in self.values:
            raise Obstacle("the step reads a tensor whose origin cannot be followed", users_line())
        return self.values[tensor]

    def refuse_seeding(self) -> None:
        if generator_state() != self.drawn:
            raise Obstacle("the step sets PyTorch's random generator, as with `manual_seed`", users_line())

    @untraced
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        written, is_random = written_arguments(func), torch.Tag.nondeterministic_seeded in func.tags
        if name in ("promote_types", "result_type"):
            return func(*args, **kwargs)
        if self.mode != "record":
            if self.mode != "ignore" and (written or is_random):
                what = "is random" if is_random else "writes to a tensor from outside the step"
                raise Obstacle(f"aten.{name} {what}", users_line())
            if self.mode == "between" and name != "detach":
                raise Obstacle(
                    f"aten.{name} is called from TorchScript, C++ or a Function that returns its operand", users_line()
                )
            with function_modes_off():  # or the script would get autograd's own work
                return func(*args, **kwargs)
        self._refuse_unrepeatable(func, name, args, kwargs, written)
        if name.startswith("lift_fresh"):
            self.values[args[0]] = Value("constant", (args[0].clone(),), tuple(args[0].shape), args[0].dtype)
        given, options = mapped((tuple(args), kwargs), self.value_of, Tensor)
        if written:
            self._note_write(args[0], name)
        if is_random:
            self.refuse_seeding()
        results = func(*args, **kwargs)
        self.drawn = generator_state() if is_random else self.drawn
        tensors = list(results) if isinstance(results, tuple | list) else [results]
        if not all(isinstance(own, Tensor) and own.layout == torch.strided for own in tensors):
            raise Obstacle("Python depends on the data, as with `if` or `item`", users_line())
        if any(own.device != self.device and own.dim() for own in tensors):
            raise Obstacle(f"aten.{name} makes a tensor on another device", users_line())
        for tensor, value in zip(tensors, _values(func, given, options, tensors, bool(written)), strict=True):
            if self._rounds(value.dtype, (given, *options.values())):
                value = Value("rounded", (value,), value.shape, value.dtype, line=users_line())
            is_cut = self.has_gradients and not torch.is_grad_enabled() and name != "detach"
            self.values[tensor] = value.then(aten.detach.default, value) if is_cut else value
            self.first.setdefault(tensor, self.values[tensor])
        return results

    def _rounds(self, dtype: torch.dtype, arguments: Any) -> bool:
        """Below the precision of the states. A 16-bit step that comes back from float32 does not."""
        sources = self.state_dtypes, {own.dtype for own in values_in(arguments)}
        return not self.is_autocast and all(any(_is_coarser(dtype, own) for own in each) for each in sources)

    def _refuse_unrepeatable(self, func: Any, name: str, args: Any, kwargs: Any, written: list[int]) -> None:
        selects = name == "index" and any(own is not None and own.dtype == torch.bool for own in args[1])
        if selects or (name != "index" and torch.Tag.dynamic_output_shape in func.tags):
            raise Obstacle(f"the shape of aten.{name} depends on the data", users_line())
        updates_statistics = "batch_norm" in name and args[3] is not None and args[5] is True
        if written not in ([], [0]) or updates_statistics:
            raise Obstacle(f"aten.{name} writes to its arguments", users_line())
        if func.namespace != "aten" or name.removesuffix("_") in READS_MEMORY or torch.Tag.inplace_view in func.tags:
            raise Obstacle(f"{func.namespace}.{name} is not supported", users_line())
        counts_indices = name == "embedding" and args[3:] and args[3]  # `scale_grad_by_freq`, within one step
        if kwargs.get("generator") is not None or func is aten.view.dtype or counts_indices:
            raise Obstacle(f"this form of aten.{name} is not supported", users_line())

    def _note_write(self, target: Tensor, name: str) -> None:
        memory = target.untyped_storage()
        if any(own.untyped_storage() is memory for own in self.foreign):
            raise Obstacle(f"aten.{name} writes to a tensor from outside the step", users_line())
        if self.has_gradients and target.requires_grad and not torch.is_grad_enabled():
            raise Obstacle(f"aten.{name} changes a differentiable tensor under no_grad", users_line())
        if isinstance(target.grad_fn, BackwardCFunction):
            raise Obstacle(f"aten.{name} changes the result of an autograd.Function", users_line())
        self.overwritten |= {own for own in self.values if own is not target and own.untyped_storage() is memory}


def _is_coarser(dtype: torch.dtype, other: torch.dtype) -> bool:
    if not (dtype.is_floating_point and other.is_floating_point):
        return False
    return torch.finfo(dtype).eps > torch.finfo(other).eps or torch.finfo(dtype).max < torch.finfo(other).max


def _values(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], results: list[Tensor], writes: bool) -> list[Any]:
    name, line = func.overloadpacket.__name__, users_line()
    name, first = name.removesuffix("_") if writes else name, args[0] if args else None
    shape, dtype = tuple(results[0].shape), results[0].dtype

    def made(op: Any, *arguments: Any, **options: Any) -> list[Value]:
        return [Value(op, arguments, shape, dtype, options, line)]

    stem = name.removeprefix("new_").removesuffix("_like")
    if torch.Tag.nondeterministic_seeded in func.tags:
        if stem in DRAWS:
            return made("random", DRAWS[stem])
        if not writes or any(isinstance(own, Value) for own in args[1:]):
            raise Obstacle(f"aten.{name} draws random numbers that depend on a tensor", line)
        return made("random", func, *args[1:], **kwargs)
    if stem in FILLS:
        return made("full", FILLS[stem])
    if name in GIVEN_FILLS and not isinstance(args[GIVEN_FILLS[name]], Value):
        return made("full", args[GIVEN_FILLS[name]])
    if name in ("copy", "fill"):
        return made("expand", args[1].cast(dtype))
    if name == "index_put" and _fills_by_mask(*args):
        return made(aten.where.self, args[1][0], args[2].cast(dtype), first)
    if name == "masked_fill" and isinstance(args[2], Value):  # which cannot take an axis of time
        return made(aten.where.self, args[1], args[2].cast(dtype), first)
    if views := _views(name, first, args[1:], kwargs, results):
        for view in views:
            view.line = view.line if view is first else line
        return views
    if name == "expand":
        return made("expand", first)
    if writes:
        overload = func.__name__.partition(".")[2]
        if (func := getattr(getattr(aten, name, None), overload, None)) is None or written_arguments(func):
            raise Obstacle(f"aten.{name}_ is not supported", line)
    (whole,) = made(func, *args, **kwargs)
    if len(results) == 1:
        return [whole]
    whole.is_tuple = True
    return [Value("item", (whole, at), tuple(own.shape), own.dtype, line=line) for at, own in enumerate(results)]


def _fills_by_mask(target: Value, indices: list[Any], source: Value, accumulates: bool = False) -> bool:
    mask = indices[0]
    return (
        mask is not None
        and (mask.dtype, mask.shape) == (torch.bool, target.shape)
        and not (source.shape or accumulates)
    )


def _views(name: str, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any], results: list[Tensor]) -> list[Value]:
    """Nothing, unless the operation only rearranges or converts."""
    shape, dtype = tuple(results[0].shape), results[0].dtype

    def argument(position: int, default: Any) -> Any:
        return args[position] if position < len(args) else default

    if name in COPIES or name == "_to_copy":
        return [x.cast(dtype)]
    if name in RESHAPES:
        return [x.reshaped(*shape)]
    if name in ("t", "transpose", "permute") and shape:
        order = list(range(len(shape)))
        if name != "permute":
            first, second = args or (0, -1)
            order[first], order[second] = order[second], order[first]
        return [x.permuted(*((axis % len(shape) for axis in args[0]) if name == "permute" else order))]
    if name == "slice":
        return [x.sliced(argument(0, 0), argument(1, None), argument(2, None), argument(3, 1))]
    if name in ("select", "unbind"):
        axis = argument(0, 0)
        places = [args[1] % x.shape[axis]] if name == "select" else range(len(results))
        return [x.sliced(axis, place, place + 1).reshaped(*shape) for place in places]
    if name.removeprefix("unsafe_") in ("split", "split_with_sizes"):
        ends = accumulate((own.shape[argument(1, 0)] for own in results), initial=0)
        return [x.sliced(argument(1, 0), start, stop) for start, stop in pairwise(ends)]
    if name == "roll" and len(argument(1, ())) == 1:
        axis, start = args[1][0], -args[0][0] % max(1, x.shape[args[1][0]])
        return [joined([x.sliced(axis, start, None), x.sliced(axis, 0, start)], axis, dtype) if start else x]
    if name == "constant_pad_nd" and len(args[0]) == 2 and min(args[0]) >= 0:
        before, after = (Value("full", (argument(1, 0),), (*shape[:-1], own), dtype) for own in args[0])
        return [joined([part for part in (before, x, after) if part.shape[-1]], -1, dtype)]
    if name == "repeat":
        sizes = (1,) * (len(shape) - len(x.shape)) + x.shape
        spaced, spread = (tuple(chain(*zip(counts, sizes, strict=True))) for counts in ([1] * len(shape), args[0]))
        return [Value("expand", (x.reshaped(*spaced),), spread, dtype).reshaped(*shape)]
    if name == "cat" and results[0].numel():
        return [joined([part for part in x if part.size], argument(0, 0), dtype)]
    if name == "stack":
        axis = argument(0, 0) % len(shape)
        return [joined([part.reshaped(*shape[:axis], 1, *shape[axis + 1 :]) for part in x], axis, dtype)]
    return []
