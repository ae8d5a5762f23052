"""Prefetching on an NVIDIA GPU, in Triton and Gluon alike."""

import triton
import triton.language as tl

from ostinato.backends.triton.language.values import Value


@triton.jit
def prefetch(pointers: Value, PER_THREAD: tl.constexpr) -> None:
    """Bring the line of each thread's first pointer into L2."""
    CONSTRAINTS: tl.constexpr = "=r," * PER_THREAD + "l" + ",l" * (PER_THREAD - 1)
    tl.inline_asm_elementwise(
        f"prefetch.global.L2 [${PER_THREAD}];", CONSTRAINTS, [pointers], tl.int32, False, PER_THREAD
    )
