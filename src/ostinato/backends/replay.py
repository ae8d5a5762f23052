"""Replaying a phase without its bookkeeping.

A phase costs the host far more in deciding than in doing, and decides the same for the same sizes. A replay repeats
what one run did (allocations, PyTorch operations, kernel launches and cuBLAS calls) as a straight-line Python
function. It holds no data: it allocates afresh and reads the tensors that it is given.
"""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ostinato.compat.forking import DISPATCH_MODE_LOCK
from ostinato.compat.internals import DispatchMode, dispatch_modes_off

RUNS_BEFORE_RECORDING = 3  # recording costs as much as ten runs, so a size that comes once is not worth it
# Among many other sizes, one may seldom come again. Its runs count for less, until they have cost what recording would.
NEARBY_RUNS, SCATTERED_WEIGHT = 32, 0.2
MAX_REPLAYS = 4  # for one phase of one schedule
MAX_LINES = 400  # a longer run launches a kernel for each step, in a loop that is already lean
ALLOCATIONS = (torch.ops.aten.new_empty.default, torch.ops.aten.empty.memory_format, torch.ops.aten.empty_like.default)


class Fresh(partial[Any]):
    """An argument that a replay must ask for again, once, such as the current stream."""


class _Origin(NamedTuple):
    """A tensor as a view of one of the replay's variables."""

    variable: str
    offset: int = 0  # bytes
    is_whole: bool = True


class Replay(NamedTuple):
    run: Any  # returns NotImplemented for arguments unlike the recorded ones
    accepts: Any  # whether it would not
    # Takes the first argument and the others' tensors, from a caller that knows those to be alike. It checks their
    # addresses, and the first argument if that has tensors, and returns None otherwise.
    run_unchecked: Any
    kind: object

    @classmethod
    def of(cls, source: str, constants: dict[str, Any], kind: object = None) -> "Replay":
        exec(source, scope := dict(constants))
        return cls(scope["run"], scope["accepts"], scope["run_unchecked"], kind)


class Recording(NamedTuple):
    """Python source, in parts."""

    guards: list[list[str]]  # for each argument
    tensors: list[dict[str, str]]  # for each argument: their variables, each with the guard on its address
    body: list[str]
    constants: dict[str, Any]
    is_tied_to_length: bool

    def source(self, leading: str = "") -> str:
        """Of the functions of a `Replay`, which take the `leading` parameters first."""
        guards, others = _all_of(chain(*self.guards)), dict(chain(*map(dict.items, self.tensors[1:])))
        first = [guard.replace("arguments[0]", "first") for guard in self.guards[0] if self.tensors[0]]
        run = f"def run({leading}*arguments):", f"if not ({guards}): return NotImplemented", *self.body
        unchecked = f"def run_unchecked({leading}first, {', '.join(others)}):"
        refusal = f"if not ({_all_of([*first, *others.values()])}): return None"
        accepts = f"def accepts({leading}*arguments):", f"return {guards}"
        return "\n".join(map("\n    ".join, (run, (unchecked, refusal, *self.body), accepts)))


def _all_of(guards: Iterable[str]) -> str:
    return " and ".join(guards) or "True"


