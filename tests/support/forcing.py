"""Forcing an arbitrary one of the ranked plans, and keeping to it while batch and length vary."""

from dataclasses import dataclass
from functools import cache
from hashlib import sha256

from ostinato.backends.triton.device import Device
from ostinato.backends.triton.families import ranked_plans
from ostinato.engine.choice import Choice

COMPILED_FIELDS = ("family", "team", "method", "pipelining", "fuses_input")


def compiled_part(plan):
    """What selects a plan's kernel. The rest is passed at run time."""
    fields = tuple(getattr(plan, name, None) for name in COMPILED_FIELDS)
    return (*fields, plan.tiles, plan.warps) if plan.family.startswith("triton") else fields


def lasting_plans(problem, device, batches, steps):
    """The plans that exist at both ends of a range of batches and of lengths, and so at every size between."""
    ends = [ranked_plans(problem._replace(batch=b, steps=s), device) for b, s in zip(batches, steps, strict=True)]
    largest = set(map(compiled_part, ends[1]))
    return [plan for plan in ends[0] if compiled_part(plan) in largest]


@dataclass(frozen=True)
class Pick:
    """One plan for each layer and pass, by lot: of the pass's family, or of any where that has none."""

    families: tuple[str, str]  # forward and backward
    batches: tuple[int, int]
    steps: tuple[int, int]
    device: Device
    lot: str

    def __call__(self, problem, plan):
        return compiled_part(plan) == _picked(self, problem._replace(batch=0, steps=0))

    @property
    def choice(self):
        is_interpreted = self.device.platform == "interpreter"  # which runs only a forced algorithm
        return Choice(self.families[0].split()[-1] if is_interpreted else "auto", False, self)


@cache
def _picked(pick, layer):
    plans = lasting_plans(layer, pick.device, pick.batches, pick.steps)
    own = [plan for plan in plans if plan.family == pick.families[layer.backward]]
    # A plan's ticket does not depend on its rivals, so layers that differ only in their input share a kernel.
    return min(map(compiled_part, own or plans), key=lambda part: sha256(f"{part}{pick.lot}".encode()).digest())
