"""PyTorch's private names, which a new release may move. `dynamo.py` has Dynamo's.

Each is looked up once. One that is gone gives way to a slower substitute, or to an error in the feature that needs it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ostinato.compat.dynamo import untraced
from ostinato.errors import UnsupportedError


def _find(name: str, otherwise: Any = None) -> Any:
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        return otherwise


def _require(name: str, feature: str) -> Any:
    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError(f"PyTorch {torch.__version__} lacks {name}, which ostinato needs for {feature}")

    return _find(name, refuse)


@contextmanager
def _public_autocast_off() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


def _public_precision(backend: str, operation: str) -> str:
    backends: Any = torch.backends
    return (backends.cudnn.rnn if operation == "rnn" else backends.cuda.matmul).fp32_precision


# The public ways cost the host more in every call.
autocast_off = _find("torch._C:_DisableAutocast", _public_autocast_off)
is_jit_tracing = _find("torch._C:_is_tracing", torch.jit.is_tracing)
current_gpu = _find("torch._C:_cuda_getDevice", torch.cuda.current_device)
current_stream = _find("torch._C:_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)
_precision = _find("torch._C:_get_fp32_precision_getter", _public_precision)

# Without these, the answer that is always safe.
is_any_autocast_on = _find("torch._C:_is_any_autocast_enabled", lambda: True)
backward_keeps_graph = _find("torch._C:_autograd._get_current_graph_task_keep_graph", lambda: True)
dispatch_mode_count = _find("torch._C:_len_torch_dispatch_stack", lambda: 1)
_dispatch_mode = _find("torch._C:_get_dispatch_mode", lambda key: True)
_SYMBOLIC_MODES = [_find(f"torch._C:_TorchDispatchModeKey.{key}") for key in ("FAKE", "PROXY")]

_is_included = _find("torch._C:_dispatch_tls_is_dispatch_key_included", lambda key: False)
_KEYS = ("PreDispatch", "VmapMode", "PythonDispatcher")
_PRE_DISPATCH, _VMAP_MODE, _PYTHON_DISPATCHER = map(_find("torch._C:_parse_dispatch_key", str), _KEYS)

# Without these, a transform's tensors and fake ones are refused when a kernel asks for their address.
_are_transforms_active = _find("torch._C:_are_functorch_transforms_active", lambda: False)
_FakeTensor = _find("torch._subclasses:FakeTensor")

function_modes_off = _require("torch._C:DisableTorchFunction", "Scan")
tree_flatten = _require("torch.utils._pytree:tree_flatten", "Scan")
# `functional_call` refuses to run under `jit.trace`.
parameters_replaced = _require("torch.nn.utils.stateless:_reparametrize_module", "Scan with lengths under a tracer")

# Without this, the ONNX exporter takes a program only once it is decomposed.
FunctionalMode = _find("torch._subclasses.functional_tensor:FunctionalTensorMode")

# Without this, `FlopCounterMode` misses the kernels of an eager call.
_dispatch_modes = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list)

# Without this, a repeated call on a CPU takes some microseconds longer.
TensorGuards = _find("torch._C:_dynamo.guards.TensorGuards")

# Without this, PyTorch's operator is as exposed to a hook as it is in `torch.nn`.
saved_tensor_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks", lambda ignore_is_tracing: None)

assert_on_device = _require("torch:_assert_async", "lengths on a GPU")
add_each = _require("torch:_foreach_add_", "accumulating gradients")
copy_each = _require("torch:_foreach_copy_", "writing gradients to `out`")
dispatch_modes_off = _require("torch._C:_DisableTorchDispatch", "Triton's interpreter and FlopCounterMode")
_is_forward_grad_enabled = _require("torch._C:_is_fwd_grad_enabled", "a cell of your own")

scan = _require("torch._higher_order_ops.scan:scan_op", "exporting a loop")
SCAN_DROPS_GRADIENTS = torch.__version__ < "2.13"  # those that pass through a state whose first value needs none
_tree_flatten = _require("torch.utils._pytree:tree_flatten", "exporting a loop")

FLOP_COUNTER = "torch.utils.flop_counter"  # importing it imports Triton

_MODE = "torch.utils._python_dispatch:TorchDispatchMode"
_Mode: Any = _find(_MODE) or type("Missing", (), {"__init__": _require(_MODE, "its own algorithms")})


class DispatchMode(_Mode):
    """Enter it under `DISPATCH_MODE_LOCK`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping would import Dynamo, which takes seconds


def allows_tf32(operation: str) -> bool:
    """For "rnn" or "matmul". It is what `fp32_precision` reads, and the older `allow_tf32` sets it too."""
    return _precision("cuda", operation) == "tf32"


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag  # Dynamo 2.11 takes is_exporting() for true under torch.compile too


def graph_recording_off() -> Any:
    """Its module imports SymPy, so it is looked up only in an export."""
    return _require("torch.fx.experimental.proxy_tensor:disable_proxy_modes_tracing", "exporting Scan")()


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def lacks_memory(tensor: Tensor) -> bool:
    """True of a wrapper subclass and of autograd's symbolic zeros. Their address is null."""
    return tensor._python_dispatch or tensor._is_zerotensor()  # type: ignore[attr-defined]


