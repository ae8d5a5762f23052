"""The kernel families, and the ranking of their plans. Planning needs no tensors, no GPU and no timing."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ostinato.backends.interface import Plan, Scan
from ostinato.backends.problem import Problem
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.mma.launcher import MmaScan
from ostinato.backends.triton.mma.plan import MmaPlan, mma_plans
from ostinato.backends.triton.overheads import COMPILATION_HANDICAP
from ostinato.backends.triton.persistent.launcher import PersistentScan
from ostinato.backends.triton.persistent.plan import PersistentPlan, persistent_plans
from ostinato.backends.triton.stepwise.launcher import StepwiseScan
from ostinato.backends.triton.stepwise.plan import StepwisePlan, stepwise_plans
from ostinato.backends.triton.warp.launcher import WarpScan
from ostinato.backends.triton.warp.plan import WarpPlan, warp_plans
from ostinato.backends.triton.wide.launcher import WideScan
from ostinato.backends.triton.wide.plan import WidePlan, wide_plans


class Family(NamedTuple):
    plans: Callable[[Problem, Device], Iterable[Any]]  # each with its prediction; none where it cannot serve
    scan: Callable[..., Scan]
    tier: int  # a layer compiles a kernel of a later tier only for one step, or for a clear gain


FAMILIES: dict[type, Family] = {
    PersistentPlan: Family(persistent_plans, PersistentScan, 1),
    StepwisePlan: Family(stepwise_plans, StepwiseScan, 2),
    WarpPlan: Family(warp_plans, WarpScan, 0),
    MmaPlan: Family(mma_plans, MmaScan, 0),
    WidePlan: Family(wide_plans, WideScan, 1),
}


def ranked_plans(problem: Problem, device: Device) -> list[Plan]:
    """Every plan that should fit, the fastest by prediction first. A stepwise plan is always among them."""
    found = [(family.tier, plan) for family in FAMILIES.values() for plan in family.plans(problem, device)]
    if device.platform == "interpreter":  # it runs tiles one after another, and their size hardly matters
        return sorted((plan for _, plan in found), key=lambda plan: plan.interpreter_rank(problem.batch))
    first = min(tier for tier, _ in found)
    plans = [
        plan.taking(plan.microseconds * COMPILATION_HANDICAP) if problem.steps > 1 and tier > first else plan
        for tier, plan in found
    ]
    return sorted(plans, key=lambda plan: plan.microseconds)
