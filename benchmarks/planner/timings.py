"""A file of timings: one row for each plan of each problem."""

import csv
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from ostinato.backends.gemm import INPUT_GRADIENT, INPUT_PRODUCT, WEIGHT_GRADIENT
from ostinato.backends.problem import Problem
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.families import ranked_plans
from ostinato.backends.triton.gemm.plan import GroupPlan, group_microseconds, group_plan
from ostinato.spec.network import CELLS

FORMS = {"input product": INPUT_PRODUCT, "input gradient": INPUT_GRADIENT, "weight gradient": WEIGHT_GRADIENT}


class Job(NamedTuple):
    """A pass of one layer, or one of the products around it, which `FORMS` names."""

    work: str
    mode: str
    precision: str
    input_size: int
    hidden_size: int
    proj_size: int
    directions: int
    batch: int
    steps: int

    @property
    def problem(self) -> Problem:
        cell, sizes = CELLS[self.mode], (self.input_size, self.hidden_size, self.proj_size, self.directions)
        return Problem(cell.gates, cell.states, *sizes, self.precision, self.work == "backward", self.batch, self.steps)

    @property
    def sizes(self) -> tuple[tuple[int, int, int], ...]:
        """Of a product in each direction: height, width and depth."""
        rows, gates, inputs = self.steps * self.batch, self.problem.gates * self.hidden_size, self.input_size
        own = {INPUT_PRODUCT: (rows, gates, inputs), INPUT_GRADIENT: (rows, inputs, gates)}
        return (own.get(FORMS[self.work], (gates, inputs, rows)),) * self.directions

    def plans(self, device: Device) -> dict[str, Any]:
        """By name, the planner's choice first."""
        if self.work not in FORMS:
            return {name_of(plan): plan for plan in ranked_plans(self.problem, device)}
        plan = group_plan(self.sizes, 1, 0, FORMS[self.work], self.precision, device)
        splits = {plan.splits, 1, 8} if self.work == "weight gradient" else {1}
        return {f"gemm: {count} splits": plan._replace(splits=count, uses_library=False) for count in splits}

    def predict(self, plan: Any, device: Device) -> float:
        if isinstance(plan, GroupPlan):
            return group_microseconds(self.sizes, 1, FORMS[self.work], plan, device)
        return plan.predict(self.problem, device)


def name_of(plan: Any) -> str:
    """What `explain` says, and what else tells it from its rivals."""
    if hasattr(plan, "team"):
        return f"{plan}; " + " ".join(f"{stage.units}/{stage.product.output_warps}" for stage in plan.team.stages)
    return f"{plan}; {plan.exchange} {plan.warps}/{plan.tiles[0].splits}" if hasattr(plan, "exchange") else str(plan)


def read(path: Path) -> dict[Job, dict[str, float]]:
    """Each job's microseconds, by the plan's name."""
    found: dict[Job, dict[str, float]] = defaultdict(dict)
    with path.open(newline="", encoding="utf-8") as file:
        for *fields, name, microseconds in list(csv.reader(file))[1:]:
            found[Job(*fields[:3], *map(int, fields[3:]))][name] = float(microseconds)
    return found
