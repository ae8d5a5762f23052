"""Two ways for an NVIDIA GPU to work ahead, in Triton and Gluon alike: prefetching, and starting a kernel early.

From Hopper on, a kernel with the option `launch_pdl` starts while the one before it still runs. It must
`await_earlier_kernels` before it touches global memory. Since it does so before it ends, that waits for them all.
"""

import triton
import triton.language as tl

from ostinato.kernels.values import Value


@triton.jit
def prefetch(pointers: Value, PER_THREAD: tl.constexpr) -> None:
    """Bring the line of each thread's first pointer into L2."""
    CONSTRAINTS: tl.constexpr = "=r," * PER_THREAD + "l" + ",l" * (PER_THREAD - 1)
    tl.inline_asm_elementwise(
        f"prefetch.global.L2 [${PER_THREAD}];", CONSTRAINTS, [pointers], tl.int32, False, PER_THREAD
    )


@triton.jit
def await_earlier_kernels() -> None:
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def await_earlier_and_admit_next(STARTS_EARLY: tl.constexpr) -> None:
    """For a short kernel. The next one's blocks would sit idle through a long one."""
    if STARTS_EARLY:
        await_earlier_kernels()
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)
