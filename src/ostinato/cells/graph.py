"""Expression graphs over the primitives, and programs that run them on tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from ostinato.cells.primitives import PRIMITIVES


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An input, a constant, or a primitive applied to other nodes. Equal expressions are one object."""

    operation: str
    operands: tuple[Node, ...] = ()
    # An input's name or a constant's value.
    payload: Any = None

    @property
    def is_constant(self) -> bool:
        return self.operation == "constant"

    @property
    def is_mask(self) -> bool:
        return PRIMITIVES[self.operation].returns_mask if self.operands else isinstance(self.payload, bool)

    @property
    def reduces(self) -> bool:
        return bool(self.operands) and PRIMITIVES[self.operation].reduces

    def __add__(self, other: Operand) -> Node:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Node:
        return apply("sub", self, other)

    def __mul__(self, other: Operand) -> Node:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Node:
        return apply("div", self, other)


Operand = Node | float
Nodes = tuple[Node, ...]

_interned: dict[tuple[str, Nodes, str], Node] = {}


def _node(operation: str, operands: Nodes = (), payload: Any = None) -> Node:
    # The repr tells True from 1.0 and makes NaN equal to itself.
    return _interned.setdefault((operation, operands, repr(payload)), Node(operation, operands, payload))


def inputs(name: str, count: int) -> Nodes:
    """The elements of the tuple argument ``name``."""
    return tuple(_node("input", payload=f"{name}[{index}]") for index in range(count))


def as_node(value: Operand) -> Node:
    if isinstance(value, Node):
        return value
    return _node("constant", payload=value if isinstance(value, bool) else float(value))


ZERO, ONE = as_node(0.0), as_node(1.0)


def as_number(node: Node) -> Node:
    return apply("where", node, ONE, ZERO) if node.is_mask else node


def as_mask(node: Node) -> Node:
    return node if node.is_mask else apply("not", apply("eq", node, ZERO))


def apply(operation: str, *arguments: Operand) -> Node:
    """The node for a primitive, with constants folded and identities dropped."""
    primitive = PRIMITIVES[operation]
    operands = tuple(
        as_mask(node) if position < primitive.mask_operands else as_number(node)
        for position, node in enumerate(map(as_node, arguments))
    )
    if operation == "where" and operands[0].is_constant:
        return operands[1] if operands[0].payload else operands[2]
    if all(node.is_constant for node in operands):
        scalars = (torch.tensor(node.payload, dtype=torch.float64, device="cpu") for node in operands)
        return as_node(primitive.pytorch(*scalars).item())
    first, last = operands[0], operands[-1]
    if (operation, last) in (("add", ZERO), ("sub", ZERO), ("mul", ONE)):
        return first
    if (operation, first) in (("add", ZERO), ("mul", ONE)):
        return last
    if operation == "div" and last.is_constant:
        return first * (ONE / last)
    return _node(operation, operands)


def schedule(outputs: Iterable[Node], known: Iterable[Node] = ()) -> list[Node]:
    """Every node that ``outputs`` need, operands first, leaving out the ``known`` ones and what only they need."""
    seen = set(known)
    order = []
    # Not by recursion, which a deep cell would exhaust.
    pending = [(output, False) for output in outputs][::-1]
    while pending:
        node, has_operands = pending.pop()
        if has_operands:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending += [(node, True), *((operand, False) for operand in reversed(node.operands))]
    return order


def differentiable_inputs(outputs: Sequence[Node]) -> set[Node]:
    """Those that a gradient of the outputs can reach."""
    barriers = [each for each in schedule(outputs) if each.is_mask or each.operation == "detach"]
    return {each for each in schedule(outputs, known=barriers) if each.operation == "input"}


def substitute(outputs: Nodes, replacements: Mapping[Node, Node]) -> Nodes:
    rebuilt = dict(replacements)
    for node in schedule(outputs, known=replacements):
        rebuilt[node] = apply(node.operation, *(rebuilt[each] for each in node.operands)) if node.operands else node
    return tuple(rebuilt[node] for node in outputs)


class Program:
    """A function from named tuples of values to one tuple, or to several. Calling it runs PyTorch operations."""

    def __init__(self, parameters: Mapping[str, int], *results: Nodes) -> None:
        self.parameters = dict(parameters)
        self.results = results
        self.inputs = [node for name, count in parameters.items() for node in inputs(name, count)]
        self.body = schedule((node for result in results for node in result), known=self.inputs)
        depths = dict.fromkeys(self.inputs, 0)
        for node in self.body:
            depths[node] = max((depths[operand] for operand in node.operands), default=0) + node.reduces
        self.body.sort(key=lambda node: (depths[node], not node.reduces))
        # Reductions that do not depend on each other are adjacent, and a scan makes them in one round.
        reductions = (node for node in self.body if node.reduces)
        self.rounds = [tuple(nodes) for _, nodes in groupby(reductions, depths.get)]

    def __call__(self, *arguments: Sequence[Any]) -> Any:
        for (name, count), argument in zip(self.parameters.items(), arguments, strict=True):
            if len(argument) != count:
                raise ValueError(f"{name} must hold {count} tensors, got {len(argument)}")
        given = [value for argument in arguments for value in argument]
        values = dict(zip(self.inputs, given, strict=True))
        for node in self.body:
            if node.is_constant:
                values[node] = node.payload
                continue
            primitive = PRIMITIVES[node.operation]
            operands = [values[operand] for operand in node.operands]
            if not primitive.takes_scalars:
                operands = [each if torch.is_tensor(each) else given[0].new_full((), each) for each in operands]
            values[node] = primitive.pytorch(*operands)
        results = tuple(tuple(values[node] for node in result) for result in self.results)
        return results if len(results) > 1 else results[0]
