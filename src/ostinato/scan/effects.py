"""What a step does to its modules, which a trace or a rehearsal must notice and take back."""

import ctypes
import random
from operator import is_
from typing import Any, NamedTuple

import numpy
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ostinato.compat.internals import (
    caches_parametrizations,
    forward_hooks_of,
    global_forward_hooks,
    refresh_flat_weights,
)
from ostinato.scan.graph import Obstacle
from ostinato.scan.surroundings import ATOMS, OF_EVERY_MODULE, SETTINGS, Roots, Surroundings

MERSENNE_BYTES = 4 * 625  # its words, and its position among them
BOOKKEEPING = OF_EVERY_MODULE - {"_buffers", "_parameters"}


class Assignment(NamedTuple):
    module: int  # its place among the step's modules
    name: str
    before: Any
    tensor: Tensor


class Watched(NamedTuple):
    roots: Roots  # the nearest values that the step could change in Python
    names: set[str]  # in its code
    settings: Roots  # the flags, numbers and strings that it names, as of the last thorough look


def refuse_hooks(modules: list[nn.Module]) -> None:
    """A hook expects to see every step. PyTorch's own, such as pruning's, only compute a weight."""
    hooks = [*global_forward_hooks(), *(hook for module in modules for hook in forward_hooks_of(module))]
    if any(not type(hook).__module__.startswith("torch.nn.utils.") for hook in hooks):
        raise Obstacle("the step has a forward hook, which must see every step")


def fill_parametrization_cache(modules: list[nn.Module]) -> None:
    """Within `parametrize.cached()`, as the loop's first step would. A rehearsal would leave stand-ins there."""
    if caches_parametrizations():
        for module in filter(parametrize.is_parametrized, modules):
            for name in module.parametrizations:  # type: ignore[union-attr]
                getattr(module, str(name))


class Snapshot:
    """Of the modules' attributes, of the lists and dictionaries among them, and of Python's random generators.

    It has all else that the step can reach too. That takes too long for every call, so given what a trace found to be
    `watched`, it has only the nearest values from there and from the attributes. A new number or string among
    those may switch on a more distant change, so then it also has all that the step's code names.
    """

    def __init__(self, modules: list[nn.Module], watched: Watched | None = None) -> None:
        for module in modules:
            if isinstance(module, nn.RNNBase):
                refresh_flat_weights(module)
        others: Roots = []
        self.draws = random.getstate(), _numpy_state().raw
        self.containers: list[tuple[int, str, Any, Any]] = []
        for place, module in enumerate(modules):
            attributes = vars(module)
            self.containers.append((place, "", attributes, attributes.copy()))
            for name in attributes.keys() - BOOKKEEPING:
                if isinstance(own := attributes[name], list | dict):
                    self.containers.append((place, name, own, own.copy()))
                elif not isinstance(own, ATOMS):
                    others.append((name, own))
        roots = [("self", own) for own in modules]
        self.surroundings = Surroundings(others + watched.roots if watched else roots, is_thorough=not watched)
        self.looks = [self.surroundings]
        if watched and self.surroundings.is_partial and (settings := self._settings(watched.names)) != watched.settings:
            watched.settings[:] = settings
            self.looks.append(Surroundings(roots, is_thorough=True, names=watched.names))

    def _settings(self, names: set[str]) -> Roots:
        attributes = [item for _, name, own, _ in self.containers if not name for item in own.items()]
        return [own for own in attributes + self.surroundings.settings if own[0] in names and type(own[1]) in SETTINGS]

    def restore(self) -> list[Assignment] | Obstacle:
        """Put everything back. Returns the tensors that were assigned, unless anything else changed."""
        assigned, obstacle = [], None
        if (random.getstate(), _numpy_state().raw) != self.draws:  # as scheduled sampling does
            obstacle = Obstacle("the step draws random numbers in Python")
            random.setstate(self.draws[0])
            _numpy_state().raw = self.draws[1]
        for place, name, now, before in self.containers:
            is_list = isinstance(now, list)
            if len(now) == len(before) and all(map(is_, *(own if is_list else own.values() for own in (now, before)))):
                continue
            changed = {name: None} if is_list or name not in ("", "_buffers") else _differences(now, before)
            for key, value in changed.items():
                if isinstance(value, Tensor):
                    assigned.append(Assignment(place, key, before.get(key), value))
                else:
                    obstacle = Obstacle(f"the step changes its attribute {key!r}")
            now.clear()
            (now.extend if is_list else now.update)(before)
        for name in filter(None, map(Surroundings.restore, self.looks)):
            obstacle = obstacle or Obstacle(f"the step changes {name!r} in Python")
        return obstacle or assigned


def _numpy_state() -> Any:
    """Of its global generator, in place. `get_state` would take 24 us."""
    generator = numpy.random.get_bit_generator()  # type: ignore[attr-defined]
    size = MERSENNE_BYTES * isinstance(generator, numpy.random.MT19937)
    return (ctypes.c_char * size).from_address(generator.ctypes.state_address)


def _differences(now: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    return {key: now.get(key) for key in now | before if now.get(key, now) is not before.get(key, before)}
