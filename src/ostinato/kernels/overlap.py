"""Starting a kernel while the one before it still runs, which hides the gap between launches. From Hopper on.

A kernel that is launched with `launch_pdl` must `await_earlier_kernels` before it touches global memory. Each kernel
does so before it ends, so waiting for the last one waits for them all.
"""

import triton
import triton.language as tl


@triton.jit
def await_earlier_kernels() -> None:
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def await_earlier_and_admit_next(OVERLAPS: tl.constexpr) -> None:
    """For a short kernel. The next one's blocks would sit idle through a long one."""
    if OVERLAPS:
        await_earlier_kernels()
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)
