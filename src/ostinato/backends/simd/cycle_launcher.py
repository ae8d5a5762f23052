"""Sharing a `Cycle` among threads, and launching its scan."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ostinato.backends.interface import CycleArgs, CycleScan
from ostinato.backends.simd.compiler import compiled
from ostinato.backends.simd.cpu import LINE_BYTES, Cpu
from ostinato.backends.simd.cycle import Units, config_of, constants_of, write_cycle
from ostinato.backends.simd.packing import KEPT, room_for
from ostinato.backends.simd.plan import CACHED_GROUP, UNCACHED_GROUP
from ostinato.backends.simd.products import write_product
from ostinato.backends.simd.tensors import laid_out, launch, with_retry
from ostinato.backends.simd.threads import FLAG_BYTES, launcher
from ostinato.backends.simd.worker import UNIT_GRAIN
from ostinato.spec.cycle import Cycle
from ostinato.spec.sizes import ceil_div, rounded_up

LEAST_UNITS = 64  # of a member that never waits
LEAST_WEIGHT_BYTES = 2**17  # of a member: fewer are read in less time than a barrier takes
LEAST_SHARED_WORK = 2**18  # multiplies in a call, or their worth in pointwise work: fewer do not repay waking threads
MULTIPLIES_PER_UNIT = 64


class SimdCycle(CycleScan):
    algorithm = "simd"

    def __init__(self, cycle: Cycle, batch: int, cpu: Cpu, threads: int) -> None:
        self.cycle, self.batch, self.cpu, self.threads, self.config = cycle, batch, cpu, threads, config_of(cycle)
        weights = sum(own.blocks * own.width * own.depth for own in cycle.products)
        units = [own.groups * own.size for own in self.config.stages if isinstance(own, Units)]
        self.work, weight_bytes = batch * (weights + MULTIPLIES_PER_UNIT * sum(units)), weights * cycle.dtype.itemsize
        # Sequences are shared out first, since they need no barrier, unless that leaves each core too many weights.
        spare = threads // min(threads, batch)
        team = max(spare, ceil_div(weight_bytes, int(0.8 * cpu.l2_bytes)) if batch < CACHED_GROUP * threads else 1)
        most = units[0] // LEAST_UNITS if cycle.is_unitwise else weight_bytes // LEAST_WEIGHT_BYTES
        self.team = max(1, min(team, most, threads))
        self.teams = min(threads // self.team, batch)
        self.group = CACHED_GROUP if weight_bytes / self.team < cpu.l2_bytes / 2 else UNCACHED_GROUP
        self._launch = lru_cache(maxsize=256)(self._new_launch)

    def __str__(self) -> str:
        return f"simd: {self.teams} x {self.team} threads, {8 * self.cpu.vector_bytes}-bit vectors"

    def __call__(self, args: CycleArgs) -> None:
        is_small = self.work * args.steps < LEAST_SHARED_WORK
        run, size = self._launch(args.steps, args.reverse, *((1, 1) if is_small else (self.teams, self.team)))
        matrices = [matrix.to(self.cycle.dtype) for matrix in args.matrices]
        fresh = [args.buffers[number] for number in self.cycle.written]
        launch(run, args.like, size, [*args.buffers, *matrices], fresh)

    def _new_launch(self, steps: int, reverse: bool, teams: int, team: int) -> tuple[Callable[..., Any], int]:
        cycle, itemsize = self.cycle, self.cycle.dtype.itemsize
        groups = min(self.batch, teams * ceil_div(self.batch, teams * self.group))
        pointwise = (own for own in self.config.stages if isinstance(own, Units))
        elements = {
            "table": ceil_div(self.batch, groups) * 8 // itemsize,
            "scratch": max((len(own.passes.rows) * own.scratch_pitch for own in pointwise), default=0),
        }
        constants = {}
        for own in cycle.products:
            columns = own.width if own.blocks > 1 else rounded_up(ceil_div(own.width, team), UNIT_GRAIN)
            room = rounded_up(room_for(columns, own.depth, KEPT, self.cpu, cycle.dtype), UNIT_GRAIN)
            elements[f"rooms_{own.matrix}"], constants[f"room_{own.matrix}"] = own.blocks * room, room
        constants |= laid_out(elements, itemsize, "member_bytes")
        constants |= {"product": compiled(write_product, self.cpu, cycle.dtype), "batch": self.batch}
        constants |= {"steps": steps, "reverse": reverse, "groups": groups}
        entry, tensors = (
            compiled(write_cycle, self.cpu, cycle.dtype, self.config),
            len(cycle.buffers) + len(cycle.products),
        )
        run = launcher(entry, constants_of(self.config), constants, tensors, self.threads, teams * team, team)
        size = LINE_BYTES + teams * team * (FLAG_BYTES + constants["member_bytes"])
        return (with_retry(run, lambda: self._launch(steps, reverse, teams, 1)) if team > 1 else run), size


simd_cycle = lru_cache(maxsize=4096)(SimdCycle)
