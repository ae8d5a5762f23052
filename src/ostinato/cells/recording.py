"""Run a cell and autograd's backward pass through it, and keep the operations as graphs.

A dispatch mode sees the same aten operations as ``make_fx``, without the second or more that its imports take.
"""

import os
import traceback
from collections.abc import Callable
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ostinato.cells.definition import Cell, Tensors
from ostinato.cells.graph import (
    ZERO,
    Node,
    Nodes,
    Program,
    apply,
    as_mask,
    as_node,
    as_number,
    differentiable_inputs,
    inputs,
)
from ostinato.cells.operations import OPERATIONS, REDUCTIONS, UnsupportedOperation, installed_clamps
from ostinato.compat.dynamo import untraced
from ostinato.compat.forking import DISPATCH_MODE_LOCK
from ostinato.compat.internals import DispatchMode, is_in_custom_function
from ostinato.compat.threads import FreshThreads

_READS_VALUES = ("__bool__", "__float__", "__int__", "__index__", "__array__", "item", "tolist", "numpy")
# These change a value or its gradient without an operation that could be recorded.
_UNSEEN = ("register_hook", "detach_", "requires_grad_", "requires_grad = ...", "data = ...", "grad_fn")
_FLOATS = (torch.float32, torch.float64)


class Recording(NamedTuple):
    """Expressions over the inputs ``x``, ``r``, ``state``, ``vectors`` and ``state_gradients``."""

    new_state: Nodes
    x_gradients: Nodes
    r_gradients: Nodes
    previous_state_gradients: Nodes
    vector_gradients: Nodes


def record(cell: Cell) -> Recording:
    return _in_fresh_thread(_record, cell)


def record_pullback(program: Program, width: int) -> Nodes:
    """The gradient of each of a program's inputs, over them and the `state_gradients` of its results."""
    return _in_fresh_thread(_record_pullback, program, width)


def record_step(cell: Cell, shape: tuple[int, int], dtype: torch.dtype) -> Nodes:
    """The new state alone, from a function that may do anything. Its vectors have one axis, as parameters do."""
    return _in_fresh_thread(_record_step, cell, shape, dtype)


def _in_fresh_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    # A fresh thread has none of the caller's modes: grad, inference, autocast, default device, saved-tensor hooks.
    # Anomaly detection alone is global.
    with DISPATCH_MODE_LOCK, torch.autograd.set_detect_anomaly(False), FreshThreads() as thread:
        return thread.submit(function, *arguments).result()


def _record_step(cell: Cell, shape: tuple[int, int], dtype: torch.dtype) -> Nodes:
    recorder = _Recorder(shape, dtype, differentiates=False)
    return tuple(map(recorder.node_of, _run_cell(cell, recorder, shape[1:])[1]))


def _run_cell(cell: Cell, recorder: "_Recorder", vector_shape: tuple[int, ...]) -> tuple[list[Tensors], Tensors]:
    """The arguments and the result."""
    counts = {"x": cell.inputs, "r": cell.gates, "state": cell.states}
    arguments = [recorder.examples(name, count, recorder.shape) for name, count in counts.items()]
    vectors = recorder.examples("vectors", len(cell.vectors), vector_shape)
    try:
        with _Watching(recorder), recorder:
            result = cell.function(*arguments, **dict(zip(cell.vectors, vectors, strict=True)))
        if not (isinstance(result, tuple | list) and len(result) == cell.states and all(map(torch.is_tensor, result))):
            raise ValueError(f"cell {cell.name!r} must return a tuple of {cell.states} tensors, one for each state")
        nodes = tuple(map(recorder.node_of, result))
    except UnsupportedOperation as error:
        raise UnsupportedOperation(f"in cell {cell.name!r}: {error}{_users_line(error)}") from None
    for index, (tensor, node) in enumerate(zip(result, nodes, strict=True)):
        if node.is_constant or not tensor.is_floating_point() or tensor.shape != recorder.shape:
            raise ValueError(
                f"cell {cell.name!r} must compute state {index} as a float tensor [batch, hidden] from its arguments"
            )
    return [*arguments, vectors], tuple(result)