if not hasattr(torch.compiler, "_is_exporting_flag"):
    is_exporting = torch.compiler.is_exporting

if not hasattr(forward_ad, "_current_level"):

    def is_forward_mode() -> bool:
        probe = torch.empty(0)
        return forward_ad.unpack_dual(probe).primal is not probe


if not (hasattr(Tensor, "_python_dispatch") and hasattr(Tensor, "_is_zerotensor")):

    def lacks_memory(tensor: Tensor) -> bool:
        return tensor.numel() > 0 and not tensor.is_meta and not tensor.data_ptr()


def version_of(tensor: Tensor) -> int | None:
    """It counts in-place changes, except those of an inference tensor."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


def tensors_in(nested: Any) -> tuple[list[Tensor], Callable[[Iterable[Tensor]], Any]]:
    """The tensors among nested containers, and a function that puts others in their places."""
    leaves, layout = _tree_flatten(nested)

    def replaced_by(tensors: Iterable[Tensor]) -> Any:
        each = iter(tensors)
        return layout.unflatten([next(each) if isinstance(leaf, Tensor) else leaf for leaf in leaves])

    return [leaf for leaf in leaves if isinstance(leaf, Tensor)], replaced_by


def symbols_in(sizes: Iterable[Any]) -> list[torch.SymInt]:
    """The unknowns that any symbolic sizes are computed from."""
    symbolic: list[Any] = [size.node for size in sizes if isinstance(size, torch.SymInt)]
    symbols = sorted({symbol for node in symbolic for symbol in node.expr.free_symbols}, key=str)
    return [symbolic[0].shape_env.create_symintnode(symbol, hint=None) for symbol in symbols]


def is_in_custom_function() -> bool:
    """An `autograd.Function` turns forward-mode derivatives off while it runs, which `no_grad` does not."""
    return not (_is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return _are_transforms_active() or is_forward_mode()


@untraced
def is_symbolic(x: Any) -> bool:
    """Whether `make_fx` or fake tensors are following the call. They cannot see a launch."""
    if dispatch_mode_count() and any(key is None or _dispatch_mode(key) is not None for key in _SYMBOLIC_MODES):
        return True
    return type(x) is _FakeTensor or _is_included(_PRE_DISPATCH)


def is_counting_flops() -> bool:
    return dispatch_mode_count() > 0 and any(type(mode).__module__ == FLOP_COUNTER for mode in _dispatch_modes())


def is_backward_followed() -> bool:
    """By a transform, a tracer or `is_grads_batched`, which the forward pass may not have been."""
    return is_transformed() or is_symbolic(None) or _is_included(_VMAP_MODE)


@contextmanager
def saved_tensor_hooks_off() -> Iterator[None]:
    """So that a checkpoint, for one, does not count what is saved."""
    lifted = []
    while hooks := saved_tensor_hooks(True):
        lifted.append(torch.autograd.graph.saved_tensors_hooks(*hooks))
        lifted[-1].__exit__()
    try:
        yield
    finally:
        for hooks in reversed(lifted):
            hooks.__enter__()


def written_arguments(operator: Any) -> list[int]:
    """The positions of those that an aten overload changes in place."""
    arguments = operator._schema.arguments
    return [place for place, own in enumerate(arguments) if own.alias_info and own.alias_info.is_write]


def backward_of(ctx: Any) -> Any:
    """That of the `autograd.Function` which made this node."""
    return ctx._forward_cls.backward


def forward_hooks_of(module: torch.nn.Module) -> list[Any]:
    """With those for backward, which a module's forward sets up."""
    kinds = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for hooks in kinds for hook in hooks.values()]


def refresh_flat_weights(module: torch.nn.RNNBase) -> None:
    """As its forward does first, if a weight was replaced."""
    getattr(module, "_update_flat_weights", lambda: None)()


def global_forward_hooks() -> list[Any]:
    modules = torch.nn.modules.module
    return [*modules._global_forward_pre_hooks.values(), *modules._global_forward_hooks.values()]


def forget_dispatch(operator: Any) -> None:
    """The dispatcher that tracers use remembers where each key led."""
    getattr(operator, "_dispatch_cache", {}).clear()


def pytorchs_own(operator: Any, *arguments: Any) -> Any:
    """Call an operator as PyTorch composes it of others, whatever has been registered over that."""
    if _is_included(_PYTHON_DISPATCHER):  # which prefers a decomposition in Python
        return operator.decompose(*arguments)
    return operator._op_dk(_COMPOSITE, *arguments)


if not (_COMPOSITE := _find("torch._C:DispatchKey.CompositeImplicitAutograd")) or not hasattr(
    torch.ops.aten.lstm.input, "_op_dk"
):

    def pytorchs_own(operator: Any, *arguments: Any) -> Any:
        return operator.decompose(*arguments)


def caches_parametrizations() -> bool:
    """Whether this is within `parametrize.cached()`."""
    return bool(getattr(torch.nn.utils.parametrize, "_cache_enabled", True))
