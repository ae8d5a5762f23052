"""Taking our operator out of exported programs."""

from functools import partial
from typing import Any

import torch

from ostinato.compat.internals import FunctionalMode, scan, tensors_in
from ostinato.errors import UnsupportedError
from ostinato.integrations.decomposition import decomposed, looped_layer
from ostinato.integrations.onnx import onnx_layer
from ostinato.integrations.operators import recurrence
from ostinato.integrations.time_loop import CANNOT_UNROLL


def decompose(program: "torch.export.ExportedProgram", *, unroll: bool = False) -> "torch.export.ExportedProgram":
    """A copy of an exported program that holds only PyTorch's operators, and so runs without ostinato.

    Each direction of each layer becomes one loop. With `unroll` its steps are written out, which needs a fixed length.
    """
    if not isinstance(program, torch.export.ExportedProgram):
        raise TypeError(f"program must be what torch.export.export returns, got {type(program).__name__}")
    if unroll and any(node.target is scan for node in program.graph.nodes):  # a `Scan` of dynamic length
        raise UnsupportedError(CANNOT_UNROLL)
    rule = partial(decomposed, partial(looped_layer, unroll=unroll))
    return program.run_decompositions({torch.ops.ostinato.recurrence.default: rule})


def _functionalized(mode: Any, operator: Any, types: Any, arguments: Any, options: Any) -> Any:
    """The ONNX exporter functionalizes every program, however it was captured, before it translates it.

    An entry in PyTorch's global table of decompositions would reach fake tensors and Inductor too.
    """
    if not torch.onnx.is_in_onnx_export():
        return mode.__torch_dispatch__(operator, types, arguments, options)
    with mode:
        tensors, with_tensors = tensors_in(arguments)
        # Or the exporter would differentiate each loop, which is slow and fails on a variance.
        return decomposed(onnx_layer, *with_tensors(tensor.detach() for tensor in tensors))


if FunctionalMode:
    recurrence.register_torch_dispatch(FunctionalMode, _functionalized)
