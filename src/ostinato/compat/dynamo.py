"""Keeping Dynamo out of eager code.

After a graph break Dynamo compiles every Python function that it meets. `torch.compiler.disable` would stop that, at
the price of a wrapper on every call and of importing Dynamo. A mark on the function's code costs neither.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
_callback = getattr(_frames, "get_eval_frame_callback", lambda: None)


def _marked(function: Any, with_callees: bool) -> Any:
    try:
        skip, default = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
        strategy = _frames._FrameExecStrategy(skip, skip if with_callees else default)
        _frames.set_code_exec_strategy(function.__code__, strategy)
    except (AttributeError, TypeError):  # these names are private, and have changed
        return torch.compiler.disable(function, recursive=with_callees)
    function._torchdynamo_disable = True
    function._torchdynamo_disable_msg = (
        "ostinato runs Scan, packed sequences, recompute() and torch.func transforms outside the graph"
    )
    return function


def untraced(function: Function) -> Function:
    """Dynamo traces neither the function nor anything that it calls."""
    return _marked(function, with_callees=True)


def runs_eagerly(function: Function) -> Function:
    """Dynamo does not trace the function, but stays on, so that `is_between_graphs` can tell."""
    return _marked(function, with_callees=False)


@runs_eagerly
def is_between_graphs() -> bool:
    """Whether this is the eager part of a call to a compiled function."""
    return _callback() is not None


def constant(function: Function) -> Function:
    """Dynamo calls it while tracing. This is `torch.compiler.assume_constant_result`, which imports Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
