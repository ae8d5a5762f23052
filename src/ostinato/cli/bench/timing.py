"""Time and memory of a call that takes no arguments."""

import functools
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch

Call = Callable[[], object]

DEFAULT_SECONDS = 0.1
SAMPLES = 5
WARM_UP_CALLS = 4  # with the first two, enough to pass the calls that record replays, which can take tens of ms more
WARM_UP_SECONDS = 1.0  # beside a slower call, recording does not show
FEWEST_SAMPLES = 3  # for calls so slow that they overrun the time allowed


def time_eager(call: Call, seconds: float = DEFAULT_SECONDS) -> float:
    """Milliseconds a call, host time included: the median over bursts of calls that take about `seconds` in all."""
    call()
    single, spent = _time_burst(call, 1), 0.0
    for _ in range(WARM_UP_CALLS):
        if (spent := spent + single) < WARM_UP_SECONDS:
            single = _time_burst(call, 1)
    burst = max(1, round(seconds / SAMPLES / single))
    samples = [single] if burst == 1 else []
    while len(samples) < FEWEST_SAMPLES or sum(samples) * burst < seconds:
        samples.append(_time_burst(call, burst))
    return statistics.median(samples) * 1e3


def time_replayed(call: Call, seconds: float = DEFAULT_SECONDS) -> float:
    """Milliseconds a replay of the call from a CUDA graph."""
    stream, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
    if stream == torch.cuda.default_stream():  # any other may stand for a share of the processors
        stream = _capture_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()  # compiles, and sets up the libraries' workspaces for this stream
        with _refusing_host_sync():
            call()
        with torch.cuda.graph(graph, stream=stream):
            call()
    return time_eager(graph.replay, seconds)


def peak_memory(call: Call, device: torch.device | str = "cuda") -> float:
    """The most megabytes that a warmed-up call adds in PyTorch's allocator, its results included."""
    call()
    if torch.device(device).type == "cpu":
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints each start and stop
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            call()
        changes = sorted((event.start_ns(), event.nbytes()) for event in profile.kineto_results.events())  # type: ignore[union-attr]
        return max(accumulate(size for _, size in changes)) / 1e6
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def _time_burst(call: Call, count: int) -> float:
    _wait_for_gpu()
    start = time.perf_counter()
    for _ in range(count):
        call()
    _wait_for_gpu()
    return (time.perf_counter() - start) / count


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    """One for the process, because cuBLAS keeps a workspace for every stream that it meets."""
    return torch.cuda.Stream()


@contextmanager
def _refusing_host_sync() -> Iterator[None]:
    """Make a host sync raise here: during a capture it would leave PyTorch's allocator and generator unusable."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous)
