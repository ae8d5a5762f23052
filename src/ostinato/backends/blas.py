"""Large products through a BLAS library, for any back end.

`torch.mm` takes its TF32 setting from a process-wide flag that is not the RNN's, and setting that flag around a
call would change other threads' results. So on NVIDIA GPUs this calls the cuBLAS that PyTorch has loaded.
"""

import ctypes
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from ostinato.backends.ahead import skips_copies
from ostinato.backends.gemm import ColumnSum, Form, Gemm
from ostinato.backends.replay import Fresh, bind_addresses
from ostinato.compat.internals import allows_tf32, current_stream
from ostinato.spec.layer import Precision
from ostinato.spec.sizes import planned_rows, rounded_up

# From cuBLAS's library_types.h and cublas_api.h.
DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
COMPUTE_TYPES = {"half": 68, "exact": 69, "tf32": 77}  # 32F, 32F_PEDANTIC, 32F_FAST_TF32
DEFAULT_ALGORITHM, NO_REDUCED_PRECISION_REDUCTION = -1, 16
ZERO, ONE = ctypes.pointer(ctypes.c_float(0)), ctypes.pointer(ctypes.c_float(1))

# With anything under 32 MiB cuBLAS picks other kernels, which split a long sum less or not at all. On an H200 most
# float32 sums then took 1.2 to 3.4 times as long, and an unaligned float16 one 54 times, whatever the smaller size.
SMALL_WORKSPACE_BYTES, FULL_WORKSPACE_BYTES = 2**20, 2**25
LONGEST_SHORT_SUM = (
    1024  # terms; there the full workspace saved 1 us of 13, and would have been most of a call's memory
)

# cuBLAS is three times slower unless every row is a multiple of 16 bytes. Measured on an H200, in microseconds:
GAIN_PER_MULTIPLY = {"tf32": 1.2e-8, "half": 0.7e-8, "exact": 0.0}
COST_PER_COPY, COST_PER_COPIED_BYTE = 15.0, 1e-6
GAIN_PER_TRANSPOSED_MULTIPLY = 2.5e-9  # its TF32 kernels want both operands contiguous along the contraction
# With the left operand transposed, its TF32 times follow tiles 256 wide. Turning the product round gained from -4% to
# 49% where that takes LEAST_SAVING times fewer tiles. Elsewhere, and at widths within one tile, it mostly lost.
WIDE_TILE, LEAST_SAVING = 256, 1.3
COST_PER_TILED_MULTIPLY = 1e-8  # 200 TFLOP/s


@cache
def _cublas() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).split('.')[0]}")


@cache
def _has_cublas() -> bool:
    """AMD and Windows have none of that name, and the loop must run there too."""
    with suppress(OSError):
        return bool(_cublas())
    return False


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_cublas(), name)(*arguments):
        raise RuntimeError(f"{name} returned status {status}")


class _Handle:
    """Our own for one GPU, so that neither our settings nor PyTorch's reach the other's products."""

    def __init__(self) -> None:
        self.pointer, self.lock = ctypes.c_void_p(), threading.Lock()
        _call("cublasCreate_v2", ctypes.byref(self.pointer))
        _call("cublasSetMathMode", self.pointer, NO_REDUCED_PRECISION_REDUCTION)  # or a split sum's parts get 16 bits

    def multiply(self, gemm: Any, stream: int, workspace: int, size: int, *arguments: Any) -> None:
        with self.lock:
            _call("cublasSetStream_v2", self.pointer, ctypes.c_void_p(stream))
            _call("cublasSetWorkspace_v2", self.pointer, ctypes.c_void_p(workspace), ctypes.c_size_t(size))
            gemm(self.pointer, *arguments)


@cache
def _handle(gpu: int) -> _Handle:
    return _Handle()


@cache
def _gemm(is_batched: bool) -> Any:
    function = _cublas().cublasGemmStridedBatchedEx if is_batched else _cublas().cublasGemmEx
    number, pointer = ctypes.c_int, ctypes.c_void_p
    matrix: list[Any] = [pointer, number, number, *[ctypes.c_longlong] * is_batched]
    counts = [number] * (2 + is_batched)
    function.argtypes = [pointer, *[number] * 5, pointer, *matrix, *matrix, pointer, *matrix, *counts]
    function.errcheck = _raise_on_failure
    return function


