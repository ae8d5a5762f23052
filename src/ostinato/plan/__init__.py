"""From a problem and a device's facts to ranked plans. Pure: no tensors, no GPU, no timing."""

from dataclasses import replace

from ostinato.plan.hopper import COMPILATION_HANDICAP, HopperPlan, hopper_plans
from ostinato.plan.portable import PortablePlan
from ostinato.plan.problem import Device, Problem, ceil_div
from ostinato.plan.resident import resident_plans
from ostinato.plan.row import RowPlan, row_plans
from ostinato.plan.stepwise import library_plan, stepwise_plans
from ostinato.plan.wide import WidePlan, wide_plans

Plan = HopperPlan | PortablePlan | RowPlan | WidePlan

__all__ = ["Device", "HopperPlan", "Plan", "PortablePlan", "Problem", "RowPlan", "WidePlan", "ranked_plans"]


def _handicapped(plan: Plan) -> Plan:
    """A layer compiles a kernel of a lesser family only for one step, or for a clear gain."""
    return replace(plan, microseconds=plan.microseconds * COMPILATION_HANDICAP)


def ranked_plans(problem: Problem, device: Device) -> list[Plan]:
    """Every plan that should fit, the fastest by prediction first. A stepwise plan is always among them."""
    portable = [*resident_plans(problem, device), *stepwise_plans(problem, device), library_plan(problem, device)]
    if problem.reduced_words:  # these kernels reduce only within a block
        portable = [plan for plan in portable if plan.blocks == 1]
    if device.backend == "interpreter":  # it runs tiles one after another, and their size hardly matters
        portable.sort(
            key=lambda plan: (plan.method == "library", plan.blocks * ceil_div(problem.batch, plan.tiles[0].rows))
        )
        return [*portable]
    plans: list[Plan] = [*portable]
    if device.backend == "cuda":
        plans += row_plans(problem, device)
    if device.resident_clusters:
        plans += [*hopper_plans(problem, device), *wide_plans(problem, device)]
    if problem.steps > 1 and any(plan.algorithm == "persistent" for plan in plans):
        has_tuned = len(plans) > len(portable)
        lesser = ("triton stepwise", "triton persistent", "hopper wide") if has_tuned else ("triton stepwise",)
        plans = [_handicapped(plan) if plan.family in lesser else plan for plan in plans]
    return sorted(plans, key=lambda plan: plan.microseconds)
