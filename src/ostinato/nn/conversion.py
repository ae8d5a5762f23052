"""`accelerate` and `restore`. They change a module's class and nothing else, so whatever refers to it stays valid."""

import dis
import inspect
import warnings
from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from ostinato.nn.cell_modules import CellModule, GRUCell, LSTMCell, RNNCell
from ostinato.nn.modules import GRU, LSTM, RNN, SequenceModule

Model = TypeVar("Model", bound=nn.Module)

OURS: dict[type, type] = {
    nn.LSTM: LSTM,
    nn.GRU: GRU,
    nn.RNN: RNN,
    nn.LSTMCell: LSTMCell,
    nn.GRUCell: GRUCell,
    nn.RNNCell: RNNCell,
}
# torch.nn's forward calls these, and ours does not.
FORWARD_STEPS = {
    "check_forward_args",
    "check_hidden_size",
    "check_input",
    "get_expected_cell_size",
    "get_expected_hidden_size",
    "permute_hidden",
}

NOTHING_FOUND = (
    "found no torch.nn RNN or cell in {}. ostinato.enable() also reaches TorchScript and models that are built later."
)

_originals = {ours: theirs for theirs, ours in OURS.items()}


class SkippedModuleWarning(UserWarning):
    """`accelerate` or `restore` left a module as it was, or `accelerate` found none."""


class _CannotConvertError(Exception):
    pass


def accelerate(model: Model) -> Model:
    """Make every `torch.nn` RNN and cell in the model ostinato's, in place, and return the model.

    Parameters, hooks, parametrizations, mode and `state_dict` keys stay as they are. A subclass keeps its methods,
    and its `super().forward` becomes ours. One that cannot be converted is named in a `SkippedModuleWarning`.
    """
    _convert(model, _accelerated_class)
    if not any(issubclass(type(module), (*OURS, SequenceModule)) for module in model.modules()):
        warnings.warn(NOTHING_FOUND.format(type(model).__name__), SkippedModuleWarning, stacklevel=2)
    return model


def restore(model: Model) -> Model:
    """Make every ostinato RNN and cell in the model `torch.nn`'s, in place, and return the model.

    One that `torch.nn` cannot express is named in a `SkippedModuleWarning`.
    """
    return _convert(model, _restored_class)


def _convert(model: Model, new_class: Callable[[Any, type], type]) -> Model:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules():
        if not issubclass(type(module), (*OURS, SequenceModule)):
            continue
        old = parametrize.type_before_parametrizations(module)
        try:
            new = new_class(module, old)
        except _CannotConvertError as reason:
            message = f"skipped {name or 'the model'} ({old.__name__}): {reason}"
            warnings.warn(message, SkippedModuleWarning, stacklevel=3)
            continue
        if new is old:
            continue
        if parametrize.is_parametrized(module):
            # Each parametrized module has a class of its own, whose first base is what removal goes back to.
            new = type(type(module).__name__, (new,), dict(vars(type(module))))
        module.__class__ = new
        if isinstance(module, nn.RNNBase):
            with torch.no_grad():
                module._init_flat_weights()
    return model


def _accelerated_class(module: nn.Module, old: type) -> type:
    if isinstance(module, SequenceModule | CellModule):
        return old
    base = next(base for base in OURS if isinstance(module, base))
    added = [vars(own) for own in old.__mro__ if own not in base.__mro__]
    _require_own_forward(module)
    if taken := set(dir(module)) & (set(dir(OURS[base])) - set(dir(base)) - {"_flat_weights", "__annotations__"}):
        raise _CannotConvertError(f"ostinato needs the name {min(taken)} for itself")
    if any(parameter.is_complex() for parameter in module.parameters()):
        raise _CannotConvertError("its weights are complex")
    for members in added:
        if any(_passes_own_type_to_super(member) for member in members.values()):
            raise _CannotConvertError("it calls super(type(self), self), which recurses in any subclass")
        if overridden := FORWARD_STEPS & members.keys():
            raise _CannotConvertError(f"it overrides {min(overridden)}, which ostinato does not call")
        if any("_flat_weights" in _names_in(member) for member in members.values()):
            raise _CannotConvertError("it handles _flat_weights itself")
        if "forward" in members and not any({"super", "forward"} <= _names_in(member) for member in members.values()):
            raise _CannotConvertError("its forward does not call super().forward")
    return OURS.get(old) or _with_our_forward(old)


def _restored_class(module: nn.Module, old: type) -> type:
    if not isinstance(module, SequenceModule | CellModule):
        return old
    if isinstance(module, SequenceModule) and (extension := module._extension()):
        raise _CannotConvertError(f"torch.nn has no {extension}")
    if old not in _originals:
        raise _CannotConvertError("it is written as a subclass of ostinato's module")
    _require_own_forward(module)
    return _originals[old]


def _require_own_forward(module: nn.Module) -> None:
    """A wrapper goes on calling the forward of the class that it found."""
    if "forward" in vars(module):
        raise _CannotConvertError("its forward was replaced on the instance")


def _passes_own_type_to_super(member: Any) -> bool:
    code = getattr(inspect.unwrap(member), "__code__", None)
    steps = [] if code is None else [(step.opname, step.argval) for step in dis.get_instructions(code)]
    return any(
        step == ("LOAD_GLOBAL", "super")
        and {("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__")} & {*steps[at : at + 3]}
        for at, step in enumerate(steps)
    )


def _names_in(member: Any) -> set[str]:
    """The globals and attributes that a method or a piece of code mentions."""
    code = getattr(inspect.unwrap(member), "__code__", member)
    if not isinstance(code, CodeType):
        return set()
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


@cache
def _with_our_forward(subclass: type) -> type:
    """A class in which ours comes between the user's subclass and `torch.nn`'s."""

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (subclass,), module.__getstate__()  # pickle cannot find a generated class by its name

    ours = next(ours for base, ours in OURS.items() if issubclass(subclass, base))
    try:
        generated = type(subclass.__name__, (subclass, ours), {"__reduce_ex__": reduce, "__module__": __name__})
    except TypeError as error:
        raise _CannotConvertError(f"no class can be derived from it: {error}") from error
    _originals[generated] = subclass
    return generated


def _blank(subclass: type) -> Any:
    return object.__new__(_with_our_forward(subclass))
