"""What the sequence modules and the cells share: finding the weights, and who serves an eager call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import Proxy
from torch.fx.proxy import TraceError

from ostinato.choice import current_choice
from ostinato.engine.native import run_native
from ostinato.engine.routing import Route, route
from ostinato.engine.run import Request, run
from ostinato.frames import is_between_graphs, runs_eagerly
from ostinato.tooling.transforms import run_transformed

LOOP_WHEN_COMPILED = Route("loop", "PyTorch's operator is never chosen under torch.compile")


class Prepared(NamedTuple):
    request: Request
    route: Route
    is_transformed: bool
    is_transposed: bool = False  # a batch-first input runs time-major


def current_weights(module: nn.Module, names: Any) -> list[Any]:
    """As they are now: a parametrisation or `functional_call` may have replaced them since the last call."""
    parameters = module._parameters
    return [parameters[name] if name in parameters else getattr(module, name) for name in names]


def as_fx_leaf(module: nn.Module, forward: Any, input: Proxy, hx: Any, **options: Any) -> Proxy:
    """One node for the whole module. `torch.fx` does that by itself only for classes defined in `torch.nn`."""
    tracer: Any = input.tracer
    name = tracer.path_of_module(module)
    if type(module).forward is not forward or module._forward_pre_hooks or module._forward_hooks:
        # Whatever led here has been traced already, and the node would run it again.
        raise TraceError(
            f"torch.fx cannot trace {name or 'the model'}, which has hooks or a forward of its own: "
            "call ostinato.restore before tracing, and ostinato.accelerate on the result"
        )
    given = {option: value for option, value in options.items() if value is not None and value is not False}
    return tracer.create_proxy("call_module", name, (input, hx), given)


def route_for(x: Tensor, native_obstacle: str, transformed: bool) -> Route:
    obstacle = "rules for torch.func and forward-mode derivatives" if transformed else native_obstacle
    return route(current_choice().name, x.device, x.dtype, obstacle)


@runs_eagerly
def serve(prepared: Prepared) -> Sequence[Any]:
    """The output and then the final states."""
    request, chosen, transformed, _ = prepared
    if chosen.kind != "native":
        return run_transformed(request, chosen) if transformed else run(request, chosen)
    if is_between_graphs() and not chosen.is_forced:
        return run(request, LOOP_WHEN_COMPILED)
    return run_native(request, chosen.is_forced)
