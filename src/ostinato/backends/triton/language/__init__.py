"""What every kernel is written with. The submodules have PTX, arithmetic and scaling.

Triton evaluates the annotations of jit functions, and accepts only its own classes there.
A tuple that mixes tuples with single values must end with a single value: Triton 3.6 otherwise loses its type.
A constant flag joins run-time arithmetic as `FLAG * 1`, which makes it an integer and not a one-bit value.
A comprehension runs only over a tuple, hence `tl.tuple(range(n))`. In the interpreter it makes a list.
"""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from ostinato.spec.sizes import SECTION_ALIGNMENT

SECTION = tl.constexpr(SECTION_ALIGNMENT)
MAX_POLLS = tl.constexpr(1 << 26)  # of global memory: tens of seconds; only a broken launch waits that long

Value: TypeAlias = tl.tensor  # also a pointer or a scalar
Values: TypeAlias = tl.tuple
Fields: TypeAlias = tl.tuple  # a named tuple from the host, such as `KernelArgs`

block_barrier = gl.barrier if hasattr(gl, "barrier") else gl.thread_barrier  # renamed in Triton 3.7


@triton.jit
def pairwise_sum(terms: Values) -> Value:
    if len(terms) == 1:
        total = terms[0]
    else:
        total = pairwise_sum(terms[: len(terms) // 2]) + pairwise_sum(terms[len(terms) // 2 :])
    return total


@triton.jit
def aligned(size: Value, ALIGNMENT: tl.constexpr) -> Value:
    """Shows the compiler that a size is a multiple of the alignment, so that it moves vectors."""
    return size // ALIGNMENT * ALIGNMENT


@triton.jit
def split_columns(sums: Value, COUNT: tl.constexpr) -> Values:
    if COUNT == 1:
        parts = (sums,)
    else:
        first, second = tl.split(tl.permute(tl.reshape(sums, (sums.shape[0], 2, sums.shape[1] // 2)), (0, 2, 1)))
        parts = split_columns(first, COUNT // 2) + split_columns(second, COUNT // 2)
    return parts


@triton.jit
def prefetch(pointers: Value, PER_THREAD: tl.constexpr) -> None:
    """On an NVIDIA GPU, bring the line of each thread's first pointer into L2."""
    INSTRUCTION: tl.constexpr = f"prefetch.global.L2 [${PER_THREAD}];"
    CONSTRAINTS: tl.constexpr = "=r," * PER_THREAD + "l" + ",l" * (PER_THREAD - 1)
    tl.inline_asm_elementwise(INSTRUCTION, CONSTRAINTS, [pointers], tl.int32, False, PER_THREAD)
