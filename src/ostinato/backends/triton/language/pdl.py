"""Programmatic dependent launch: a kernel with the option `launch_pdl` starts while the one before it still runs.

It must `await_earlier_kernels` before it touches global memory. It does so before it ends, so that waits for all.
"""

import triton
import triton.language as tl


@triton.jit
def await_earlier_kernels() -> None:
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def await_earlier_and_admit_next(STARTS_EARLY: tl.constexpr) -> None:
    """For a short kernel. The next one's blocks would sit idle through a long one."""
    if STARTS_EARLY:
        await_earlier_kernels()
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)
