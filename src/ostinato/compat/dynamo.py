"""Keeping Dynamo out of eager code.

After a graph break Dynamo compiles every Python function that it meets. `torch.compiler.disable` would stop that, at
the price of a wrapper on every call and of importing Dynamo. A mark on the function's code costs neither.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)


def untraced(function: Function) -> Function:
    """Dynamo traces neither the function nor anything that it calls."""
    marked: Any = function
    try:
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(marked.__code__, _frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):  # these names are private, and have changed
        return torch.compiler.disable(marked)
    marked._torchdynamo_disable = True
    marked._torchdynamo_disable_msg = (
        "ostinato runs Scan, packed sequences, recompute() and torch.func transforms outside the graph"
    )
    return function


def constant(function: Function) -> Function:
    """Dynamo calls it while tracing. This is `torch.compiler.assume_constant_result`, which imports Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
