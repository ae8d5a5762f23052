"""Compiling and launching, with every question about Triton's version or the CUDA driver."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.errors import OutOfResources

from ostinato.errors import DoesNotFitError
from ostinato.plan import Device
from ostinato.tape import Fresh, current_recorder

block_barrier = gl.barrier if hasattr(gl, "barrier") else gl.thread_barrier  # renamed in Triton 3.7

Grid = tuple[int, int, int]

POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.bool: "*u8",
}


@cache
def _source_digest() -> str:
    package = Path(__file__).parent.parent
    sources = sorted([*package.glob("kernels/**/*.py"), *package.glob("plan/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


@dataclass(frozen=True, repr=False)
class Constants:
    """A kernel's compile-time argument. Subclasses are dataclasses with `repr=False`.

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
class _Constexprs:
    """Shows the compiler every attribute of a constant as a constant, which Triton does not do by itself."""

    _owner: Any

    @staticmethod
    def of(value: Any) -> Any:
        if callable(value) or isinstance(value, tl.dtype):
            return value
        return tl.constexpr(_Constexprs(value) if is_dataclass(value) or isinstance(value, tuple) else value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.of(getattr(self._owner, name))

    def __getitem__(self, index: int) -> Any:
        return self.of(self._owner[index])

    def __repr__(self) -> str:
        return "c" + hashlib.sha256(repr(self._owner).encode()).hexdigest()[:24]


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
        self._variants: dict[tuple[Any, ...], Any] = {}

    def __call__(self, grid: Grid, where: torch.device, *arguments: Any) -> None:
        self.bind(grid, where, arguments)()

    def bind(
        self, grid: Grid, where: torch.device, arguments: tuple[Any, ...], last: tuple[Any, ...] = ()
    ) -> Callable[..., Any]:
        """A function that launches on the current stream, given last arguments like `last`, which hold no tensors.

        Tensors on the meta device get only the compilation and its checks.
        """
        is_rehearsal = where.type == "meta"
        if self.device.backend == "interpreter":
            return lambda *last: is_rehearsal or self.function[grid](*arguments, *last, self.constants)
        pattern: list[Any] = [None if is_rehearsal else where.index]
        values = _to_addresses(arguments, pattern)
        variant = self._variants.get(key := tuple(pattern))
        if variant is None:
            variant = self._variants[key] = self._load(self.compile((*arguments, *last)))
        compiled, resident_blocks = variant
        if self.is_cooperative and grid[0] * grid[1] * grid[2] > resident_blocks:
            raise DoesNotFitError(f"the device keeps only {resident_blocks} of its blocks resident")
        if is_rehearsal:
            return lambda *last: None
        stream, recorder = Fresh(torch._C._cuda_getCurrentRawStream, where.index), current_recorder()
        current_stream, handles = stream(), (compiled.function, compiled.packed_metadata, None, None, None)

        def launch(*last: Any) -> None:
            try:
                compiled.run(*grid, current_stream, *handles, *values, *last, None)
            except RuntimeError as error:
                if "too many blocks in cooperative launch" in str(error):  # a context may own only some processors
                    raise DoesNotFitError(str(error)) from error
                raise
            if recorder:
                recorder.note(compiled.run, (*grid, stream, *handles, *arguments, *last, None))

        return launch

    def compile(self, arguments: Sequence[Any]) -> Any:
        """Compile for the device's architecture, which needs no GPU."""
        constants: dict[tuple[int, ...], Any] = {(len(arguments),): _Constexprs(self.constants)}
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
        source = GluonASTSource if self.function.is_gluon() else ASTSource
        target = GPUTarget(self.device.backend, self.device.arch, self.device.warp_lanes)
        return triton.compile(source(self.function, signature, constants, attributes), target, self.options)

    def _load(self, compiled: Any) -> tuple[Any, int]:
        """The kernel, ready to launch, and how many of its blocks can be resident."""
        try:
            compiled._init_handles()
        except OutOfResources as error:
            raise DoesNotFitError(str(error)) from error
        resident_blocks = self.device.processors  # a kernel that loads fits once on every processor
        if self.cluster > 1:
            resident_blocks = self.cluster * resident_clusters(compiled, self.cluster, compiled.metadata.shared)
            if not resident_blocks:
                raise DoesNotFitError(f"the device cannot hold a cluster of {self.cluster} blocks")
            # Triton's own num_ctas changes what a program means; this leaves the kernel written for one block.
            _set_attributes(
                compiled, REQUIRED_CLUSTER_WIDTH=self.cluster, REQUIRED_CLUSTER_HEIGHT=1, REQUIRED_CLUSTER_DEPTH=1
            )
        return compiled, resident_blocks


def _to_addresses(arguments: tuple[Any, ...], pattern: list[Any]) -> tuple[Any, ...]:
    """Replace tensors by their addresses, and append to `pattern` what a compilation would depend on."""
    values = []
    for value in arguments:
        if value is None:
            pattern.append(None)
        elif isinstance(value, tuple):
            value = _to_addresses(value, pattern)
        elif not isinstance(value, (int, float)):
            dtype, value = value.dtype, value.data_ptr()
            pattern.append((dtype,) if value & 15 else dtype)
        values.append(value)
    return tuple(values)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != 0:
        raise RuntimeError(f"the CUDA driver returned {result[0]!r}")
    return result[1:]


def _set_attributes(compiled: Any, **values: int) -> None:
    from cuda.bindings import driver

    for name, value in values.items():
        attribute = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        _checked(driver.cuFuncSetAttribute(driver.CUfunction(compiled.function), attribute, value))


def resident_clusters(compiled: Any, width: int, shared_bytes: int) -> int:
    """Ask the driver how many clusters of a loaded kernel it keeps on the device at once."""
    from cuda.bindings import driver

    _set_attributes(compiled, NON_PORTABLE_CLUSTER_SIZE_ALLOWED=1, MAX_DYNAMIC_SHARED_SIZE_BYTES=shared_bytes)
    cluster = driver.CUlaunchAttribute()
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = width, 1, 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = width, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = 32 * compiled.metadata.num_warps, 1, 1
    config.sharedMemBytes = shared_bytes
    config.attrs, config.numAttrs = [cluster], 1
    status, count = driver.cuOccupancyMaxActiveClusters(driver.CUfunction(compiled.function), config)
    return 0 if status == driver.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE else int(_checked((status, count))[0])
