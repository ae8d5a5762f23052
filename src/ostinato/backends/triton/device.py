"""A GPU as a value: what it has, what it can do, and what things cost on it."""

import json
from dataclasses import dataclass, replace
from importlib.resources import files
from types import SimpleNamespace
from typing import Any, Literal

from ostinato.backends.triton.runtime.driver import Driver

Platform = Literal["cuda", "hip", "interpreter"]


class Costs(SimpleNamespace):
    """A cost profile, or one section of it. `benchmarks/planner/fit.py` fits the numbers to timings."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    @classmethod
    def parse(cls, text: str) -> "Costs":
        return json.loads(text, object_hook=lambda section: cls(**section))

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


H200_COSTS = Costs.parse(files(__package__).joinpath("profiles/h200.json").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Device:
    platform: Platform
    arch: int | str  # as Triton names it: 90, "gfx942"
    processors: int
    shared_bytes: int  # the most that one block may use
    resident_clusters: tuple[int, ...] = ()  # by width from 1, with one block on each processor; none without clusters
    warp_lanes: int = 32
    has_ptx: bool = False  # and so Gluon and the approximate `tanh`
    has_wgmma: bool = False
    starts_kernels_early: bool = False  # programmatic dependent launch
    can_poll: bool = True  # for AMD, Triton drops `volatile`, so a polling load could read a stale line for ever
    has_run: bool = False  # whether the kernels have been run and timed on such hardware
    costs: Costs = H200_COSTS
    driver: Driver = Driver()  # noqa: RUF009 (it has no state)

    @classmethod
    def of(cls, platform: Platform, arch: int | str, *sizes: Any) -> "Device":
        """With the capabilities of its architecture."""
        device = cls(platform, arch, *sizes)
        if platform == "cuda":
            return replace(
                device, has_ptx=True, has_wgmma=arch == 90, has_run=arch == 90, starts_kernels_early=int(arch) >= 90
            )
        return replace(device, warp_lanes=64 if str(arch).startswith("gfx9") else 32, can_poll=platform != "hip")
