"""Compiling and launching."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from ostinato.backends.ahead import compile_ahead, current_collector
from ostinato.backends.replay import Fresh, call_with_tensors, current_recorder
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.runtime.constants import Constants, Constexprs
from ostinato.backends.triton.runtime.driver import Loaded
from ostinato.errors import DoesNotFitError, NotResidentError

# The driver's words for a grid that cannot be resident at once. Triton passes on no error code.
REFUSALS = ("too many blocks in cooperative launch", "cluster misconfiguration")

Grid = tuple[int, int, int]

POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.bool: "*u8",
}

# Triton sets its driver up and builds its launchers without a lock.
_LOADING = threading.Lock()
# Its front end changes the process's warning filters. It also holds the GIL, unlike the passes after it.
_PARSING = threading.Lock()
# Triton 3.8 unloads a kernel that is collected, but replays and CUDA graphs keep only its handle.
_loaded: list[Any] = []
_shared: dict[tuple[Any, ...], "Kernel"] = {}


class Kernel:
    """A jit function `(*arguments, constants)`, compiled once for each pattern of its arguments.

    Arguments are tensors, 32-bit integers, floats, None, and tuples of these. No integer is specialised on, so
    batch and length never cause a compilation.
    """

    def __init__(self, function: Any, constants: Constants, device: Device, cluster: int = 1, **options: Any) -> None:
        self.function = function
        self.constants = constants
        self.device = device
        self.cluster = cluster
        self.options = {"enable_fp_fusion": True, **options}
        self.is_cooperative = options.get("launch_cooperative_grid", False)
        self._variants: dict[tuple[Any, ...], Loaded] = {}
        self._compiled_patterns: set[tuple[Any, ...]] = set()

    @classmethod
    def shared(cls, function: Any, constants: Constants, device: Device, **options: Any) -> "Kernel":
        """One for all who ask with equal arguments. Hashing the jit function itself would parse all that it calls."""
        key = function.fn, constants, device, *options.items()
        return _shared.get(key) or _shared.setdefault(key, cls(function, constants, device, **options))

    def __call__(self, grid: Grid, where: torch.device, *arguments: Any) -> None:
        self.bind(grid, where, arguments)()

    def bind(
        self, grid: Grid, where: torch.device, arguments: tuple[Any, ...], last: tuple[Any, ...] = ()
    ) -> Callable[..., Any]:
        """A function that launches on the current stream, given last arguments like `last`, which hold no tensors.

        Tensors on the meta device get only the compilation and its checks.
        """
        is_rehearsal = where.type == "meta"
        if self.device.platform == "interpreter":
            interpret = (lambda *given: None) if is_rehearsal else self.function[grid]
            return lambda *last: call_with_tensors(interpret, (*arguments, *last, self.constants))
        pattern: list[Any] = [None if is_rehearsal else where.index]
        values = _to_addresses(arguments, pattern)
        key = tuple(pattern)
        if is_rehearsal and (collect := current_collector()):
            if key[1:] not in self._compiled_patterns:
                self._compiled_patterns.add(key[1:])
                collect(partial(self.device.driver.prepare, self, (*arguments, *last)))
            return lambda *last: None
        run, handles, resident_blocks, _ = self._variants.get(key) or self._new_variant(key, (*arguments, *last))
        if self.is_cooperative and grid[0] * grid[1] * grid[2] > resident_blocks:
            raise DoesNotFitError(f"the device keeps only {resident_blocks} of its blocks resident")
        if is_rehearsal:
            return lambda *last: None
        stream, recorder = Fresh(self.device.driver.stream, where.index), current_recorder()
        stream_now = stream()

        def launch(*last: Any) -> None:
            run(*grid, stream_now, *handles, *values, *last, None)
            if recorder:
                recorder.note(run, (*grid, stream, *handles, *arguments, *last, None))

        return launch

    def _new_variant(self, key: tuple[Any, ...], arguments: tuple[Any, ...]) -> Loaded:
        with _LOADING:
            if key not in self._variants:
                _loaded.append(loaded := self.device.driver.load(self, arguments))
                if self.is_cooperative or self.cluster > 1:
                    loaded = loaded._replace(run=partial(_run_if_resident, loaded.run))
                self._variants[key] = loaded
                self._compiled_patterns.add(key[1:])
        return self._variants[key]

    def compile(self, arguments: Sequence[Any]) -> Any:
        """Compile for the device's architecture, which needs no GPU."""
        source = self.source(arguments)
        target = GPUTarget(self.device.platform, self.device.arch, self.device.warp_lanes)
        with suppress(_CompiledAheadError):
            return triton.compile(source, target, self.options)
        return triton.compile(source, target, self.options)

    def source(self, arguments: Sequence[Any]) -> Any:
        constants: dict[tuple[int, ...], Any] = {(len(arguments),): Constexprs(self.constants)}
        attributes: dict[tuple[int, ...], Any] = {}

        def type_of(value: Any, path: tuple[int, ...]) -> Any:
            if isinstance(value, tuple):
                types = [type_of(item, (*path, index)) for index, item in enumerate(value)]
                return value._make(types) if hasattr(value, "_make") else tuple(types)
            if value is None:
                constants[path] = None
                return "constexpr"
            if not isinstance(value, Tensor):
                return "fp32" if isinstance(value, float) else "i32"
            if value.data_ptr() % 16 == 0:
                attributes[path] = [["tt.divisibility", 16]]
            return POINTER_TYPES[value.dtype]

        signature = dict(zip(self.function.arg_names, (*type_of(tuple(arguments), ()), "constexpr"), strict=True))
        source_type = GluonASTSource if self.function.is_gluon() else ASTSource
        source = source_type(self.function, signature, constants, attributes)
        # Triton's own key depends on what the process has compiled before. The constants' repr covers the source.
        facts = f"{self.function.__module__}.{self.function.__name__} {signature} {attributes} {self.constants}"
        source.hash = hashlib.sha256(facts.encode()).hexdigest
        source.make_ir = partial(_parse, source.make_ir)
        return source


class _CompiledAheadError(Exception):
    """The kernel should be in the cache now."""


def _parse(make_ir: Callable[..., Any], *arguments: Any) -> Any:
    """Triton calls this only for a kernel that its cache lacks."""
    if compile_ahead():
        raise _CompiledAheadError
    with _PARSING:
        return make_ir(*arguments)


def _run_if_resident(run: Callable[..., Any], *arguments: Any) -> None:
    """A context may own only some of the processors, which only a launch finds out."""
    try:
        run(*arguments)
    except RuntimeError as error:
        if any(refusal in str(error) for refusal in REFUSALS):
            raise NotResidentError(str(error)) from error
        raise


def _to_addresses(arguments: tuple[Any, ...], pattern: list[Any]) -> tuple[Any, ...]:
    """Replace tensors by their addresses, and append to `pattern` what a compilation would depend on."""
    values = []
    for value in arguments:
        if value is None:
            pattern.append(None)
        elif isinstance(value, tuple):
            pattern.append(len(value))
            value = _to_addresses(value, pattern)
        elif not isinstance(value, (int, float)):
            dtype, value = value.dtype, value.data_ptr()
            pattern.append((dtype,) if value & 15 else dtype)
        values.append(value)
    return tuple(values)
