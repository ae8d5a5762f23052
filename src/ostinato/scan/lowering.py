"""From the part of a step's graph that follows its states to expressions over buffers, and products between them.

It works on demand. A state asks for its columns of a value, which asks its operands, down to what must lie in a
buffer: a state, a hoisted tensor, a product's result, or a reduction whose group a stage does not hold whole.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from math import inf, prod
from operator import add
from typing import Any, NamedTuple

import numpy
import torch

from ostinato.cells.graph import ONE, ZERO, Node, apply, as_mask, as_node, as_number, inputs
from ostinato.cells.operations import OPERATIONS, UnsupportedOperation, flat_at_zero, installed_clamps
from ostinato.scan.columns import Break, Columns, Pattern, broadcast, mixing, pattern_of, through
from ostinato.scan.graph import VIEWS, Obstacle, Scope, Value
from ostinato.spec.cycle import Buffer, Carry

aten = torch.ops.aten
MAX_PIECES = 32  # of one tensor, each with its own expression
MAX_GATES = 6  # that a stage reduces together, each with reductions of its own
PAIRWISE = {"sum": "add", "peak": "maximum"}
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv")
EXACT_ON_INTEGERS = ("cast", "detach", "where", "masked_fill")


class Term(NamedTuple):
    node: Node
    size: int = 0  # of the groups that its stage must have, or 0 if any will do


class Write(NamedTuple):
    buffer: int
    column: int
    width: int  # of its stage, in units
    term: Term
    is_by_group: bool = False  # one value for each group


@dataclass
class Product:
    """All the matrices that multiply one operand, side by side."""

    operand: int
    result: int
    blocks: int
    depth: int
    matrices: list[Value] = field(default_factory=list)  # [blocks, width, depth] each

    @property
    def width(self) -> int:
        return sum(matrix.shape[1] for matrix in self.matrices)


Source = Callable[[Columns], Term]


class Lowering:
    def __init__(self, batch: int, dtype: torch.dtype) -> None:
        self.batch, self.dtype = batch, dtype
        self.operations = OPERATIONS | installed_clamps()
        self.buffers: list[Buffer] = []
        self.carries: dict[Value, Carry] = {}
        self.hoisted: dict[tuple[Value, bool], int] = {}  # by the value and whether all sequences share it
        self.leaves: dict[Node, tuple[int, Pattern]] = {}
        self.writes: list[Write] = []
        self.products: dict[Any, Product] = {}
        self._known: dict[Any, Any] = {}

    def new_buffer(self, width: int, dtype: torch.dtype | None = None, *kind: Any) -> int:
        self.buffers.append(Buffer(width, dtype or self.dtype, *kind))
        return len(self.buffers) - 1

    def add_state(self, value: Value) -> None:
        width = len(Columns.rows_of(value, self.batch).offsets)
        self.carries[value] = Carry(self.new_buffer(width, None, "even"), self.new_buffer(width, None, "odd"))

    def write(self, buffer: int, value: Value) -> None:
        self._write(buffer, self._pieces(partial(self.term, value), Columns.rows_of(value, self.batch), value))

    def _write(self, buffer: int, pieces: list[tuple[int, Term]]) -> None:
        column = 0
        for width, term in pieces:
            self.writes.append(Write(buffer, column, width, term._replace(node=as_number(term.node))))
            column += width

    def _pieces(self, source: Source, columns: Columns, value: Value) -> list[tuple[int, Term]]:
        pieces, pending = [], [columns]
        while pending:
            try:
                pieces.append((len(pending[-1].offsets), source(pending[-1])))
                pending.pop()
            except Break as where:
                pending[-1:] = [pending[-1].part(where.position, None), pending[-1].part(0, where.position)]
            if len(pieces) + len(pending) > MAX_PIECES:
                raise Obstacle(f"{value.name} needs its operand's columns in too many pieces", value.line)
        return pieces

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def _stored(self, pieces: list[tuple[int, Term]]) -> int:
        def store() -> int:
            self._write(buffer := self.new_buffer(sum(width for width, _ in pieces)), pieces)
            return buffer

        return self._once(("stored", *pieces), store)

    def _read(self, buffer: int, offsets: numpy.ndarray, may_repeat: bool = False) -> Term:
        pattern = pattern_of(offsets, may_repeat)
        node = self._once((buffer, pattern), lambda: inputs("leaf", len(self.leaves) + 1)[-1])
        self.leaves[node] = buffer, pattern
        return Term(node, pattern.size)

    def _in_groups(self, term: Term, size: int, width: int) -> Node:
        """A term whose own groups differ goes through a buffer."""
        if term.size in (0, size):
            return term.node
        return self._read(self._stored([(width, term)]), numpy.arange(width)).node

    def _combined(self, function: Callable[..., Node], columns: Columns, *terms: Term) -> Term:
        size = next((term.size for term in terms if term.size), 0)
        node = function(*(self._in_groups(term, size, len(columns.offsets)) for term in terms))
        return Term(node, 0 if node.is_constant else size)

    def term(self, value: Value, columns: Columns) -> Term:
        make = self._computed if value.scope == Scope.STATE else self._fused_or_read
        return self._once((value, columns.key), partial(make, value, columns))

    def _operand(self, operand: Any, result: Value, columns: Columns) -> Term:
        if isinstance(operand, Value):
            return self.term(operand, broadcast(operand, result, columns))
        return Term(as_node(operand))

    def _fused_or_read(self, value: Value, columns: Columns) -> Term:
        """Pointwise work on the inputs costs a kernel less than a pass over memory costs PyTorch."""
        if value.op == "full" or (value.op == "constant" and value.size == 1):
            return Term(as_node(value.args[0] if value.op == "full" else value.args[0].item()))
        is_exact = all(own.dtype.is_floating_point or own.dtype == torch.bool for own in (value, *value.operands))
        is_light = value.op in VIEWS or (value.is_pointwise and value.scope)
        if is_light and is_exact and all(own.dtype.itemsize <= self.dtype.itemsize for own in value.operands):
            try:
                return self._computed(value, columns)
            except (Break, Obstacle):
                pass
        is_shared = self.batch > 1 and not columns.pitch
        width = value.size if is_shared else value.size // self.batch
        if value.dtype.is_complex or columns.offsets.max() >= width or columns.pitch not in (0, width):
            raise Obstacle(f"the result of {value.name} does not have the batch as its first axis", value.line)
        if (value, is_shared) not in self.hoisted:
            dtype = value.dtype if value.dtype.is_floating_point and value.dtype.itemsize in (2, 4) else self.dtype
            self.hoisted[value, is_shared] = self.new_buffer(
                width, dtype, "step" if value.scope else "fixed", is_shared
            )
        return self._read(self.hoisted[value, is_shared], columns.offsets, may_repeat=True)

    def _computed(self, value: Value, columns: Columns) -> Term:
        if value.op == "state":
            width = value.size // self.batch
            if (self.batch > 1 and columns.pitch != width) or columns.offsets.max() >= width:
                raise Obstacle("the step mixes the states of different sequences")
            return self._read(self.carries[value].before, columns.offsets)
        if value.op in VIEWS:
            return self.term(*through(value, columns))
        if value.op == "rounded":
            raise Obstacle(f"a cast to {value.dtype} lies on the cycle, and the kernels would not round", value.line)
        if value.op == "item" and value.args[1] == 0 and value.args[0].name != "max":
            value = value.args[0]  # the other results of a normalisation serve only autograd
        if value.is_pointwise:
            return self._pointwise(value, columns)
        if value.name in PRODUCTS:
            return self._product(value, columns)
        if rule := getattr(self, f"_aten_{value.name.strip('_')}", None):
            return rule(value, columns, *value.args, **value.kwargs)
        name = value.args[0].name if value.op == "item" else value.name
        raise Obstacle(
            f"aten.{name} lies on the cycle through the state, and the kernels have no such operation", value.line
        )

    def _pointwise(self, value: Value, columns: Columns) -> Term:
        name, is_integer = value.name, not (value.dtype.is_floating_point or value.dtype == torch.bool)
        operation: Any = {"cast": lambda x: x, "surrogate": partial(apply, "surrogate")}.get(
            name
        ) or self.operations.get(name)
        operation = operation or self.operations.get(f"{name}.{value.op.__name__.partition('.')[2]}")
        rounds = is_integer and any(own.dtype.is_floating_point for own in value.operands)
        if not operation or rounds or value.dtype.is_complex or (is_integer and name not in EXACT_ON_INTEGERS):
            what = f"aten.{name}" + f" with a result of {value.dtype}" * bool(operation)
            raise Obstacle(
                f"{what} lies on the cycle through the state, and the kernels have no such operation", value.line
            )
        arguments = dict(enumerate(value.args)) | value.kwargs
        terms = {
            key: self._operand(own, value, columns)
            for key, own in arguments.items()
            if isinstance(own, Value | int | float)
        }

        def expression(*nodes: Node) -> Node:
            given = arguments | dict(zip(terms, nodes, strict=True))
            try:
                node = operation(*map(given.get, range(len(value.args))), **{key: given[key] for key in value.kwargs})
            except (UnsupportedOperation, TypeError) as error:
                raise Obstacle(f"aten.{name}: {error}", value.line) from None
            return as_mask(node) if value.dtype == torch.bool else as_number(node)

        return self._combined(expression, columns, *terms.values())

    def _product(self, value: Value, columns: Columns) -> Term:
        *added, left, right = value.args
        if value.name == "mv":
            right = right.reshaped(*right.shape, 1)
        left, right = (own.reshaped(*[1] * (3 - len(own.shape)), *own.shape) for own in (left, right))
        if Scope.STATE not in (left.scope, right.scope):  # only the addend is on the cycle
            plain = Value(aten.bmm.default, (left, right), (*left.shape[:2], right.shape[2]), value.dtype)
            result = self.term(self._once((value, "plain"), lambda: plain), columns)
        else:
            product, column_of, row_of = self._once((value, "product"), partial(self._placed, value, left, right))
            elements = columns.elements
            if (row_of[elements] != numpy.arange(self.batch)[:, None]).any():
                raise mixing(value)
            if (place := Columns.of(column_of[elements], value)).pitch:
                raise mixing(value)
            result = self._read(product.result, place.offsets)
        alpha, beta = (value.kwargs.get(name, 1) for name in ("alpha", "beta"))
        terms = [result, *(self._operand(own, value, columns) for own in added if beta)]
        return self._combined(lambda result, addend=ZERO: result * alpha + addend * beta, columns, *terms)

    def _placed(self, value: Value, left: Value, right: Value) -> tuple[Product, numpy.ndarray, numpy.ndarray]:
        """The product, and the column and sequence of each element of its result."""
        is_turned = left.scope != Scope.STATE
        rows, matrix = (_transposed(right), left) if is_turned else (left, _transposed(right))
        (blocks, height, depth), width = rows.shape, matrix.shape[1]
        if matrix.scope != Scope.CALL:
            raise Obstacle(f"both factors of aten.{value.name} change from step to step", value.line)
        if height % self.batch or not (depth and width):
            raise Obstacle(f"aten.{value.name} has a matrix for each sequence, or mixes them", value.line)
        each = height // self.batch  # rows of one sequence, which are blocks with the same weights
        operand = rows.reshaped(blocks, self.batch, each, depth).permuted(1, 0, 2, 3)
        if each > 1:
            repeated = Value(
                "expand", (matrix.reshaped(blocks, 1, width, depth),), (blocks, each, width, depth), matrix.dtype
            )
            matrix = repeated.reshaped(blocks * each, width, depth)
        pieces = self._pieces(partial(self.term, operand), Columns.rows_of(operand, self.batch), value)
        # Only a single block can take more matrices without moving the columns that are already in use.
        key = (*pieces, matrix.dtype, value if blocks * each > 1 else None)
        if key not in self.products:
            self.products[key] = Product(self._whole_buffer(pieces), self.new_buffer(0), blocks * each, depth)
        product = self.products[key]
        block, row, unit = numpy.indices((blocks, height, width), sparse=True)
        tables = numpy.broadcast_arrays(product.width + (block * each + row % each) * width + unit, row // each)
        product.matrices.append(matrix)
        column_of, row_of = ((table.transpose(0, 2, 1) if is_turned else table).ravel() for table in tables)
        return product, column_of, row_of

    def _whole_buffer(self, pieces: list[tuple[int, Term]]) -> int:
        buffer, pattern = self.leaves.get(pieces[0][1].node, (-1, None))
        is_state = any(buffer == carry.before for carry in self.carries.values())
        if len(pieces) == 1 and is_state and pattern == Pattern(0, 1) and pieces[0][0] == self.buffers[buffer].width:
            return buffer
        return self._stored(pieces)

    def _reduced(self, kind: str, key: Any, source: Source, size: int, groups: Columns, value: Value) -> Term:
        """For each unit, a reduction of one run of `size` elements that the source has."""
        if size == 1:
            return Term(ZERO) if kind == "variance" else source(groups)

        def across(each: Columns) -> Term:
            pieces = self._pieces(source, members := each.members(size), value)
            width = len(members.offsets)
            term = pieces[0][1] if len(pieces) == 1 else self._read(self._stored(pieces), numpy.arange(width))
            node = self._in_groups(term, size, width)
            if node.is_constant:
                return Term({"sum": node * size, "peak": node, "variance": ZERO}[kind])
            return Term(apply(kind, node), size)

        distinct = groups._replace(offsets=numpy.unique(groups.offsets))
        if numpy.array_equal(groups.offsets, distinct.offsets.repeat(size)):
            return across(distinct)
        count, rest = divmod(size, width := len(groups.offsets))
        if len(distinct.offsets) == 1 < width and count <= MAX_GATES and not rest:  # over all gates, as of each unit
            with suppress(Break):
                gates = [source(distinct.members(size).part(at, at + width)) for at in range(0, size, width)]
                if all(gate.size in (0, width) and not gate.node.is_constant for gate in gates):
                    return Term(_across_gates(kind, [gate.node for gate in gates], width), width)

        def store() -> int:
            buffer = self.new_buffer(count := len(distinct.offsets))
            self.writes.append(Write(buffer, 0, count * size, across(distinct)._replace(size=size), is_by_group=True))
            return buffer

        return self._read(
            self._once((kind, key, size, distinct.key), store), distinct.offsets.searchsorted(groups.offsets)
        )

    def _of(self, kind: str, x: Value, size: int, groups: Columns, value: Value) -> Term:
        if x.op == "permute" and 1 < size <= MAX_GATES and kind != "variance":  # a short axis that was not the last
            members = groups.members(size)
            terms = (self.term(x, members._replace(offsets=members.offsets[at::size])) for at in range(size))
            return self._combined(lambda *nodes: reduce(partial(apply, PAIRWISE[kind]), nodes), groups, *terms)
        return self._reduced(kind, x, partial(self.term, x), size, groups, value)

    def _aten_sum(self, value: Value, columns: Columns, x: Value, dim: Any = None, *_: Any, **__: Any) -> Term:
        if not value.dtype.is_floating_point:
            raise Obstacle("a sum of integers lies on the cycle through the state", value.line)
        return self._of("sum", *_with_axes_last(x, dim), columns, value)

    def _aten_mean(self, value: Value, columns: Columns, x: Value, *arguments: Any, **options: Any) -> Term:
        total = self._aten_sum(value, columns, x, *arguments, **options)
        return total._replace(node=total.node / (x.size // value.size))

    def _aten_var(self, value: Value, columns: Columns, x: Value, dim: Any = None, **options: Any) -> Term:
        x, size = _with_axes_last(x, dim)
        variance, correction = self._of("variance", x, size, columns, value), options.get("correction")
        return variance._replace(
            node=variance.node * (as_node(size) / (size - (1 if correction is None else correction)))
        )

    def _aten_std(self, value: Value, columns: Columns, *arguments: Any, **options: Any) -> Term:
        return self._combined(_root, columns, self._aten_var(value, columns, *arguments, **options))

    def _aten_linalg_vector_norm(
        self, value: Value, columns: Columns, x: Value, order: float = 2, dim: Any = None, *_: Any, **__: Any
    ) -> Term:
        if order not in (1, 2):
            raise Obstacle(f"a norm of order {order} lies on the cycle through the state", value.line)
        terms = self._once(
            (value, "terms"), lambda: x.then(aten.mul.Tensor, x, x) if order == 2 else x.then(aten.abs.default, x)
        )
        total = self._aten_sum(value, columns, terms, dim)
        return self._combined(_root, columns, total) if order == 2 else total

    def _aten_native_layer_norm(
        self, value: Value, columns: Columns, x: Value, axes: list[int], gain: Any, shift: Any, eps: float
    ) -> Term:
        size = prod(axes)
        total, variance = (self._of(kind, x, size, columns.groups(size, value), value) for kind in ("sum", "variance"))
        learned = self._operand(gain or 1.0, value, columns), self._operand(shift or 0.0, value, columns)

        def normalised(x: Node, total: Node, variance: Node, gain: Node, shift: Node) -> Node:
            return (x - total / size) * (ONE / apply("sqrt", variance + eps)) * gain + shift

        return self._combined(normalised, columns, self.term(x, columns), total, variance, *learned)

    def _below_peak(self, x: Value, size: int, value: Value, columns: Columns) -> Term:
        peak = self._of("peak", x, size, columns.groups(size, value), value)
        return self._combined(lambda x, peak: x - apply("detach", peak), columns, self.term(x, columns), peak)

    def _aten_softmax(self, value: Value, columns: Columns, x: Value, dim: int, *_: Any, is_log: bool = False) -> Term:
        moved, size = _with_axes_last(x, dim)
        if (order := _order_with_last(x, dim)) != sorted(order):
            last = self._once((value, "last"), lambda: replace(value, args=(moved, -1, False), shape=moved.shape))
            return self.term(last.permuted(*numpy.argsort(order).tolist()), columns)

        def weight(own: Columns) -> Term:
            return self._combined(partial(apply, "exp"), own, self._below_peak(x, size, value, own))

        total = self._reduced("sum", (x, "weights"), weight, size, columns.groups(size, value), value)
        if is_log:
            return self._combined(
                lambda x, total: x - apply("log", total), columns, self._below_peak(x, size, value, columns), total
            )
        return self._combined(partial(apply, "div"), columns, weight(columns), total)

    def _aten_log_softmax(self, value: Value, columns: Columns, *arguments: Any) -> Term:
        return self._aten_softmax(value, columns, *arguments, is_log=True)

    def _counted(self, count: int) -> Value:
        return self._once(("count", count), lambda: Value("count", (), (count,), self.dtype))

    def _aten_argmax(self, value: Value, columns: Columns, x: Value, dim: Any = None, *_: Any) -> Term:
        """The first place of the peak, or of a NaN."""
        x, size = _with_axes_last(x, dim)

        def place(own: Columns) -> Term:
            def negated(x: Node, peak: Node, number: Node) -> Node:
                return apply("where", apply("or", apply("eq", x, peak), OPERATIONS["isnan"](x)), number * -1.0, -inf)

            peak, numbers = self._of("peak", x, size, own.groups(size, value), value), self._counted(size)
            return self._combined(negated, own, self.term(x, own), peak, self._operand(numbers, x, own))

        first = self._reduced("peak", (x, "places"), place, size, columns, value)
        return first._replace(node=apply("detach", ZERO - first.node))

    def _aten_one_hot(self, value: Value, columns: Columns, chosen: Value, size: int) -> Term:
        terms = self.term(chosen, columns.groups(size, value)), self._operand(self._counted(size), value, columns)
        return self._combined(lambda chosen, number: as_number(apply("eq", chosen, number)), columns, *terms)


def _transposed(matrices: Value) -> Value:
    """`Linear` multiplies by the transpose of its weight, which this gives back as it is."""
    blocks, rows, columns = matrices.shape
    if blocks > 1:
        return matrices.permuted(0, 2, 1)
    return matrices.reshaped(rows, columns).permuted(1, 0).reshaped(1, columns, rows)


def _across_gates(kind: str, gates: list[Node], width: int) -> Node:
    if kind != "variance":
        return apply(kind, reduce(partial(apply, PAIRWISE[kind]), gates))
    means = [apply("sum", gate) / width for gate in gates]
    mean = reduce(add, means) / len(gates)
    spreads = (apply("variance", gate) + (own - mean) * (own - mean) for gate, own in zip(gates, means, strict=True))
    return reduce(add, spreads) / len(gates)


def _root(x: Node) -> Node:
    return flat_at_zero(partial(apply, "sqrt"), x)


def _order_with_last(x: Value, dim: Any) -> list[int]:
    rank = len(x.shape)
    axes = {axis % rank for axis in ([dim] if isinstance(dim, int) else dim or range(rank))}
    return sorted(range(rank), key=axes.__contains__)


def _with_axes_last(x: Value, dim: Any) -> tuple[Value, int]:
    """And the number of elements along them."""
    axes = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return x.permuted(*_order_with_last(x, dim)), prod(x.shape[axis] for axis in axes)