class Recorder(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.origins = WeakIdKeyDictionary()
        self.constants: dict[str, Any] = {"empty": torch.empty}
        self.originals: dict[Tensor, Tensor] = {}
        self.guards: list[list[str]] = []
        self.tensors: list[dict[str, str]] = []
        self.fresh: dict[Any, tuple[str, str]] = {}  # each one's variable and call
        self.lines: list[str] = []
        self.last_uses: dict[str, int] = {}
        self.is_faithful, self.is_tied_to_length = True, False

    def adopt(self, argument: Any) -> Any:
        """The next argument with a new alias for each tensor, since two that are one tensor now may differ later.

        Any object but a tensor or a number is the caller's to tell apart.
        """
        self.guards.append([])
        self.tensors.append({})
        return self._adopt(argument, f"arguments[{len(self.guards) - 1}]")

    def _adopt(self, value: Any, path: str) -> Any:
        guards = self.guards[-1]
        if isinstance(value, (tuple, list)):
            guards.append(f"{path} is not None and len({path}) == {len(value)}")
            return rebuilt(value, [self._adopt(item, f"{path}[{index}]") for index, item in enumerate(value)])
        if not isinstance(value, Tensor):
            if value is None or isinstance(value, (int, float)):
                guards.append(f"{path} is None" if value is None else f"{path} == {self._constant(value)}")
            return value
        alias, variable = value.detach(), f"given{len(self.originals)}"
        self.origins[alias] = _Origin(variable)
        self.originals[alias] = value
        guards.append(f"({variable} := {path}) is not None and {variable}.shape == {tuple(value.shape)}")
        guards.append(self.tensors[-1].setdefault(variable, _lies_alike(variable, value)))
        return alias

    def restore(self, value: Any) -> Any:
        """A result with the caller's own tensors in place of their aliases."""
        if isinstance(value, (tuple, list)):
            return rebuilt(value, [self.restore(item) for item in value])
        return self.originals.get(value, value) if isinstance(value, Tensor) else value

    def note(self, function: Callable[..., Any], arguments: tuple[Any, ...], by_address: bool = True) -> None:
        """Record a call outside PyTorch."""
        if len(self.lines) <= MAX_LINES:
            source = self._source(arguments, self._address if by_address else self._tensor)
            self.lines.append(f"{self._constant(function)}{source}")

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        views = result if isinstance(result, list) else [result]
        if operation.is_view and _is_plain_view(views[0], args[0]):
            base = self._origin(args[0])
            for view in views:
                offset = base.offset + view.data_ptr() - args[0].data_ptr()
                self.origins.setdefault(view, _Origin(base.variable, offset, False))
            return result
        results = result if isinstance(result, tuple) else (result,)
        if not all(isinstance(each, Tensor) for each in results):
            self.is_faithful = False  # the run may branch on it
            return result
        if operation in ALLOCATIONS and result.is_contiguous():
            place = f"dtype={self._constant(result.dtype)}, device={self._constant(result.device)}"
            call = f"empty(*{tuple(result.shape) or ((),)}, {place})"  # twice as quick as passing a tuple
            like = (own for own in self.originals if (own.dtype, own.device) == (result.dtype, result.device))
            if result.dim() and (given := next(like, None)) is not None:  # and this is quicker still
                call = f"{self.origins[given].variable}.new_empty{tuple(result.shape)}"
        else:
            keywords = "".join(f", {name}={self._source(value, self._tensor)}" for name, value in kwargs.items())
            call = f"{self._constant(operation)}(*{self._source(tuple(args), self._tensor)}{keywords})"
        if results[0] in self.origins:  # written in place
            self.lines.append(call)
            return result
        variables = [f"made{len(self.lines)}_{index}" for index in range(len(results))]
        for each, variable in zip(results, variables, strict=True):
            self.origins[each], self.last_uses[variable] = _Origin(variable), len(self.lines)
        addresses = "".join(f"; {variable}_at = {variable}.data_ptr()" for variable in variables)
        self.lines.append(f"{', '.join(variables)} = {call}{addresses}")
        return result

    def finish(self, result: Any) -> Recording | None:
        returned = self._source(result, self._tensor)
        if not self.is_faithful or len(self.lines) > MAX_LINES:
            return None
        body = [
            *(f"{variable} = {call}" for variable, call in self.fresh.values()),
            *self._freeing_lines(),
            f"return {returned}",
        ]
        return Recording(self.guards, self.tensors, body, self.constants, self.is_tied_to_length)

    def _freeing_lines(self) -> Iterator[str]:
        for number, line in enumerate(self.lines):
            yield line
            yield from (f"del {variable}" for variable, last in self.last_uses.items() if last == number)

    def _origin(self, tensor: Tensor) -> _Origin:
        if tensor not in self.origins:
            self.is_faithful &= not tensor.numel()  # data from elsewhere might not be the same next time
            self.origins[tensor] = _Origin(variable := self._constant(tensor))
            self.constants[f"{variable}_at"] = tensor.data_ptr()
        return self.origins[tensor]

    def _used(self, tensor: Tensor) -> _Origin:
        origin = self._origin(tensor)
        if origin.variable in self.last_uses:
            self.last_uses[origin.variable] = len(self.lines)
        return origin

    def _address(self, tensor: Tensor) -> str:
        variable, offset, _ = self._used(tensor)
        return f"{variable}_at + {offset}" if offset else f"{variable}_at"

    def _tensor(self, tensor: Tensor) -> str:
        variable, offset, is_whole = self._used(tensor)
        start = f"{variable}.storage_offset() + {offset // tensor.itemsize}"
        return variable if is_whole else f"{variable}.as_strided({tuple(tensor.shape)}, {tensor.stride()}, {start})"

    def _source(self, value: Any, of_tensor: Callable[[Tensor], str]) -> str:
        if isinstance(value, Tensor):
            return of_tensor(value)
        if isinstance(value, Fresh):
            call = f"{self._constant(value.func)}{self._source(value.args, of_tensor)}"
            return self.fresh.setdefault((value.func, value.args), (f"fresh{len(self.fresh)}", call))[0]
        if not isinstance(value, (tuple, list)):
            return self._constant(value)
        items = "".join(f"{self._source(item, of_tensor)}, " for item in value)
        if isinstance(value, list):
            return f"[{items}]"
        keeps_fields = hasattr(value, "_make") and of_tensor == self._tensor  # launchers take plain tuples
        return f"{self._constant(type(value))}({items})" if keeps_fields else f"({items})"

    def _constant(self, value: Any) -> str:
        if value is None or type(value) in (int, bool):
            return repr(value)
        self.constants[name := f"constant{len(self.constants)}"] = value
        return name


def _lies_alike(variable: str, tensor: Tensor) -> str:
    """Source that also reads the address. Without memory that is the tensor's offset, which is seldom large."""
    is_offset = f"{variable}_at == {variable}.storage_offset() * {tensor.itemsize}" if tensor.numel() else "False"
    is_aligned = f"{variable}_at & 15 == {tensor.data_ptr() & 15}"
    return f"(({variable}_at := {variable}.data_ptr()) >> 40 or not {is_offset}) and {is_aligned}"


def _is_plain_view(view: Tensor, base: Tensor) -> bool:
    """`to` and `reshape` may have copied, and `as_strided` cannot repeat a change of dtype."""
    return view.dtype == base.dtype and view.untyped_storage().data_ptr() == base.untyped_storage().data_ptr()


def rebuilt(like: Any, items: list[Any]) -> Any:
    return like._make(items) if hasattr(like, "_make") else list(items) if isinstance(like, list) else tuple(items)


_recorder: ContextVar[Recorder | None] = ContextVar("ostinato_recorder", default=None)
current_recorder = _recorder.get


def tie_to_length() -> None:
    """For code that computes with the exact number of rows: see `resizing`."""
    if recorder := current_recorder():
        recorder.is_tied_to_length = True


def record(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Recording | None]:
    """The function's result too."""
    recorder = Recorder()
    aliases = [*map(recorder.adopt, arguments)]
    token = _recorder.set(recorder)
    try:
        with DISPATCH_MODE_LOCK, recorder:
            result = function(*aliases)
    finally:
        _recorder.reset(token)
    return recorder.restore(result), recorder.finish(result)


def _resolved(value: Any) -> Any:
    return value() if type(value) is Fresh else value.data_ptr() if isinstance(value, Tensor) else value


def bind_addresses(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[[], None]:
    """A call of a C function that a recorder sees. It may be repeated while the stream stays the same."""
    values, recorder = [value if type(value) is int else _resolved(value) for value in arguments], current_recorder()

    def call() -> None:  # it keeps the tensors alive
        function(*values)
        if recorder:
            recorder.note(function, arguments)

    return call


def call_with_tensors(function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    """Call a Python function that a recorder sees as a whole, and not as the operations in it."""
    with dispatch_modes_off():
        function(*arguments)
    if recorder := current_recorder():
        recorder.note(function, arguments, by_address=False)


_plain_runs = count()


class Replays:
    """The replays of one function, whose tensor arguments are contiguous and always of one dtype and device."""

    def __init__(self) -> None:
        self.replays: list[Replay] = []
        self.plain_runs = 0.0
        self.last_run = 0
        self.recordings = 0
        self.last_kind: object = None

    def run(self, function: Callable[..., Any], *arguments: Any, kind: object = None) -> Any:
        """`kind` is what may differ in every call. Only one that has come several times running is recorded."""
        for replay in self.replays:
            if replay.kind == kind and (result := replay.run(*arguments)) is not NotImplemented:
                return result
        before, self.last_run = self.last_run, next(_plain_runs)
        weight = 1 if self.last_run - before <= NEARBY_RUNS else SCATTERED_WEIGHT
        self.plain_runs, self.last_kind = (
            self.plain_runs + weight if self.plain_runs and kind == self.last_kind else 1,
            kind,
        )
        if self.plain_runs <= RUNS_BEFORE_RECORDING or self.recordings >= MAX_REPLAYS:
            return function(*arguments)
        self.plain_runs, self.recordings = 0, self.recordings + 1
        result, recording = record(function, arguments)
        if recording:
            self.replays.append(Replay.of(recording.source(), recording.constants, kind))
        else:
            self.recordings = MAX_REPLAYS
        return result
