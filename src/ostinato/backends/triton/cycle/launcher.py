"""Launching the scans of a cycle."""

from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

import torch

from ostinato.backends.interface import CycleArgs, CycleScan
from ostinato.backends.triton.cycle.config import LanesConfig, Units
from ostinato.backends.triton.cycle.lanes import lanes_scan
from ostinato.backends.triton.cycle.places import CycleArguments
from ostinato.backends.triton.cycle.plan import (
    CHUNK_AHEAD,
    CyclePlan,
    chunk_length,
    lanes_plan,
    loop_microseconds,
    stages_plans,
    with_waits,
)
from ostinato.backends.triton.cycle.stages import Part, stages_scan
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.persistent.exchange import COUNTER_STRIDE
from ostinato.backends.triton.runtime.launch import Kernel
from ostinato.errors import DoesNotFitError, UnsupportedError
from ostinato.spec.cycle import Cycle, Pointwise
from ostinato.spec.layer import Precision
from ostinato.spec.sizes import ceil_div

MAX_GROUP = 2**14  # units that a block reduces


def _arguments(args: CycleArgs, batch: int, counters: torch.Tensor | None) -> CycleArguments:
    return CycleArguments(tuple(args.buffers), tuple(args.matrices), counters, batch, args.steps, int(args.reverse))


class LanesScan(CycleScan):
    algorithm = "persistent"

    def __init__(self, cycle: Cycle, batch: int, device: Device) -> None:
        self.batch, self.device, self.plan = batch, device, lanes_plan(cycle, batch, device)
        assert isinstance(self.plan.config, LanesConfig)
        self.config = self.plan.config
        ahead = min(self.config.ahead, CHUNK_AHEAD)
        configs = (
            self.config,
            replace(self.config, role="maps", ahead=ahead),
            replace(self.config, role="chunks", ahead=ahead),
        )
        options = {"num_warps": self.plan.warps, "num_stages": 1}
        self.whole, *self.in_chunks = (Kernel.shared(lanes_scan, own, device, **options) for own in configs)

    def __str__(self) -> str:
        return str(self.plan)

    def __call__(self, args: CycleArgs) -> None:
        length, maps = chunk_length(self.plan, args.steps, self.device), None
        if (chunks := ceil_div(args.steps, length)) > 1:
            stage, states = self.config.stages[0], len(self.config.held)
            assert isinstance(stage, Units)
            shape = chunks, 1 + states, states, self.plan.teams, stage.lines, stage.units
            maps = args.like.new_empty(shape, dtype=torch.float32)
        for kernel in self.in_chunks if chunks > 1 else [self.whole]:
            kernel((self.plan.teams, chunks, 1), args.like.device, _arguments(args, self.batch, None), maps, length)


class StagesScan(CycleScan):
    algorithm = "persistent"

    def __init__(self, cycle: Cycle, batch: int, plans: list[CyclePlan], device: Device) -> None:
        self.cycle, self.batch, self.plans, self.device = cycle, batch, plans, device
        self._completed = lru_cache(maxsize=None)(lambda place: with_waits(plans[place], cycle))

    def __str__(self) -> str:
        return str(self._completed(0))

    def __call__(self, args: CycleArgs) -> None:
        """A plan that does not fit, as in a context with few processors, has written nothing and gives way."""
        for place in range(len(self.plans)):
            try:
                return self._launch(self._completed(place), args)
            except DoesNotFitError as error:
                reason = error
        raise UnsupportedError(f'no kernel for this step fits the GPU ({reason}); use ostinato.algorithm("loop")')

    def _launch(self, plan: CyclePlan, args: CycleArgs) -> None:
        config, waits = plan.config, "team" in plan.config.waits
        options = {"num_warps": plan.warps, "num_stages": 1, "launch_cooperative_grid": waits}
        counters = args.like.new_zeros(plan.teams * COUNTER_STRIDE.value, dtype=torch.int32) if waits else None
        parts = [Part(0, args.steps, 0, len(config.stages))]
        if waits and self.device.platform == "interpreter":
            ends = sorted({0, len(config.stages), *(at for at, wait in enumerate(config.waits) if wait == "team")})
            parts = [Part(step, step + 1, *stages) for step in range(args.steps) for stages in pairwise(ends)]
        kernel, grid = Kernel.shared(stages_scan, config, self.device, **options), (plan.teams * config.producers, 1, 1)
        launch = kernel.bind(grid, args.like.device, (_arguments(args, self.batch, counters),), (parts[0],))
        for part in parts:
            launch(part)


@lru_cache(maxsize=4096)
def cycle_scan(
    cycle: Cycle, batch: int, precision: Precision, matrices: tuple[torch.dtype, ...], device: Device
) -> CycleScan:
    if cycle.dtype != torch.float32:
        raise UnsupportedError(f"the kernels do not take {cycle.dtype}")
    if cycle.is_unitwise:
        return LanesScan(cycle, batch, device)
    if any(isinstance(own, Pointwise) and own.program.rounds and own.size > MAX_GROUP for own in cycle.stages):
        raise UnsupportedError(f"the kernels reduce at most {MAX_GROUP} units")
    scan = StagesScan(cycle, batch, plans := stages_plans(cycle, batch, precision, matrices, device), device)
    fastest = "half" if all(own.itemsize == 2 for own in matrices) else precision
    scan.is_outrun = (
        device.platform != "interpreter" and loop_microseconds(cycle, batch, fastest, device) < plans[0].microseconds
    )
    return scan
