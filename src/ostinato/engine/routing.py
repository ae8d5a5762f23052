"""Choosing who runs a call: a back end of ours, or PyTorch's operator."""

from functools import lru_cache
from typing import NamedTuple

import torch

from ostinato.backends.interface import Backend
from ostinato.backends.loop import LOOP
from ostinato.backends.registry import backend_for
from ostinato.engine.choice import Choice
from ostinato.errors import UnsupportedError


class Route(NamedTuple):
    backend: Backend  # beside PyTorch's operator, for higher derivatives
    reason: str
    is_native: bool = False


@lru_cache(maxsize=4096)
def route(
    choice: Choice, where: torch.device, dtype: torch.dtype, native_obstacle: str, threads: int = 1, obstacle: str = ""
) -> Route:
    """`native_obstacle` says what keeps PyTorch's operator from the call, and `obstacle` why no kernel can run."""
    name, lack = choice.name, f"PyTorch's operator has no {native_obstacle}"
    if name == "native" and native_obstacle:
        raise UnsupportedError(f'algorithm "native" cannot serve this call: {lack}')
    if name in ("native", "loop"):
        return Route(LOOP, "forced", name == "native")
    backend = obstacle or choice.backend or backend_for(where, dtype, name, threads)
    if isinstance(backend, Backend):
        return Route(backend, "the fastest plan by prediction" if name == "auto" else "forced")
    if name != "auto":
        raise UnsupportedError(f'algorithm "{name}" cannot serve this call: {backend}')
    return Route(LOOP, f"{backend}, and {lack}") if native_obstacle else Route(LOOP, backend, is_native=True)
