"""`ostinato.explain`."""

from typing import Any

from torch import nn

from ostinato.engine.explanation import Explanation, explain_call
from ostinato.nn import eager
from ostinato.nn.cell_modules import CellModule
from ostinato.nn.modules import SequenceModule
from ostinato.nn.scan import Scan
from ostinato.nn.serving import current_weights


def explain(module: nn.Module, input: Any, hx: Any = None, **options: Any) -> Explanation:
    """What `module(input, hx, **options)` would run here and now, and why. This compiles kernels but runs none."""
    if isinstance(module, Scan):
        return module._explain(input, hx, **options)
    if not isinstance(module, (SequenceModule, CellModule)):
        kind = type(module)
        raise TypeError(f"module must be one of ostinato's, got {kind.__module__}.{kind.__qualname__}")
    options = {name: value for name, value in options.items() if value is not None}
    known = ("lengths", "resets", "return_all_states") if isinstance(module, SequenceModule) else ()
    if unknown := options.keys() - known:
        raise TypeError(f"{type(module).__name__}.forward() got an unexpected keyword argument {min(unknown)!r}")
    settings = module._call_settings(bool(options.pop("return_all_states", False)))
    weights = current_weights(module, settings.network.weight_shapes if known else settings.network.weight_kinds[0])
    return explain_call(*eager.checked(settings, input, module._unpack_states(hx), weights, **options))
