"""Forcing the CPU kernels' vector width, threads and plan."""

from dataclasses import dataclass, replace
from hashlib import sha256

from ostinato.backends.simd.backend import SimdBackend
from ostinato.backends.simd.cpu import this_cpu
from ostinato.engine.choice import Choice

VECTOR_BITS = (512, 256, 128)


def simd(bits=512, threads=2, accepts=None, **facts):
    """At most as wide as this CPU's vectors."""
    cpu = this_cpu().narrowed(bits // 8)
    return Choice("simd", accepts=accepts, backend=SimdBackend(replace(cpu, **facts), threads))


def largest_team(problem, plan):
    return plan.team == (1 if problem.reduced_words else min(2, -(-problem.hidden_size // 16)))


@dataclass(frozen=True)
class AnyPlan:
    """One of a problem's plans, by lot."""

    backend: SimdBackend
    lot: str

    def __call__(self, problem, plan):
        return plan == min(self.backend.plans(problem), key=lambda own: sha256(f"{own}{self.lot}".encode()).digest())