def _raise_on_failure(status: Any, function: Any, arguments: tuple[Any, ...]) -> Any:
    if status != 0:
        raise RuntimeError(f"cuBLAS returned status {status} for the sizes {arguments[3:6]}")


def precision_of(dtype: torch.dtype, is_on_gpu: bool, operation: str = "rnn") -> Precision:
    if dtype.itemsize == 2:
        return "half"
    return "tf32" if dtype == torch.float32 and is_on_gpu and allows_tf32(operation) else "exact"


def multiply_each(gemms: Sequence[Gemm], form: Form, precision: Precision, sums: Sequence[ColumnSum] = ()) -> None:
    for out, lefts, rights, rows in gemms:
        for term, (left, right) in enumerate(zip(lefts, rights, strict=True)):
            result, factor = (rows.of(out), rows.of(left)) if rows else (out, left)
            matmul(result, factor, right, precision, *form, term > 0)
    for out, parts in sums:
        if out.dtype == parts.dtype:
            torch.sum(parts, 0, out=out)
        else:
            out.copy_(parts.sum(0))


def pytorch_would_round(precision: Precision, like: Tensor) -> bool:
    """Whether `@` would use TF32 although the RNN's switch is off. Multiplying in float64 avoids that."""
    return precision == "exact" and like.is_cuda and allows_tf32("matmul")


def matmul(
    out: Tensor,
    left: Tensor,
    right: Tensor,
    precision: Precision,
    transpose_left: bool = False,
    transpose_right: bool = False,
    accumulate: bool = False,
) -> None:
    """`out = left @ right`, or `+=`, for matrices whose rows are contiguous. `out` and `left` may be batches."""
    if skips_copies(out):
        return
    sizes = out.numel() // out.shape[-1], out.shape[-1], left.shape[-2 if transpose_left else -1]
    multiplies = prod(Form(transpose_left, transpose_right).planned(*sizes))
    if not (transpose_left or transpose_right) and _repays_transposing(right, precision, multiplies):
        right, transpose_right = right.T.contiguous(), True
    if precision == "tf32" and transpose_left and out.dim() == 2 and _repays_turning(out, multiplies):
        turned = out.new_empty(out.shape[::-1])
        matmul(turned, right, left, precision, not transpose_right)
        (out.add_ if accumulate else out.copy_)(turned.T)
        return
    transposes, gain = (transpose_left, transpose_right), multiplies * GAIN_PER_MULTIPLY[precision]
    pads = _worthwhile_pads((out, left, right), transposes, gain) if gain > COST_PER_COPY and out.dim() == 2 else None
    if pads:
        factors = zip((left, right), pads[1:], strict=True)
        left, right = (torch.constant_pad_nd(matrix, pad) if pad else matrix for matrix, pad in factors)
    if not (pads and pads[0]):
        _bind(out, left, right, precision, transposes, accumulate, _new_workspace)()
        return
    rows, width = out.shape
    result = out.new_empty(rows + pads[0][3], width + pads[0][1])
    _bind(result, left, right, precision, transposes, False, _new_workspace)()
    (out.add_ if accumulate else out.copy_)(result[:rows, :width])


def bind_matmuls(
    products: Iterable[tuple[Tensor, Sequence[Tensor], Tensor]], precision: Precision, transpose_right: bool
) -> list[list[Callable[[], None]]]:
    """For each (out, lefts, right), the `matmul` of each left factor, to be repeated at the least cost to the host.

    All must be aligned. They share a workspace, and so must run on one stream.
    """
    bound, workspace = [], cache(_new_workspace)
    for out, lefts, right in products:
        copies = not transpose_right and _repays_transposing(right, precision, out.numel() * len(right))
        factor, transposes = right.T.contiguous() if copies else right, (False, transpose_right or copies)
        bound.append([_bind(out, left, factor, precision, transposes, False, workspace) for left in lefts])
    return bound


def _repays_transposing(matrix: Tensor, precision: Precision, multiplies: int) -> bool:
    cost = COST_PER_COPY + 4 * matrix.nbytes * COST_PER_COPIED_BYTE
    return precision == "tf32" and multiplies * GAIN_PER_TRANSPOSED_MULTIPLY > cost


