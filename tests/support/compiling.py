"""Compiling a call's kernels for a GPU that is not there. It needs a process without the interpreter."""

import re

from facts import pretended
from support.cases import Trial
from support.user_cells import CellCase, CellTrial
from support.variants import DEVICES


def awaits_earlier_kernels(compiled):
    """Whether a kernel that starts early does so before it touches global memory."""
    if not getattr(compiled.metadata, "launch_pdl", False):
        return True
    before, wait, _ = compiled.asm["ptx"].partition("griddepcontrol.wait")
    return bool(wait) and not re.search(r"(ld|st|atom|red|prefetch|cp\.async)[\w.:]*\.global", before)


def compile_call(target, variant, case):
    """The name, binary size and shared memory of each kernel of a forward and a backward pass. None is launched."""
    compiled = {}

    def compile_only(kernel, arguments):
        if kernel not in compiled:
            compiled[kernel] = kernel.compile(arguments)

    choice = variant.choice._replace(backend=pretended(compile_only, DEVICES[target]))
    (CellTrial if isinstance(case, CellCase) else Trial)(case).run(choice)
    assert [kernel.name for kernel in compiled.values() if not awaits_earlier_kernels(kernel)] == []
    return [(kernel.name, len(kernel.kernel), kernel.metadata.shared) for kernel in compiled.values()]
