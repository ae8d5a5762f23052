"""Compiling all of a call's kernels at once, as soon as one is found missing.

The engine offers a rehearsal of the call, forward and backward, in which a back end hands over what it would compile.
That only fills the compiler's cache, so a rehearsal that guesses wrongly or fails costs nothing but time.
"""

import logging
from collections.abc import Callable
from concurrent.futures import wait
from contextvars import ContextVar
from functools import cache

from torch import Tensor

from ostinato.compat.internals import dispatch_mode_count
from ostinato.compat.threads import FreshThreads

MAX_THREADS = 12
SILENT_SECONDS = 1.0

Job = Callable[[], object]

offered_rehearsal: ContextVar[Job | None] = ContextVar("ostinato_rehearsal", default=None)
_collector: ContextVar[Callable[[Job], None] | None] = ContextVar("ostinato_collector", default=None)
current_collector = _collector.get


def skips_copies(like: Tensor) -> bool:
    """On the meta device they would import PyTorch's compiler. But `bytes_needed` counts them, in a dispatch mode."""
    return like.is_meta and not dispatch_mode_count()


def compile_ahead() -> bool:
    """False if no rehearsal is on offer, as after the first time in a call. No thread outlives this."""
    if (rehearse := offered_rehearsal.get()) is None:
        return False
    offered_rehearsal.set(None)
    jobs: list[Job] = []

    def collect() -> None:
        _collector.set(jobs.append)
        rehearse()

    with FreshThreads(MAX_THREADS) as pool:
        # In a thread of its own, the caller's dispatch modes and profiler do not see it. It ends before any job
        # starts, since it gives the GIL away at every operation.
        if error := pool.submit(collect).exception():
            logging.getLogger("ostinato").debug("a rehearsal failed", exc_info=error)
        if wait([*map(pool.submit, jobs)], SILENT_SECONDS).not_done:
            _announce()
    return True


@cache
def _announce() -> None:
    logging.getLogger("ostinato").warning(
        "ostinato is compiling GPU kernels, which takes a few seconds for each new kind of layer. "
        "Triton keeps them on disk for later runs."
    )