def _users_line(error: Exception) -> str:
    """The innermost place in the traceback that is neither PyTorch's nor this package's."""
    libraries = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    return "".join(f'\n  File "{frame.filename}", line {frame.lineno}\n    {frame.line}' for frame in frames[-1:])


def _record(cell: Cell) -> Recording:
    recorder = _Recorder((2, cell.width), torch.float64, differentiates=True)
    arguments, result = _run_cell(cell, recorder, recorder.shape)
    new_state = tuple(map(recorder.node_of, result))
    nodes = iter(_pulled_back(recorder, result, [tensor for group in arguments for tensor in group]))
    return Recording(new_state, *(tuple(islice(nodes, len(group))) for group in arguments))


def _record_pullback(program: Program, width: int) -> Nodes:
    recorder = _Recorder((2, width), torch.float64, differentiates=True)
    arguments = [recorder.examples(name, count, recorder.shape) for name, count in program.parameters.items()]
    recorder.operations["amax"] = lambda x, *axes: apply("peak", x)
    with recorder:
        results = program(*arguments)
    return _pulled_back(recorder, results, [tensor for group in arguments for tensor in group])


def _pulled_back(recorder: "_Recorder", result: Tensors, arguments: list[Tensor]) -> Nodes:
    gradients = recorder.examples("state_gradients", len(result), recorder.shape)

    # A scalar loss stands in for `grad_outputs`, whose shape check imports SymPy and takes a second.
    loss = reduce(torch.add, map(torch.mul, result, gradients)).sum()
    recorder.nodes[loss] = ZERO  # Autograd reads only its shape.
    recorder.in_backward = True
    with recorder:
        found = torch.autograd.grad(loss, arguments, allow_unused=True)
    return tuple(ZERO if gradient is None else recorder.node_of(gradient) for gradient in found)


def _has_gradient(node: Node) -> bool:
    return bool(differentiable_inputs([node]))


def _in_dtype_of(result: Tensor, node: Node, name: str, args: tuple[Any, ...]) -> Node:
    """Nodes are masks or floats. Integers pass as floats where that gives the same value."""
    if result.dtype in _FLOATS:
        return as_number(node)
    if node.is_constant:
        return as_node(result.flatten()[0].item())
    if result.dtype == torch.bool:
        return as_mask(node)
    rounds = any(torch.is_tensor(each) and each.is_floating_point() for each in args)
    if result.dtype not in (torch.int32, torch.int64) or rounds or name.startswith("bitwise"):
        raise UnsupportedOperation(f"aten.{name} with a result of {result.dtype} is not supported")
    return as_number(node)


def function_name(func: Any) -> str:
    """Of what a `TorchFunctionMode` sees, which may be the reading or setting of an attribute."""
    name = func.__name__
    if name in ("__get__", "__set__"):
        return getattr(func.__self__, "__name__", "") + " = ..." * (name == "__set__")
    return name


class _Watching(TorchFunctionMode):
    """What Python can do to a tensor without reaching the dispatcher."""

    def __init__(self, recorder: "_Recorder") -> None:
        super().__init__()
        self.recorder = recorder

    @untraced
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function_name(func)
        if name in _READS_VALUES and not self.recorder.node_of(args[0]).is_constant:
            raise UnsupportedOperation(f"Tensor.{name} makes Python depend on the data; use torch.where")
        if name in _UNSEEN:
            raise UnsupportedOperation(f"Tensor.{name} is not supported; shape a gradient with detach")
        if name == "requires_grad" and args[0] in self.recorder.nodes:
            return _has_gradient(self.recorder.nodes[args[0]])  # as in training
        try:
            return func(*args, **kwargs or {})
        except UnsupportedOperation as error:
            # The user wrote `dropout`, and has never heard of the `empty_like` that it starts with.
            if name.strip("_") not in str(error):
                error.args = (f"{name}: {error}",)
            raise


