"""What a thread has asked of its calls: a forced algorithm, and recomputation."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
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
    interval: int | None = None  # the steps between kept states, or 0 to choose them; None saves all for backward

    @property
    def saving_all(self) -> "Choice":
        return self if self.interval is None else self._replace(interval=None)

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
    return _changed(Choice(name, portable), None)


def recompute(*, interval: int | None = None) -> Any:
    """A context manager under which this thread's calls train in less memory, for about one more forward pass.

    A call keeps its states every `interval` steps, and backward rebuilds the rest a piece at a time. By default the
    interval follows from the call's sizes.
    """
    if interval is not None and (isinstance(interval, bool) or not isinstance(interval, Integral) or interval < 1):
        raise ValueError(f"interval must be a positive number of steps, got {interval!r}")
    return _changed(None, int(interval or 0))


@contextmanager
def _changed(forced: Choice | None, interval: int | None) -> Iterator[None]:
    """What is None stays as it is on entry."""
    before = _setting.choice
    choice = Choice(*(forced or before)[:-1], before.interval if interval is None else interval)
    with chosen(AUTOMATIC if choice == AUTOMATIC else choice):
        yield
