"""Forcing an algorithm."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ostinato.backends import registry
from ostinato.backends.interface import Backend, Plan
from ostinato.backends.problem import Problem

ALGORITHMS = ("auto", *registry.ALGORITHMS, "loop", "native")


class Choice(NamedTuple):
    name: str = "auto"
    portable: bool = False
    accepts: Callable[[Any, Any], bool] | None = None  # (problem, plan): lets a test or a tuning run force any plan
    chunks: int = 0  # likewise forces the layers of a stack to overlap, in this many spans
    backend: Backend | None = None  # likewise stands in for the device's own

    def allows(self, problem: Problem, plan: Plan) -> bool:
        is_named = self.name in ("auto", plan.algorithm) and (plan.is_portable or not self.portable)
        return plan.algorithm == "loop" or (is_named and (self.accepts is None or self.accepts(problem, plan)))


AUTOMATIC = Choice()
HANDED_BACK = Choice("native")  # this very object, while the engine calls PyTorch's operator


class _Setting(threading.local):
    """Not a context variable: `torch.compile` can read a thread's attribute, and compiles again when it changes."""

    def __init__(self) -> None:
        self.choice = AUTOMATIC


_setting = _Setting()


def current_choice() -> Choice:
    return _setting.choice


@contextmanager
def chosen(choice: Choice) -> Iterator[None]:
    before, _setting.choice = _setting.choice, choice
    try:
        yield
    finally:
        _setting.choice = before


def algorithm(name: str, *, portable: bool = False) -> Any:
    """A context manager that forces one algorithm in this thread. A backward pass follows its forward pass.

    `name` is "persistent", "stepwise", "simd", "loop", "native" or "auto". `portable=True` keeps a GPU to the
    plain-Triton kernels. A call that the algorithm cannot serve raises `UnsupportedError` with the reason.
    """
    if name not in ALGORITHMS:
        raise ValueError(f"unknown algorithm {name!r}; choose one of {', '.join(map(repr, ALGORITHMS))}")
    return chosen(AUTOMATIC if (choice := Choice(name, portable)) == AUTOMATIC else choice)
