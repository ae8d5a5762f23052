"""A small vector language. Running a kernel's Python function writes its LLVM IR.

A `Value` is a 64-bit integer, a truth value, or a vector of these or of floats. Python numbers and scalars widen to
match the other operand. `for index in loop(...)` and `with when(...)` write control flow, and run their body once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy
from llvmlite import ir

BIT, INT32, INT = ir.IntType(1), ir.IntType(32), ir.IntType(64)

# What is being written: its module, builder, cpu, dtype, lanes and vector type. `compiler` sets them, under its lock.
code = SimpleNamespace()


def element_of(kind: Any) -> Any:
    return getattr(kind, "element", kind)


def vector_of(element: Any) -> Any:
    return ir.VectorType(element, code.lanes)


def as_ir(value: Any, kind: Any = INT) -> Any:
    is_vector = isinstance(kind, ir.VectorType)
    if not isinstance(value, Value):
        with numpy.errstate(over="ignore"):
            number = float(numpy.float32(value)) if element_of(kind) == ir.FloatType() else value
        return ir.Constant(kind, [number] * kind.count if is_vector else number)
    if not is_vector or isinstance(value.ir.type, ir.VectorType):
        return value.ir
    first = Value(code.builder.insert_element(ir.Constant(kind, None), value.ir, INT32(0)))
    return shuffle(first, first, [0] * kind.count).ir


def _matched(*values: Any) -> list[Any]:
    kinds = [value.ir.type for value in values if isinstance(value, Value)]
    kind = max(kinds, key=lambda kind: isinstance(kind, ir.VectorType), default=INT)
    return [as_ir(value, kind) for value in values]


def _arithmetic(on_integers: str, on_floats: str = "") -> tuple[Any, Any]:
    def method(left: Any, right: Any) -> "Value":
        left, right = _matched(left, right)
        if isinstance(element_of(left.type), ir.IntType):
            return Value(getattr(code.builder, on_integers)(left, right))
        return Value(getattr(code.builder, on_floats)(left, right, flags=["contract"]))

    return method, lambda right, left: method(left, right)


def _comparison(symbol: str) -> Any:
    def method(left: Any, right: Any) -> "Value":
        left, right = _matched(left, right)
        is_integer = isinstance(element_of(left.type), ir.IntType)
        return Value((code.builder.icmp_signed if is_integer else code.builder.fcmp_ordered)(symbol, left, right))

    return method


class Value:
    def __init__(self, value: Any) -> None:
        self.ir = value

    __add__, __radd__ = _arithmetic("add", "fadd")
    __sub__, __rsub__ = _arithmetic("sub", "fsub")
    __mul__, __rmul__ = _arithmetic("mul", "fmul")
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv")
    __floordiv__, __rfloordiv__ = _arithmetic("udiv")  # of integers that are not negative
    __mod__, __rmod__ = _arithmetic("urem")
    __and__, __rand__ = _arithmetic("and_")
    __or__, __ror__ = _arithmetic("or_")
    __xor__, __rxor__ = _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl")[0], _arithmetic("ashr")[0]
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))

    def __invert__(self) -> "Value":
        return Value(code.builder.not_(self.ir))

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the kernel runs: use `when` or `where`")

    def to(self, instruction: str, kind: Any) -> "Value":
        return Value(getattr(code.builder, instruction)(self.ir, kind))


def as_value(integer: int) -> Value:
    return Value(as_ir(integer))


def splat(value: Any) -> Value:
    """As a vector of floats."""
    return Value(as_ir(value, code.vector))


def lane_numbers(element: Any = INT) -> Value:
    return Value(ir.Constant(vector_of(element), list(range(code.lanes))))


def shuffle(first: Value, second: Value, order: Sequence[int]) -> Value:
    return Value(code.builder.shuffle_vector(first.ir, second.ir, ir.Constant(vector_of(INT32), list(order))))


def where(condition: Value, yes: Any, no: Any) -> Value:
    return Value(code.builder.select(condition.ir, *_matched(yes, no)))


def at_most(value: Any, bound: Any) -> Value:
    """A NaN stays."""
    return where(value > bound, bound, value)


def at_least(value: Any, bound: Any) -> Value:
    return where(value < bound, bound, value)


def intrinsic(name: str, result: Any, *arguments: Any) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    declared = code.module.globals.get(name) or ir.Function(code.module, signature, name)
    return Value(code.builder.call(declared, arguments))


def on_stack(kind: Any, count: int = 1) -> Value:
    block = code.builder.block
    code.builder.position_at_start(code.builder.function.entry_basic_block)
    place = code.builder.alloca(kind, count if count > 1 else None)
    code.builder.position_at_end(block)
    return Value(place)


class Variable:
    """A value that changes in a loop or a branch."""

    def __init__(self, value: Any) -> None:
        (first,) = _matched(value)
        self.kind, self.place = first.type, on_stack(first.type).ir
        self.value = value

    @property
    def value(self) -> Value:
        return Value(code.builder.load(self.place))

    @value.setter
    def value(self, value: Any) -> None:
        code.builder.store(as_ir(value, self.kind), self.place)


def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    head, body, end = (code.builder.append_basic_block() for _ in range(3))
    code.builder.branch(head)
    code.builder.position_at_end(head)
    code.builder.cbranch(condition().ir, body, end)
    code.builder.position_at_end(body)
    yield
    code.builder.branch(head)
    code.builder.position_at_end(end)


def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
    index = Variable(start)
    for _ in repeat_while(lambda: index.value < stop):
        yield (now := index.value)
        index.value = now + step


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with code.builder.if_then(condition.ir):
        yield


def either(condition: Value) -> Iterator[bool]:
    """`for holds in either(condition)` writes both branches."""
    with code.builder.if_else(condition.ir) as branches:
        for holds, branch in zip((True, False), branches, strict=True):
            with branch:
                yield holds


def cases(selector: Value, numbers: Sequence[int]) -> Iterator[int]:
    end = code.builder.append_basic_block()
    switch = code.builder.switch(selector.ir, end)
    for number in numbers:
        switch.add_case(INT(number), block := code.builder.append_basic_block())
        code.builder.position_at_end(block)
        yield number
        code.builder.branch(end)
    code.builder.position_at_end(end)


def function(name: str, parameters: int, body: Callable[..., Any]) -> Any:
    """Write a function of integers, which returns one, once. It stays a function, so that each is quick to compile."""
    if name in code.module.globals:
        return code.module.globals[name]
    outer = getattr(code, "builder", None)
    written = ir.Function(code.module, ir.FunctionType(INT, [INT] * parameters), name)
    written.attributes.add("noinline")
    written.attributes.add("nounwind")
    code.builder = ir.IRBuilder(written.append_basic_block())
    result = body(*map(Value, written.args))
    code.builder.ret(as_ir(0 if result is None else result))
    code.builder = outer
    return written


def call(target: Any, *arguments: Any) -> Value:
    """A written function, or the one at an address."""
    if isinstance(target, Value):
        target = target.to("inttoptr", ir.FunctionType(INT, [INT] * len(arguments)).as_pointer()).ir
    return Value(code.builder.call(target, [as_ir(argument) for argument in arguments]))


@contextmanager
def widened(factor: int) -> Iterator[None]:
    """Vectors of several registers, whose instructions LLVM interleaves."""
    usual = code.lanes, code.vector
    code.lanes *= factor
    code.vector = vector_of(code.vector.element)
    yield
    code.lanes, code.vector = usual
