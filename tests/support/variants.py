"""The code paths of the kernels, and how to force each. A new family or path is one more line of `VARIANTS`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from facts import H200, device_of
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.stepwise.plan import stepwise_plans
from ostinato.engine.choice import Choice
from support.cases import Case

DEVICES = {
    "sm_80": device_of("a100"),
    "sm_90": H200,
    "sm_100": device_of("b200"),
    "gfx942": Device.of("hip", "gfx942", 304, 65536),
}


@dataclass(frozen=True)
class Variant:
    """The plans of one family that meet a condition, and odd sizes at which there are some."""

    family: str
    detail: str
    condition: Callable
    hidden_size: int
    batch: int = 19
    proj_size: int = 0
    input_size: int = 21
    steps: int = 9  # double buffers wrap more than twice

    def __str__(self):
        return f"{self.family} {self.detail}".strip().replace(" ", "_")

    @property
    def has_roles(self):
        """Whether its warps do different jobs."""
        return self.family.startswith(("mma", "hopper"))

    def runs_on(self, device):
        if self.family == "hopper wide":
            return device.has_wgmma
        if self.family == "mma cluster" or self.detail == "in clusters":
            return device.has_clusters
        return self.family.startswith("triton") or device.has_ptx

    def accepts(self, problem, plan):
        if self.family == "hopper wide" and (problem.backward or problem.precision == "exact"):
            return library(problem, plan)  # as beside a wide scan that nobody forces
        return plan.family == self.family and self.condition(problem, plan)

    @cached_property
    def choice(self):
        algorithm = {"triton stepwise": "stepwise", "hopper wide": "auto"}.get(self.family, "persistent")
        return Choice(algorithm, False, self.accepts)

    def nearest_precision(self, name):
        """That reaches this code path."""
        return "tf32" if (self.family, name) == ("hopper wide", "exact") else name

    def summary(self, case):
        """What `explain` should name."""
        return self.family + ", triton stepwise" * (self.family == "hopper wide" and case.trains)

    def case(self, **options):
        sizes = {name: getattr(self, name) for name in ("hidden_size", "batch", "proj_size", "input_size", "steps")}
        return Case(**sizes | options)


def anything(problem, plan):
    return True


def rows(count):
    """The largest stepwise tiles with at most this many rows. Not every pass and batch has every size."""

    def accepts(problem, plan):
        others = stepwise_plans(problem, DEVICES["sm_90"])
        sizes = [other.tiles[0].rows for other in others if other.method != "library"]
        return plan.method != "library" and plan.tiles[0].rows == max(size for size in sizes if size <= count)

    return accepts


def library(problem, plan):
    return getattr(plan, "method", None) == "library"


def units(count):
    return lambda problem, plan: plan.team.stages[0].units == count and not plan.fuses_input


def fused(problem, plan):
    return problem.backward or plan.fuses_input


def unfused(problem, plan):
    return not plan.fuses_input


def tiles_in_turn(problem, plan):
    return plan.teams * plan.tiles[0].rows < problem.batch


def several_blocks(problem, plan):
    return plan.blocks > 1


def exchange(name):
    return lambda problem, plan: plan.exchange == name


def several_tiles(problem, plan):
    return plan.tiles > 1


def clustered(wanted):
    return lambda problem, plan: (plan.team.cluster > 1) == wanted


# The first of each family stands for it in the tests of behaviour.
VARIANTS = [
    Variant("triton persistent", "", several_blocks, 75, batch=37),
    Variant("triton persistent", "counted", exchange("counted"), 139, batch=403),
    Variant("triton persistent", "one block", exchange("none"), 27),
    Variant("triton persistent", "several tiles", tiles_in_turn, 101, batch=2203),
    Variant("triton persistent", "projection", anything, 75, proj_size=37),
    Variant("triton stepwise", "", rows(16), 75, batch=37),
    Variant("triton stepwise", "large", rows(128), 139, batch=1031),
    Variant("triton stepwise", "direct", rows(8), 75, steps=3),
    Variant("triton stepwise", "projection", rows(64), 75, batch=71, proj_size=37),
    Variant("triton stepwise", "library", library, 75, batch=37),
    Variant("triton stepwise", "library projection", library, 64, proj_size=24),
    Variant("warp", "", unfused, 27),
    Variant("warp", "fused", fused, 13, input_size=7),
    Variant("mma block", "32 units", units(32), 27),
    Variant("mma block", "48 units", units(48), 48),
    Variant("mma block", "fused", fused, 53, batch=2203, input_size=75),
    Variant("mma cluster", "32 units", units(32), 137),
    Variant("mma cluster", "16 units", units(16), 75),
    Variant("mma cluster", "48 units", units(48), 331),
    Variant("mma cluster", "64 units", units(64), 201),
    Variant("mma cluster", "fused", fused, 101, input_size=139),
    Variant("mma cluster", "several tiles", several_tiles, 256, batch=603, input_size=64),
    Variant("mma grid", "in clusters", clustered(True), 333, batch=43),
    Variant("mma grid", "no clusters", clustered(False), 139, batch=403),
    Variant("mma grid", "projection", anything, 201, batch=43, proj_size=75),
    Variant("hopper wide", "", fused, 75, batch=203),
    Variant("hopper wide", "unfused", unfused, 160, batch=43),
    Variant("hopper wide", "several tiles", several_tiles, 267, batch=1801, input_size=448, steps=5),
]


def families_on(device):
    """The first path of each family that runs there."""
    paths = [variant for variant in VARIANTS if variant.runs_on(device)]
    return [next(own for own in paths if own.family == name) for name in dict.fromkeys(own.family for own in paths)]


FAMILIES = families_on(H200)
