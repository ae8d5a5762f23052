"""What the sequence modules and the cells share."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.fx.proxy import TraceError

from ostinato.backends.gpu_rivalry import cell_advantage
from ostinato.compat.dynamo import constant, untraced
from ostinato.compat.internals import (
    is_any_autocast_on,
    is_counting_flops,
    is_jit_tracing,
    is_transformed,
    lacks_memory,
)
from ostinato.engine.call import OptionalStates, needs_gradients, schedule_of
from ostinato.engine.choice import AUTOMATIC, current_choice
from ostinato.engine.schedule import Schedule
from ostinato.engine.segments import needs_segments
from ostinato.integrations import transforms
from ostinato.nn.lowering import sources_of
from ostinato.nn.watching import WATCHERS
from ostinato.spec.network import Network
from ostinato.spec.sequences import Sequences
from ostinato.spec.storage import network_text, network_with

PLAIN_WEIGHTS = {Tensor, nn.Parameter}  # a subclass, such as for per-sample gradients, may have its own RNN operator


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
            "trace with a torch.fx.Tracer whose is_leaf_module is true of it"
        )
    given = {option: value for option, value in options.items() if value is not None and value is not False}
    return tracer.create_proxy("call_module", name, (input, hx), given)


@constant
def traced_form(*arguments: Any) -> tuple[Any, ...]:
    """What Dynamo needs of `network_with(*arguments)`: the dense form's text, its sources and its masks."""
    network = network_with(*arguments)
    masks = network.step.mask_probability("call"), network.cell.masks > 0
    return network_text(network.dense), network.state_sizes, sources_of(network), *masks


def eager_schedule(
    network: Network,
    sequences: Sequences,
    x: Tensor,
    initial: OptionalStates,
    weights: Sequence[Tensor],
    transformed: bool,
    is_cell: bool,
) -> Schedule:
    choice, obstacle = current_choice(), _beyond_packing(network)
    if transformed:
        choice, obstacle = choice.saving_all, transforms.OBSTACLE
    elif choice.name != "native" and is_counting_flops():
        obstacle = obstacle or "count of its products in FlopCounterMode"
    tensors = *weights, x, *initial
    # On a GPU such calls are refused, since the other ways are too slow to pass unnoticed.
    unseen = _hidden_from_kernels(tensors, weights) if x.is_cpu and choice.name == "auto" and not transformed else ""
    if not obstacle and needs_segments(network, sequences) and (unseen or x.is_meta):
        obstacle = network.extension or ("resets" if sequences.lengths is None else "lengths")  # packing reads values
    trains = torch.is_grad_enabled() if unseen else needs_gradients(tensors)  # a subclass may refuse to say
    return schedule_of(network, sequences, x, initial, trains, choice, obstacle, unseen, is_cell)


@cache
def _beyond_packing(network: Network) -> str:
    return replace(network, reverse=False).extension


@untraced
def leaves_step_to_pytorch(x: Tensor, weight_ih: Tensor | None, weight_hh: Tensor | None) -> bool:
    """The commonest cases of the rules for cells, found at once, since looking the call up would cost it 10%."""
    is_left: object = is_any_autocast_on() and torch.is_autocast_enabled(x.device.type)
    # To compare a traced size would put a bound on it, or warn.
    reads_sizes = not is_left and type(x) is Tensor and x.is_cuda and not is_jit_tracing()
    if reads_sizes and weight_ih is not None and weight_hh is not None:
        trains, batch = weight_hh.requires_grad and torch.is_grad_enabled(), x.shape[0] if x.dim() == 2 else 1
        is_left = cell_advantage(weight_ih.numel() + weight_hh.numel(), batch, trains)
    return bool(is_left) and current_choice() is AUTOMATIC and not (WATCHERS or is_transformed())


def _hidden_from_kernels(tensors: OptionalStates, weights: Sequence[Tensor]) -> str:
    if not PLAIN_WEIGHTS.issuperset(map(type, weights)):
        return "the weights are of a subclass of Tensor"
    if any(tensor is not None and (lacks_memory(tensor) or tensor.layout != torch.strided) for tensor in tensors):
        return "the kernels read only plain tensors"
    return ""
