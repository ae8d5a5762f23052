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
    resident_clusters: tuple[int, ...] = ()  # by width from 1, with one block on each processor
    warp_lanes: int = 32
    has_ptx: bool = False  # and so Gluon and the approximate `tanh`
    has_wgmma: bool = False
    moves_registers: bool = False  # between the warps of a block
    suspends_in_wait: bool = False  # for a barrier in shared memory
    starts_kernels_early: bool = False  # programmatic dependent launch
    can_poll: bool = True  # for AMD, Triton drops `volatile`, so a polling load could read a stale line for ever
    has_run: bool = False  # whether the kernels have been run and timed on such hardware
    l2_bytes: int = 50 * 2**20
    costs: Costs = H200_COSTS
    driver: Driver = Driver()  # noqa: RUF009 (it has no state)

    @classmethod
    def of(cls, platform: Platform, arch: int | str, *sizes: Any) -> "Device":
        """With the capabilities of its architecture."""
        device = cls(platform, arch, *sizes)
        if platform != "cuda":
            return replace(device, warp_lanes=64 if str(arch).startswith("gfx9") else 32, can_poll=platform != "hip")
        is_recent = int(arch) >= 90
        device = replace(device, moves_registers=is_recent, suspends_in_wait=is_recent, starts_kernels_early=is_recent)
        clusters = device.resident_clusters or (device.processors,)
        return replace(device, resident_clusters=clusters, has_ptx=True, has_wgmma=arch == 90, has_run=arch == 90)

    @property
    def has_clusters(self) -> bool:
        return len(self.resident_clusters) > 1

    @property
    def holds_large_tiles(self) -> bool:
        """`wgmma` reads its operands from shared memory, and the interpreter has no registers to run out of."""
        return self.has_wgmma or self.platform == "interpreter"
