"""The Python values that a step can reach beyond its modules' own attributes, and might change at every step."""

import io
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy
from torch import Tensor, nn

MAX_VALUES = 2000  # that are visited, the nearest first: a step may refer to its whole program
LIBRARIES = frozenset({"torch", "numpy", "ostinato", *sys.stdlib_module_names})
OF_EVERY_MODULE = frozenset(vars(nn.Module()))
MISSING = object()


class Place(NamedTuple):
    name: str
    read: Callable[[], Any]  # a list of the objects in it, or bytes
    write: Callable[[Any], Any]


class Surroundings:
    """As they are now."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.places: list[tuple[Place, Any]] = []
        self.iterator = ""  # whose position can be neither read nor put back
        pending = deque(("self", own, True) for own in modules)
        seen: dict[int, Any] = {}  # keeps each value, and so its id
        while pending and len(seen) < MAX_VALUES:
            name, value, is_near = pending.popleft()
            if id(value) in seen or isinstance(value, Tensor | str | int | float | None):
                continue
            seen[id(value)] = value
            if is_near and isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                self.iterator = name
            self.places += [(own, own.read()) for own in _places(name, value)]
            leads_near = is_near and isinstance(value, nn.Module | FunctionType | MethodType | type)
            pending += [(*own, leads_near) for own in islice(_reached(name, value), MAX_VALUES)]

    def restore(self) -> str:
        """Put everything back. Returns the name of something that had changed, if anything had."""
        changed = ""
        for place, before in self.places:
            now = place.read()
            if now != before if isinstance(now, bytes) else len(now) != len(before) or not all(map(is_, now, before)):
                place.write(before)
                changed = changed or place.name
        return changed


def _is_users(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] not in LIBRARIES


def _is_record(value: Any) -> bool:
    """An object that is its attributes."""
    is_known = _is_users(type(value)) or isinstance(value, SimpleNamespace | nn.Module)
    return is_known and type(getattr(value, "__dict__", None)) is dict and not isinstance(value, ModuleType)


def _names_in(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for own in code.co_consts if isinstance(own, CodeType) for name in _names_in(own))]


def _cells_of(function: FunctionType) -> Iterator[tuple[str, CellType]]:
    named = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return ((name, cell) for name, cell in named if cell != CellType())


def _reached(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        yield from ((own, cell.cell_contents) for own, cell in _cells_of(value))
        if _is_users(value):
            yield from ((own, value.__globals__.get(own)) for own in _names_in(value.__code__))
    elif isinstance(value, MethodType):
        yield from ((name, value.__func__), (name, value.__self__))
    elif isinstance(value, partial):
        yield from ((name, own) for own in (value.func, value.args, value.keywords))
    elif isinstance(value, type):
        if _is_users(value):
            yield from (*vars(value).items(), *((name, own) for own in value.__bases__))
    elif isinstance(value, dict | list | tuple | deque):
        yield from ((name, own) for own in (value.values() if isinstance(value, dict) else value))
    elif _is_record(value):
        skipped = OF_EVERY_MODULE if isinstance(value, nn.Module) else ()
        yield from ((key, own) for key, own in vars(value).items() if key not in skipped)
        yield name, type(value)


def _places(name: str, value: Any) -> Iterator[Place]:
    if isinstance(value, FunctionType) and _is_users(value):
        yield from (_attribute(own, cell, "cell_contents") for own, cell in _cells_of(value))
        yield from (_entry(own, value.__globals__) for own in _names_in(value.__code__) if own in value.__globals__)
    elif isinstance(value, type):
        if _is_users(value):
            numbers = (key for key, own in vars(value).items() if isinstance(own, int | float | Tensor))
            yield from (_attribute(key, value, key) for key in numbers)
    elif isinstance(value, list | deque | set):
        yield Place(name, partial(list, value), partial(_refill, value))
    elif isinstance(value, dict):
        yield _mapping(name, value)
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        yield _generator(name, value.getstate, value.setstate)
    elif isinstance(value, numpy.random.RandomState):
        yield _generator(name, value.get_state, value.set_state)
    elif isinstance(value, numpy.random.Generator):
        yield _generator(name, lambda: value.bit_generator.state, partial(setattr, value.bit_generator, "state"))
    elif _is_record(value) and not isinstance(value, nn.Module):
        yield _mapping(name, vars(value))


def _attribute(name: str, owner: Any, key: str) -> Place:
    return Place(name, lambda: [getattr(owner, key, MISSING)], lambda before: setattr(owner, key, *before))


def _entry(name: str, owner: dict[str, Any]) -> Place:
    return Place(name, lambda: [owner.get(name, MISSING)], lambda before: owner.update({name: before[0]}))


def _mapping(name: str, owner: dict[Any, Any]) -> Place:
    def write(before: list[Any]) -> None:
        _refill(owner, dict(zip(before[::2], before[1::2], strict=True)))

    return Place(name, lambda: [own for item in owner.items() for own in item], write)


def _generator(name: str, state: Callable[[], Any], set_state: Callable[[Any], Any]) -> Place:
    return Place(name, lambda: pickle.dumps(state()), lambda before: set_state(pickle.loads(before)))


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(contents)
