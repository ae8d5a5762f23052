"""Registering with a part of PyTorch that is too slow to import for that alone."""

import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` with the module: now if it has been imported, and otherwise as soon as it is."""

    def execute_and_act(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        action(module)

    class Finder:
        @staticmethod
        def find_spec(fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
            spec: Any = PathFinder.find_spec(fullname, path, target) if fullname == name else None
            if spec is not None:
                spec.loader.exec_module = partial(execute_and_act, spec.loader.exec_module)
            return spec

    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, Finder())
