"""Measurements that compile side by side, a process each, and then take turns at the GPU."""

import multiprocessing
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from measuring import DEVICE, wait

Call = Callable[[], Any]
Job = Callable[[], tuple[Sequence[Call], Call]]  # gives the calls to warm up, and the measurement

_shared: dict[str, Any] = {}


def in_turns(jobs: Sequence[Job], is_parallel: bool = DEVICE == "cuda") -> Iterator[Any]:
    """The result of each job. One that fails does not cost the others theirs."""
    if not is_parallel:
        yield from (job()[1]() for job in jobs)
        return
    context, failures = multiprocessing.get_context("spawn"), 0
    with ProcessPoolExecutor(len(jobs), context, _set_up, (context.Barrier(len(jobs)), context.Lock())) as pool:
        for future in [pool.submit(_run, job) for job in jobs]:
            if error := future.exception():
                print(error, file=sys.stderr)
                failures += 1
            else:
                yield future.result()
    if failures:
        sys.exit(f"{failures} of {len(jobs)} measurements failed")


def _set_up(all_are_warm: Any, turn: Any) -> None:
    torch.set_num_threads(1)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    _shared.update(all_are_warm=all_are_warm, turn=turn)


def _run(job: Job) -> Any:
    try:
        try:
            calls, measure = job()
            for call in calls:
                call()
            wait()
        finally:
            _shared["all_are_warm"].wait()
        with _shared["turn"]:
            return measure()
    except Exception:
        raise RuntimeError(f"{job}: {traceback.format_exc()}") from None  # Triton's errors do not survive pickling
