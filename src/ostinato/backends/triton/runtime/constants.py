"""A kernel's compile-time argument, and how the compiler sees it."""

import hashlib
from dataclasses import dataclass, fields, is_dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import triton.language as tl


@cache
def _source_digest() -> str:
    package = Path(__file__).parents[3]
    patterns = "backends/triton/**/*.py", "backends/masks.py", "backends/problem.py", "spec/*.py"
    sources = sorted(path for pattern in patterns for path in package.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


@dataclass(frozen=True, repr=False)
class Constants:
    """Subclasses are dataclasses with `repr=False`.

    Triton's disk cache keys on the repr and cannot see code that is reached through an argument, so the repr
    is a digest of the fields and of the kernels' source.
    """

    @cached_property
    def _digest(self) -> str:
        values = [getattr(self, field.name) for field in fields(self)]
        return hashlib.sha256(f"{values}{_source_digest()}".encode()).hexdigest()[:24]

    def __repr__(self) -> str:
        return f"{type(self).__name__}_{self._digest}"


@dataclass(frozen=True, repr=False)
class Constexprs:
    """Shows the compiler every attribute of a constant as a constant, which Triton does not do by itself."""

    _owner: Any

    @staticmethod
    def of(value: Any) -> Any:
        if callable(value) or isinstance(value, tl.dtype):
            return value
        if type(value) is tuple:
            return tl.tuple([Constexprs.of(item) for item in value])
        return tl.constexpr(Constexprs(value) if is_dataclass(value) or isinstance(value, tuple) else value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.of(getattr(self._owner, name))

    def __repr__(self) -> str:
        return "c" + hashlib.sha256(repr(self._owner).encode()).hexdigest()[:24]