class _Recorder(DispatchMode):
    def __init__(self, shape: tuple[int, int], dtype: torch.dtype, differentiates: bool) -> None:
        super().__init__()
        self.shape = shape
        self.dtype = dtype
        self.differentiates = differentiates
        self.in_backward = False
        self.operations = OPERATIONS | installed_clamps()
        # Tensors hash by identity, and being keys keeps them alive.
        self.nodes: dict[Tensor, Node] = {}
        # Tensors whose memory was written through another tensor, and the operation that did it.
        self.overwritten: dict[Tensor, str] = {}

    def examples(self, name: str, count: int, shape: tuple[int, ...]) -> Tensors:
        tensors = tuple(
            torch.ones(shape, dtype=self.dtype, device="cpu", requires_grad=self.differentiates) for _ in range(count)
        )
        self.nodes.update(zip(tensors, inputs(name, count), strict=True))
        return tensors

    def node_of(self, value: Any) -> Any:
        """The node for a tensor or a number; any other argument as it is."""
        if not isinstance(value, Tensor):
            return as_node(value) if isinstance(value, int | float) else value
        if value in self.overwritten:
            raise UnsupportedOperation(
                f"{self.overwritten[value]} changed this tensor through one that shares its memory"
            )
        if value in self.nodes:
            return self.nodes[value]
        if value.numel() != 1 or value.requires_grad:
            raise UnsupportedOperation(
                "a tensor from outside the cell is supported only as a scalar constant; learn it as one of `vectors`"
            )
        return as_node(value.item())

    @untraced  # a cell may call compiled code
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__.removesuffix("_"), kwargs or {}
        if name == "_local_scalar_dense" and self.node_of(args[0]).is_constant:
            return func(*args)
        node = self._expression(func, name, args, kwargs)
        if not self.differentiates:
            node = self._as_autograd_sees(node, func, args)
        results = func(*args, **kwargs)
        result = results[0] if isinstance(results, tuple) else results  # the others serve only autograd
        if self.in_backward and name == "detach":
            # Autograd detaches a result to save it and again to unpack it; neither is meant to stop a gradient.
            while node.operation == "detach":
                (node,) = node.operands
        sizes = zip(result.shape[::-1], self.shape[::-1], strict=False)
        if result.dim() > 2 or any(size not in (1, full) for size, full in sizes):
            raise UnsupportedOperation(f"aten.{name} changes the shape of a tensor, which is not supported")
        self.nodes[result] = _in_dtype_of(result, node, name, args)
        return results

    def _expression(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        operation = self.operations.get(name) or self.operations.get(f"{name}.{func.__name__.partition('.')[2]}")
        if func.namespace != "aten" or not (operation or name in REDUCTIONS):
            raise UnsupportedOperation(f"{func.namespace}.{name} is not supported")
        if "out" in kwargs or func is torch.ops.aten.view.dtype:
            raise UnsupportedOperation(f"{func} is not supported")
        operation = operation or partial(REDUCTIONS[name], args[0].shape)
        try:
            return operation(*map(self.node_of, args), **{key: self.node_of(each) for key, each in kwargs.items()})
        except (UnsupportedOperation, TypeError) as error:
            raise UnsupportedOperation(f"aten.{name}: {error}") from None

    def _as_autograd_sees(self, node: Node, func: Any, args: tuple[Any, ...]) -> Node:
        """The derivative will come from the graph alone, so whatever else would shape it goes in or is refused."""
        if is_in_custom_function():
            raise UnsupportedOperation("torch.autograd.Function is not supported; shape a gradient with detach")
        if func.overloadpacket.__name__.endswith("_"):
            self._note_write(args[0], str(func.overloadpacket))
        return node if torch.is_grad_enabled() else OPERATIONS["detach"](node)

    def _note_write(self, target: Tensor, operation: str) -> None:
        if target not in self.nodes:
            raise UnsupportedOperation(f"{operation} writes to a tensor from outside the cell")
        if not torch.is_grad_enabled() and _has_gradient(self.nodes[target]):
            raise UnsupportedOperation(f"{operation} under no_grad is not supported; shape a gradient with detach")
        for other in self.nodes:
            if other is not target and other.untyped_storage() is target.untyped_storage():
                self.overwritten[other] = operation
