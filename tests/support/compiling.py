"""Compiling a call's kernels for a GPU that is not there. It needs a process without the interpreter."""

import re

from torch.utils._pytree import tree_leaves

import ostinato
from facts import pretended
from ostinato.engine.choice import Choice, chosen
from support.cases import Trial
from support.scans import example
from support.user_cells import CellCase, CellTrial
from support.variants import DEVICES


def awaits_earlier_kernels(compiled):
    """Whether a kernel that starts early does so before it touches global memory."""
    if not getattr(compiled.metadata, "launch_pdl", False):
        return True
    before, wait, _ = compiled.asm["ptx"].partition("griddepcontrol.wait")
    return bool(wait) and not re.search(r"(ld|st|atom|red|prefetch|cp\.async)[\w.:]*\.global", before)


def compiled_by(run, target, choice):
    """The name, binary size and shared memory of each kernel that `run(choice)` would launch. None is launched."""
    compiled = {}

    def compile_only(kernel, arguments):
        if kernel not in compiled:
            compiled[kernel] = kernel.compile(arguments)

    run(choice._replace(backend=pretended(compile_only, DEVICES[target])))
    assert [kernel.name for kernel in compiled.values() if not awaits_earlier_kernels(kernel)] == []
    return [(kernel.name, len(kernel.kernel), kernel.metadata.shared) for kernel in compiled.values()]


def compile_call(target, variant, case, interval=None):
    """A forward and a backward pass."""
    trial = (CellTrial if isinstance(case, CellCase) else Trial)(case)
    return compiled_by(trial.run, target, variant.choice._replace(interval=interval))


def compile_step(target, name, sizes):
    def run(choice):
        step, xs, state = example(name, *sizes)
        with chosen(choice):
            tree_leaves(ostinato.Scan(step)(xs, state))[0].sum().backward()

    return compiled_by(run, target, Choice("persistent"))