def _repays_turning(out: Tensor, multiplies: int) -> bool:
    turned, straight = (rounded_up(size, WIDE_TILE) / size for size in out.shape)
    gain = multiplies * (straight - turned) * COST_PER_TILED_MULTIPLY
    is_wide = min(out.shape) > WIDE_TILE
    return is_wide and straight > LEAST_SAVING * turned and gain > COST_PER_COPY + 4 * out.nbytes * COST_PER_COPIED_BYTE


def _worthwhile_pads(
    matrices: tuple[Tensor, Tensor, Tensor], transposes: tuple[bool, bool], gain: float
) -> list[tuple[int, ...] | None] | None:
    """How to pad a copy of each of (out, left, right) that is not aligned, unless the copies cost more than `gain`."""
    multiple = 16 // matrices[0].itemsize
    axes = [tuple(own) for own in ("mn", "km" if transposes[0] else "mk", "nk" if transposes[1] else "kn")]
    missing = {own[1]: -matrix.shape[1] % multiple for matrix, own in zip(matrices, axes, strict=True)}
    pads: list[tuple[int, ...] | None] = []
    cost = 0.0
    for matrix, (row_axis, column_axis) in zip(matrices, axes, strict=True):
        pad = (0, missing[column_axis], 0, missing.get(row_axis, 0))
        is_unfit = any(pad) or matrix.data_ptr() % 16 or matrix.stride(0) % multiple
        pads.append(pad if is_unfit else None)
        size = planned_rows(len(matrix)) * matrix.shape[1] * matrix.itemsize
        cost += COST_PER_COPY + size * COST_PER_COPIED_BYTE if is_unfit else 0
    return pads if 0 < cost < gain else None


def _multiply_in_pytorch(
    out: Tensor, left: Tensor, right: Tensor, transposes: tuple[bool, bool], accumulate: bool
) -> None:
    left, right = (own.mT if turns else own for own, turns in zip((left, right), transposes, strict=True))
    if out.dim() == 2:
        out.addmm_(left, right, beta=int(accumulate))
    else:
        out.baddbmm_(left, right.expand(len(out), -1, -1), beta=int(accumulate))


def _workspace_bytes(depth: int, transposes: tuple[bool, bool]) -> int:
    """Inference multiplies by a transposed weight, and keeps to the small workspace."""
    is_long = planned_rows(depth) > LONGEST_SHORT_SUM
    return FULL_WORKSPACE_BYTES if is_long and transposes != (False, True) else SMALL_WORKSPACE_BYTES


def _new_workspace(size: int, where: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=where)


def _bind(
    out: Tensor,
    left: Tensor,
    right: Tensor,
    precision: Precision,
    transposes: tuple[bool, bool],
    accumulate: bool,
    workspace: Callable[[int, torch.device], Tensor],
) -> Callable[[], None]:
    if out.is_meta:  # a rehearsal
        return lambda: None
    if not (out.is_cuda and out.dtype in DATA_TYPES and _has_cublas()):
        return partial(_multiply_in_pytorch, out, left, right, transposes, accumulate)
    transpose_left, transpose_right = transposes
    (*batch, rows, width), depth = out.shape, left.shape[-2 if transpose_left else -1]
    gpu, size = out.get_device(), _workspace_bytes(depth, transposes)

    def layout(matrix: Tensor) -> tuple[int, ...]:
        spacing = [matrix.stride(0) if matrix.dim() == 3 else 0 for _ in batch]
        return DATA_TYPES[matrix.dtype], max(matrix.stride(-2), matrix.shape[-1]), *spacing

    # cuBLAS is column-major: it computes the transpose of the result from the operands in the other order.
    arguments = (
        *(_gemm(bool(batch)), Fresh(current_stream, gpu), workspace(size, out.device), size),
        *(transpose_right, transpose_left, width, rows, depth, ONE, right, *layout(right), left, *layout(left)),
        *(ONE if accumulate else ZERO, out, *layout(out), *batch, COMPUTE_TYPES[precision], DEFAULT_ALGORITHM),
    )
    return bind_addresses(_handle(gpu).multiply, arguments)
