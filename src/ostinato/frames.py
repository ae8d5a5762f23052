"""Keeping Dynamo out of eager code.

After a graph break Dynamo compiles every Python function that it meets. `torch.compiler.disable` would stop that, at
the price of a wrapper on every call and of importing Dynamo. A mark on the function's code costs neither.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_frames: Any = torch._C._dynamo.eval_frame
_SKIP, _DEFAULT = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT


def _marked(function: Any, callees: Any) -> Any:
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(_SKIP, callees))
    function._torchdynamo_disable = True
    function._torchdynamo_disable_msg = "ostinato runs packed sequences and torch.func transforms outside the graph"
    return function


def untraced(function: Function) -> Function:
    """Dynamo traces neither the function nor anything that it calls."""
    return _marked(function, _SKIP)


def runs_eagerly(function: Function) -> Function:
    """Dynamo does not trace the function, but stays on, so that `is_between_graphs` can tell."""
    return _marked(function, _DEFAULT)


@runs_eagerly
def is_between_graphs() -> bool:
    """Whether this is the eager part of a call to a compiled function."""
    return _frames.get_eval_frame_callback() is not None
