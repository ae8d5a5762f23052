"""Running a kernel on PyTorch's own OpenMP threads. A second runtime would fight it for the cores."""

import ctypes
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

from llvmlite import ir

from ostinato.backends.simd.compiler import ENTRY
from ostinato.backends.simd.cpu import LINE_BYTES
from ostinato.backends.simd.language import (
    INT,
    INT32,
    Value,
    Variable,
    call,
    code,
    either,
    function,
    intrinsic,
    loop,
    on_stack,
    repeat_while,
    when,
    where,
)
from ostinato.backends.simd.memory import BYTE, Integers, pointer
from ostinato.compat.forking import RELEASES_THREADS, TORCH_LIBRARY

RUNTIME = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "sched_yield", "usleep", "clock_gettime")
FLAG_BYTES = 128  # neighbouring lines are fetched together
SPINS = 200  # some microseconds; after them a waiting thread offers its core to the one that it waits for
# After `sched_yield` a busy program keeps the core for a whole time slice, but the scheduler favours a thread that
# wakes up. So a thread whose yield was long sleeps instead for a while.
LONG_YIELD_NANOSECONDS = 500_000  # under Linux's time slice, and far over a yield on an idle core
SLEEPING_FACTOR = 30  # times the long yield, so that trying one again costs about 3%
FLUSH_DENORMALS = 0x8040  # in MXCSR: as operands and as results, which take some x86 cores a hundred cycles each
STACK_BYTES = 2**15  # a workspace up to this size is not allocated


@cache
def _runtime_addresses() -> list[int]:
    return [ctypes.cast(getattr(TORCH_LIBRARY, name, 0), ctypes.c_void_p).value or 0 for name in RUNTIME]


def usable_cores() -> int:
    """More threads than these would only wait for each other. OpenMP counts them before it pins any thread."""
    return TORCH_LIBRARY.omp_get_num_procs() if RELEASES_THREADS and hasattr(TORCH_LIBRARY, RUNTIME[0]) else 1


def launcher(
    entry: int,
    names: Sequence[str],
    constants: Mapping[str, int],
    tensors: int,
    threads: int,
    workers: int,
    team: int = 1,
) -> Callable[..., int]:
    """A function of the workspace's and the tensors' addresses. It releases the GIL, and returns 1 if it is refused."""
    values = *_runtime_addresses(), threads, workers, team, *(constants[name] for name in names)
    start, pack = struct.pack(f"{len(values)}q", *values), struct.Struct(f"{1 + tensors}q").pack
    run = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(entry)
    return lambda *addresses: run(start + pack(*addresses))


def _arguments(block: Value, names: Sequence[str]) -> Any:
    integers, known = Integers(block), (*RUNTIME, "threads", "workers", "team", *names)
    named = {name: integers[place] for place, name in enumerate(known)}
    return SimpleNamespace(**named, addresses=integers + len(known))


def write_entry(
    names: Sequence[str], work: Callable[[Any, Value], None], prepare: Callable[[Any], None] | None = None
) -> None:
    """`work(args, worker)` runs for each of `args.workers`, after one thread has run `prepare(args)`.

    The first address is the workspace, which gets aligned to a line.

    OpenMP may grant fewer threads than that. Then they take the workers in turn, or if `args.team` of them wait for
    each other, the launch is refused with nothing done.
    """
    one_worker = function("work", 2, lambda block, worker: work(_arguments(block, names), worker))

    def run_workers(block: Value, first: Value, stride: Value) -> None:
        before = _control_word()
        _control_word(before | FLUSH_DENORMALS)
        for worker in loop(first, _arguments(block, names).workers, stride):
            call(one_worker, block, worker)
        _control_word(before)

    workers = function("workers", 3, run_workers)

    def region(shared: Value) -> None:
        block = Integers(shared)[0]
        args = _arguments(block, names)
        thread, granted = (call(asked) & 0xFFFFFFFF for asked in (args.omp_get_thread_num, args.omp_get_num_threads))
        for is_refused in either((granted < args.workers) & (args.team > 1)):
            if is_refused:
                Integers(shared)[1] = 1
            else:
                call(workers, block, thread, granted)

    def entry(block: Value) -> Value:
        args, shared = _arguments(block, names), Integers.on_stack(2)
        shared[0], shared[1] = block, 0
        # The block is the launch's own copy.
        given, spare = args.addresses[0], Integers.on_stack(STACK_BYTES // 8).address
        args.addresses[0] = where(given == 0, spare, given) + (LINE_BYTES - 1) & -LINE_BYTES
        if prepare:
            prepare(args)
        for is_alone in either(args.workers == 1):
            if is_alone:
                call(workers, block, 0, 1)
            else:  # all of the pool, since libgomp ends the threads that a smaller region leaves out
                call(
                    args.GOMP_parallel,
                    Value(function("region", 1, region)).to("ptrtoint", INT),
                    shared.address,
                    args.threads,
                    0,
                )
        return shared[1]

    function(ENTRY, 1, entry)


def _control_word(new: Value | None = None) -> Any:
    """Read or set x86's floating-point modes. Other CPUs handle denormals at full speed."""
    if not code.cpu.is_x86:
        return 0
    place = on_stack(INT32)
    if new is not None:
        code.builder.store(new.ir, place.ir)
    intrinsic(
        f"llvm.x86.sse.{'st' if new is None else 'ld'}mxcsr", ir.VoidType(), place.to("bitcast", BYTE.as_pointer()).ir
    )
    return Value(code.builder.load(place.ir))


class Barrier:
    """Of a team. Each member counts its arrivals in a flag of its own, which starts at zero."""

    def __init__(self, args: Any, flags: Value, member: Value) -> None:
        self.args, self.flags, self.member, self.passed = args, flags, member, Variable(0)
        self.sleeps_until = Variable(0)

    def _flag(self, member: Value) -> Any:
        return pointer(self.flags, INT, member * FLAG_BYTES)

    def wait(self) -> None:
        with when(self.args.team > 1):
            self.passed.value = count = self.passed.value + 1
            code.builder.store_atomic(count.ir, self._flag(self.member), "release", 8)
            for other in loop(0, self.args.team):
                self._await(self._flag(other), count)

    def _await(self, flag: Any, count: Value) -> None:
        spins = Variable(0)
        for _ in repeat_while(lambda: Value(code.builder.load_atomic(flag, "acquire", 8)) < count):
            spins.value += 1
            if code.cpu.is_x86:
                intrinsic("llvm.x86.sse2.pause", ir.VoidType())
            with when(spins.value > SPINS):
                system = self.args.sched_yield, self.args.usleep, self.args.clock_gettime
                self.sleeps_until.value = call(function("give_way", 4, _give_way), self.sleeps_until.value, *system)


def _give_way(sleeps_until: Value, sched_yield: Value, usleep: Value, clock_gettime: Value) -> Value:
    """Let another thread have the core. It returns the new `sleeps_until`."""
    timespec, result = Integers.on_stack(2), Variable(sleeps_until)

    def nanoseconds() -> Value:
        call(clock_gettime, time.CLOCK_MONOTONIC, timespec.address)
        return timespec[0] * 10**9 + timespec[1]

    before = nanoseconds()
    for sleeps in either(before < sleeps_until):
        if sleeps:
            call(usleep, 1)
        else:
            call(sched_yield)
            lost = nanoseconds() - before
            result.value = where(lost > LONG_YIELD_NANOSECONDS, before + SLEEPING_FACTOR * lost, 0)
    return result.value
