"""Saying what would run, without running it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ostinato.engine import phases
from ostinato.engine.call import Call
from ostinato.engine.routing import Route
from ostinato.engine.run import Request, program_of, running_on
from ostinato.engine.selection import Program, stack_for
from ostinato.plan import Plan

PRECISIONS = {"half": "float32 sums and states", "tf32": "TF32 precision", "exact": "TF32 off"}


@dataclass(frozen=True)
class Explanation:
    """What a call would run and why. The plans are those of each layer; the loop and native have none."""

    algorithm: str
    reason: str
    call: str
    forward: tuple[Plan, ...] = ()
    backward: tuple[Plan, ...] = ()

    @property
    def summary(self) -> str:
        return ", ".join(dict.fromkeys(plan.family for plan in self.forward + self.backward)) or self.algorithm

    def __str__(self) -> str:
        lines = [self.call, f"{self.algorithm}: {self.reason}"]
        for name, plans in (("forward", self.forward), ("backward", self.backward)):
            lines += [f"  layer {index} {name}: {plan}" for index, plan in enumerate(plans)]
        return "\n".join(lines)


def explain_request(request: Request, route: Route) -> Explanation:
    program = program_of(request, route)
    if route.kind == "kernels" and program.batch:
        call = request.call_on(stack_for(program), seed=None)
        with running_on(request.x):
            rehearse(call, request)
    return explain_program(program, route, request.x.device)


def explain_program(program: Program, route: Route, where: torch.device) -> Explanation:
    """With the plans as they stand, which is final once the program has been run or rehearsed."""
    phase = "training" if program.trains else "inference"
    call = (
        f"{program.network.cell.name}, hidden size {program.network.hidden_size}, batch {program.batch}, "
        f"{program.steps} steps, {phase}, {program.dtype} on {where} ({PRECISIONS[program.precision]})"
    )
    if route.kind != "kernels":
        return Explanation(route.kind, route.reason, call)
    if not program.batch:
        return Explanation("loop", "the batch is empty", call)
    stack = stack_for(program)
    schedules = {"forward": stack.forward} | ({"backward": stack.backward} if program.trains else {})
    forward = stack.forward.plans(len(stack.layers))
    backward = stack.backward.plans(len(stack.layers)) if program.trains else ()
    overlaps = [f"; {name}, the layers overlap in {own.chunks} chunks" for name, own in schedules.items() if own.chunks]
    return Explanation(forward[0].algorithm, route.reason + "".join(overlaps), call, forward, backward)


def rehearse(call: Call, request: Request) -> None:
    """Go through the phases on the meta device. That compiles each plan, and drops those that do not fit."""

    def blank(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    initial = [None if state is None else blank(state) for state in request.initial]
    weights = [blank(weight) for weight in request.weights]
    y, final, saved = phases.forward(call, blank(request.x), initial, weights)
    if call.stack.program.trains:
        wants_initial = [state is not None and state.requires_grad for state in request.initial]
        given = final if y is None or request.network.all_states else [None] * len(final)
        phases.backward_data(call, saved, weights, y, given, False, wants_initial)
