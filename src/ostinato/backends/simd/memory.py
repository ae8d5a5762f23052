"""Memory in the vector language. Addresses are integers. Floats load as the type that is computed in."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from llvmlite import ir

from ostinato.backends.simd.cpu import LINE_BYTES, computed_in
from ostinato.backends.simd.language import (
    INT,
    INT32,
    Value,
    Variable,
    as_ir,
    at_most,
    code,
    either,
    intrinsic,
    lane_numbers,
    loop,
    on_stack,
    splat,
    vector_of,
    where,
)

BYTE, INT16, FLOAT = ir.IntType(8), ir.IntType(16), ir.FloatType()
STORED = {torch.float64: ir.DoubleType(), torch.float32: FLOAT, torch.float16: INT16, torch.bfloat16: INT16}
FLOAT16_REBIAS = (127 - 15) << 23  # between the exponents of float32 and float16, among float32's bits


def pointer(address: Value, kind: Any, offset: Any = 0) -> Any:
    """`offset` is in bytes."""
    moved = code.builder.gep(address.to("inttoptr", BYTE.as_pointer()).ir, [as_ir(offset)])
    return code.builder.bitcast(moved, kind.as_pointer())


def prefetch(address: Value, offset: Any = 0) -> None:
    """Into L2."""
    intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer(address, BYTE, offset), INT32(0), INT32(2), INT32(1))


def is_set(address: Value, index: Value) -> Value:
    """In a tensor of `torch.bool`."""
    return Value(code.builder.load(pointer(address, BYTE, index))) != 0


class Integers:
    def __init__(self, address: Value) -> None:
        self.address = address

    @classmethod
    def on_stack(cls, count: int) -> "Integers":
        return cls(on_stack(INT, count).to("ptrtoint", INT))

    def __add__(self, index: Any) -> "Integers":
        return Integers(self.address + index * 8)

    def __getitem__(self, index: Any) -> Value:
        return Value(code.builder.load(pointer(self.address, INT, index * 8)))

    def __setitem__(self, index: Any, value: Any) -> None:
        code.builder.store(as_ir(value), pointer(self.address, INT, index * 8))


class Fields:
    """Named integers in memory, which are read at each use."""

    def __init__(self, names: Sequence[str], address: Value) -> None:
        self._names, self._integers = list(names), Integers(address)

    def __getattr__(self, name: str) -> Value:
        return self._integers[self._names.index(name)]

    def update(self, **values: Any) -> None:
        for name, value in values.items():
            self._integers[self._names.index(name)] = value


def first_lanes(count: Value) -> Value:
    return lane_numbers(INT32) < at_most(count, code.lanes).to("trunc", INT32)


def vectors_in(start: Any, stop: Any) -> Iterator[tuple[Value, Value]]:
    """The first index of each vector, and how many remain from there."""
    for index in loop(start, stop, code.lanes):
        yield index, stop - index


class Floats:
    """A `count` limits an access to that many lanes. Without one, the whole vector must lie in the allocation."""

    def __init__(self, address: Value, dtype: torch.dtype | None = None) -> None:
        self.address, self.dtype = address, dtype or computed_in(code.dtype)

    @property
    def kind(self) -> Any:
        return vector_of(STORED[self.dtype])

    @property
    def suffix(self) -> str:
        return f"v{code.lanes}{STORED[self.dtype].intrinsic_name}.p0"

    def __add__(self, index: Any) -> "Floats":
        return Floats(self.address + index * self.dtype.itemsize, self.dtype)

    def broadcast(self, index: Any) -> Value:
        value = Value(code.builder.load(pointer(self.address, STORED[self.dtype], index * self.dtype.itemsize)))
        return self._widened(Value(as_ir(value, self.kind)))

    def load(self, index: Any, count: Any = None) -> Value:
        """Lanes past the count are zero."""
        place, size = pointer(self.address, self.kind, index * self.dtype.itemsize), self.dtype.itemsize
        zeros = ir.Constant(self.kind, None)
        loaded = Variable(Value(zeros))
        for is_whole in self._branches(count):
            if is_whole:
                loaded.value = Value(code.builder.load(place, align=size))
            else:
                name = f"llvm.masked.load.{self.suffix}"
                loaded.value = intrinsic(name, self.kind, place, INT32(size), first_lanes(count).ir, zeros)
        return self._widened(loaded.value)

    def store(self, index: Any, value: Any, count: Any = None) -> None:
        place, size = pointer(self.address, self.kind, index * self.dtype.itemsize), self.dtype.itemsize
        stored = self._narrowed(splat(value)).ir
        for is_whole in self._branches(count):
            if is_whole:
                code.builder.store(stored, place, align=size)
            else:
                intrinsic(
                    f"llvm.masked.store.{self.suffix}", ir.VoidType(), stored, place, INT32(size), first_lanes(count).ir
                )

    def prefetch(self, index: Any) -> None:
        """The vector there."""
        for line in range(0, code.lanes * self.dtype.itemsize, LINE_BYTES):
            prefetch(self.address, index * self.dtype.itemsize + line)

    def fill(self, start: Any, stop: Any, source: "Floats | None" = None) -> None:
        """With the same places of a source, or with zeros."""
        for index, count in vectors_in(start, stop):
            self.store(index, source.load(index, count) if source else 0.0, count)

    def as_computed(self, count: Value, room: "Floats") -> "Floats":
        """These values where `broadcast` can read them: 16-bit ones are copied."""
        if self.dtype == room.dtype:
            return self
        room.fill(0, count, self)
        return room

    def _branches(self, count: Any) -> Iterator[bool]:
        return iter([count is None]) if count is None or code.cpu.has_masks else either(count >= code.lanes)

    def _widened(self, stored: Value) -> Value:
        if self.dtype == torch.bfloat16:
            stored = (stored.to("zext", vector_of(INT32)) << 16).to("bitcast", vector_of(FLOAT))
        if self.dtype == torch.float16:
            stored = _from_float16(stored)
        return stored.to("fpext", code.vector)

    def _narrowed(self, value: Value) -> Value:
        """From float64 to 16 bits by way of float32, as in PyTorch. For one step LLVM would call a helper library."""
        if self.dtype != torch.float64:
            value = value.to("fptrunc", vector_of(FLOAT))
        if self.dtype == torch.bfloat16:  # to the nearest, and to even on a tie
            bits = value.to("bitcast", vector_of(INT32))
            return where(value == value, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0).to("trunc", self.kind)
        if self.dtype == torch.float16:
            return _to_float16(value)
        return value


def _from_float16(stored: Value) -> Value:
    """Without an instruction for it, LLVM would call a helper library that may not be loaded."""
    if code.cpu.has_float16:
        return stored.to("bitcast", vector_of(ir.HalfType()))
    bits = stored.to("zext", vector_of(INT32))
    size = bits & 0x7FFF
    denormal = (size.to("sitofp", vector_of(FLOAT)) * 2.0**-24).to("bitcast", vector_of(INT32))
    usual = where(size < 0x7C00, (size << 13) + FLOAT16_REBIAS, size << 13 | 0x7F800000)
    return (where(size < 0x400, denormal, usual) | (bits & 0x8000) << 16).to("bitcast", vector_of(FLOAT))


def _to_float16(value: Value) -> Value:
    """Likewise. A sum with 0.5 rounds to the last place of float16's denormals."""
    if code.cpu.has_float16:
        return value.to("fptrunc", vector_of(ir.HalfType())).to("bitcast", vector_of(INT16))
    bits = value.to("bitcast", vector_of(INT32))
    size = bits & 0x7FFFFFFF
    denormal = (size.to("bitcast", vector_of(FLOAT)) + 0.5).to("bitcast", vector_of(INT32)) & 0x7FF
    usual = at_most((size - FLOAT16_REBIAS + 0xFFF + (size >> 13 & 1)) >> 13, 0x7C00)
    rounded = where(value == value, where(size < FLOAT16_REBIAS + (1 << 23), denormal, usual), 0x7E00)
    return (rounded | bits >> 16 & 0x8000).to("trunc", vector_of(INT16))


def tensor(address: Value) -> Floats:
    """One of the call's own dtype."""
    return Floats(address, code.dtype)
