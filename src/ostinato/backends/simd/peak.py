"""A kernel of nothing but independent multiply-adds. Its rate is the most that any product can reach."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ostinato.backends.simd.compiler import compiled
from ostinato.backends.simd.cpu import Cpu
from ostinato.backends.simd.language import Value, Variable, code, loop, splat
from ostinato.backends.simd.memory import Floats
from ostinato.backends.simd.threads import launcher, write_entry

CHAINS, ROUNDS = 12, 2**19


def write_peak() -> None:
    def work(args: Any, worker: Value) -> None:
        unknown = splat(args.team.to("sitofp", code.vector.element)) * 0.5
        sums = [Variable(unknown + chain) for chain in range(CHAINS)]
        for _ in loop(0, ROUNDS):
            for total in sums:
                total.value = total.value * unknown + unknown
        Floats(args.addresses[0]).store(0, sum(total.value for total in sums))

    write_entry((), work)


def peak_call(cpu: Cpu, threads: int) -> tuple[Callable[[], Any], int]:
    """A call, and its float32 operations."""
    run = launcher(compiled(write_peak, cpu, torch.float32), (), {}, 0, threads, threads)
    return partial(run, 0), 2 * threads * CHAINS * ROUNDS * cpu.lanes(torch.float32)
