"""Python imports this as it starts, in a program under `ostinato run` and in the processes that it starts.

It waits for the program's own `import torch`, since a program may set environment variables before that.
"""

import os
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any


class AfterImport:
    """A finder that waits for PyTorch, or for Ostinato if it is that which imports PyTorch."""

    def find_spec(self, name: str, *location: Any) -> Any:
        if name not in ("torch", "ostinato") or self not in sys.meta_path:
            return None
        others = (finder.find_spec(name, *location) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_enable(module: Any) -> None:
                is_first = module.__name__ == name and self in sys.meta_path
                if is_first:
                    sys.meta_path.remove(self)
                load(module)
                if is_first and find_spec("ostinato"):  # a child may be another installation's Python
                    import_module("ostinato.cli.run.inside").start()

            spec.loader.exec_module = load_and_enable
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, AfterImport())
    # Any other module of this name runs too.
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    with suppress(ModuleNotFoundError):
        import_module(__name__)
    sys.modules.setdefault(__name__, this)
