"""The Python values that a step can reach beyond its modules' own attributes, and might change at every step."""

import io
import pickle
import random
import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from copy import copy
from functools import lru_cache, partial
from itertools import islice
from operator import is_
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy
from torch import Tensor, nn

MAX_VALUES = 2000  # that are visited, the nearest first: a step may refer to its whole program
MAX_ELEMENTS = 2**20  # of an array that is copied: it may be a data set
QUICK_VALUES, QUICK_ELEMENTS = 32, 256  # what every call can afford to visit, and to copy from containers
ATOMS = (str, int, float, type(None), ModuleType, Tensor)
SETTINGS = {bool, int, float, str, type(None)}
ARRAYS = (numpy.ndarray, array, bytearray)
GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator)
LIBRARIES = frozenset({"torch", "numpy", "ostinato", *sys.stdlib_module_names})
OF_EVERY_MODULE = frozenset(vars(nn.Module()))
MISSING = object()

Roots = list[tuple[str, Any]]  # values, with their names


class Place(NamedTuple):
    name: str
    read: Callable[[], Any]  # a list of the objects in it, or bytes
    write: Callable[[Any], Any]


class Surroundings:
    """As they are now. Given `names`, it follows no attribute, key or global by any other name."""

    def __init__(self, roots: Roots, is_thorough: bool, names: set[str] | None = None) -> None:
        self.places: list[tuple[Place, Any]] = []
        self.holders: Roots = []  # the nearest values that have places
        self.is_partial = False  # whether it left out anything that it could reach
        self.settings: Roots = []  # the flags, numbers and strings that a quick look comes by
        self._roots = roots
        self._opaque: list[tuple[str, bool]] = []  # what the step may do unseen, and whether to a value of its own
        pending = deque((*own, True) for own in roots)
        # What modules and classes lead to is among the roots of a quick look.
        count, skipped = (MAX_VALUES, ()) if is_thorough else (QUICK_VALUES, (nn.Module, type, *GENERATORS))
        seen: dict[int, Any] = {}  # keeps each value, and so its id
        self._functions: list[tuple[str, FunctionType]] = []
        room = QUICK_ELEMENTS
        while pending and len(seen) < count:
            name, value, is_near = pending.popleft()
            if id(value) in seen or isinstance(value, (ATOMS, skipped)):
                continue
            seen[id(value)] = value
            if isinstance(value, FunctionType):
                self._functions.append((name, value))
            elif isinstance(value, io.IOBase):
                self._opaque.append((f"use the stream {name!r}", False))
            elif isinstance(value, Iterator):
                self._opaque.append((f"advance the iterator {name!r}", is_near))
            if (size := _size(value)) > MAX_ELEMENTS and isinstance(value, ARRAYS):
                self._opaque.append((f"write to the large array {name!r}", is_near))
                continue
            if not is_thorough and size > room:
                self.is_partial = True
                self.places += [(own, own.read()) for own in _end(name, value)]
                continue
            room -= size
            places = [(own, own.read()) for own in _places(name, value)]
            self.places += places
            if places and len(self.holders) < QUICK_VALUES and not isinstance(value, type):
                self.holders.append((name, value))
            leads_near = is_near and isinstance(value, nn.Module | FunctionType | MethodType | type)
            reached = [*islice(_reached(name, value), count)]
            self.settings += () if is_thorough else (own for own in reached if type(own[1]) in SETTINGS)
            pending += [(key, own, leads_near) for key, own in reached if names is None or key == name or key in names]
        self.is_partial |= len(seen) >= count

    def names_in_use(self) -> set[str]:
        """Those in the code of `forward`, of the functions that it names, and so on."""
        names, count = {"forward", "backward", "__call__", "__getitem__"}, 0
        while len(names) > count:
            count = len(names)
            for code in (own.__code__ for name, own in self._functions if name in names):
                names.update(_names_in(code), code.co_freevars, _strings_in(code.co_consts))
        return names

    def hidden_change(self) -> str:
        """One that could be neither seen nor taken back."""
        named = dict(Surroundings(self._roots, True, self.names_in_use())._opaque) if self._opaque else ()
        return next((change for change, is_near in self._opaque if is_near or change in named), "")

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


def _size(value: Any) -> int:
    if isinstance(value, numpy.ndarray):
        return value.size * value.flags.writeable
    return len(value) if isinstance(value, (list, dict, set, deque, ARRAYS)) else 0


def _slots_of(value: Any) -> list[str]:
    kinds = filter(_is_users, type(value).__mro__) if hasattr(type(value), "__slots__") else ()
    return [key for kind in kinds for key, own in vars(kind).items() if isinstance(own, MemberDescriptorType)]


@lru_cache(MAX_VALUES)
def _names_in(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for own in code.co_consts if isinstance(own, CodeType) for name in _names_in(own))]


def _strings_in(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType | tuple | frozenset):
        for own in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _strings_in(own)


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
    elif isinstance(value, dict):
        yield from ((key if isinstance(key, str) else name, own) for key, own in value.items())
    elif isinstance(value, list | tuple | deque):
        yield from ((name, own) for own in value)
    elif _is_record(value):
        skipped = OF_EVERY_MODULE if isinstance(value, nn.Module) else ()
        yield from ((key, own) for key, own in vars(value).items() if key not in skipped)
        yield name, type(value)
    yield from ((key, getattr(value, key, None)) for key in _slots_of(value))


def _places(name: str, value: Any) -> Iterator[Place]:
    if isinstance(value, FunctionType) and _is_users(value):
        yield from (_attribute(own, cell, "cell_contents") for own, cell in _cells_of(value) if own != "__class__")
        names, scope = _names_in(value.__code__), value.__globals__
        yield from (_entry(own, scope) for own in names if not isinstance(scope.get(own, type), ModuleType | type))
    elif isinstance(value, type):
        if _is_users(value):
            numbers = (key for key, own in vars(value).items() if isinstance(own, int | float | Tensor))
            yield from (_attribute(key, value, key) for key in numbers)
    elif isinstance(value, list | deque | set):
        yield Place(name, partial(list, value), partial(_refill, value))
    elif isinstance(value, dict):
        yield _mapping(name, value)
    elif isinstance(value, numpy.ndarray):
        if value.flags.writeable:
            yield _array(name, value, ..., value.tobytes)
    elif isinstance(value, array | bytearray):
        yield _array(name, value, slice(None), partial(bytes, value))
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        yield _generator(name, value.getstate, value.setstate)
    elif isinstance(value, numpy.random.RandomState):
        yield _generator(name, value.get_state, value.set_state)
    elif isinstance(value, numpy.random.Generator):
        yield _generator(name, lambda: value.bit_generator.state, partial(setattr, value.bit_generator, "state"))
    elif _is_record(value) and not isinstance(value, nn.Module):
        yield _mapping(name, vars(value))
    yield from (_attribute(key, value, key) for key in _slots_of(value))


def _end(name: str, value: Any) -> Iterator[Place]:
    """Where a long list grows."""
    if isinstance(value, list):
        end = slice(len(value) - 1, None)
        yield Place(name, partial(value.__getitem__, end), partial(value.__setitem__, end))


def _array(name: str, owner: Any, whole: Any, read: Callable[[], bytes]) -> Place:
    saved = copy(owner)
    return Place(name, read, lambda before: owner.__setitem__(whole, saved))


def _attribute(name: str, owner: Any, key: str) -> Place:
    def write(before: list[Any]) -> None:
        delattr(owner, key) if before[0] is MISSING else setattr(owner, key, *before)

    return Place(name, lambda: [getattr(owner, key, MISSING)], write)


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
