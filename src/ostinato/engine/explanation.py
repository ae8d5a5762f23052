"""Saying what would run, without running it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ostinato.backends.interface import Plan
from ostinato.backends.loop import LOOP
from ostinato.engine import phases
from ostinato.engine.call import Call, OptionalStates
from ostinato.engine.pieces import levels_of, pieces_of
from ostinato.engine.run import running_on
from ostinato.engine.schedule import Schedule
from ostinato.spec.sequences import Span

PRECISIONS = {
    "half": "float32 sums and states",
    "tf32": "TF32 precision",
    "exact": "TF32 off",
    "double": "float64 sums",
}


@dataclass(frozen=True)
class Explanation:
    """What a call would run and why. The plans are those of each layer; the loop and native have none."""

    algorithm: str
    reason: str
    call: str
    forward: tuple[Plan, ...] = ()
    backward: tuple[Plan, ...] = ()
    parts: tuple[str, ...] = ()  # of a `Scan`: what it hoists, its stages and their plans

    @property
    def summary(self) -> str:
        return ", ".join(dict.fromkeys(plan.family for plan in self.forward + self.backward)) or self.algorithm

    def __str__(self) -> str:
        lines = [self.call, f"{self.algorithm}: {self.reason}", *(f"  {part}" for part in self.parts)]
        for name, plans in (("forward", self.forward), ("backward", self.backward)):
            lines += [f"  layer {index} {name}: {plan}" for index, plan in enumerate(plans)]
        return "\n".join(lines)


def explain_call(call: Call, x: Tensor, initial: OptionalStates, weights: Sequence[Tensor]) -> Explanation:
    if call.schedule.recomputes and call.sequences.batch:
        return _explain_pieces(call, x, weights)
    if call.schedule.backend != LOOP and call.sequences.batch:
        with running_on(x):
            phases.rehearse(call, x, initial, weights)
    return explain_schedule(call.schedule, x.new_empty(0))


def _explain_pieces(call: Call, x: Tensor, weights: Sequence[Tensor]) -> Explanation:
    """With the plans of the first piece."""
    sweep = levels_of(call.schedule)[0][0]
    piece = pieces_of(call, sweep)[0]
    states = [x.new_empty(*piece.call.state_shape, size).requires_grad_() for size in sweep.network.state_sizes]
    own_x = piece.of(x.reshape(*call.sequences.grid, -1)).contiguous()
    found = explain_call(piece.call, own_x, states, weights[sweep.weights])
    return replace(found, reason=found.reason + rebuilding(sweep.spans), call=_title(call.schedule, x))


def rebuilding(spans: Sequence[Span]) -> str:
    """The end of a reason. There are no spans outside `recompute`."""
    if len(spans) > 1:
        return f"; backward rebuilds it in {len(spans)} pieces, at an interval of {spans[0].steps}"
    return "; backward rebuilds it whole" * len(spans)


def _title(schedule: Schedule, like: Tensor) -> str:
    network, phase = schedule.network, "training" if schedule.trains else "inference"
    return (
        f"{network.cell.name}, hidden size {network.hidden_size}, batch {schedule.batch}, {schedule.steps} steps, "
        f"{phase}, {schedule.dtype} on {like.device} ({PRECISIONS[schedule.precision]})"
    )


def explain_schedule(schedule: Schedule, like: Tensor) -> Explanation:
    """With the plans as they stand, which is final once the call has been run or rehearsed."""
    network, route, call = schedule.network, schedule.route, _title(schedule, like)
    if route.backend == LOOP:
        return Explanation("native" if route.is_native else "loop", route.reason, call)
    if not schedule.batch:
        return Explanation("loop", "the batch is empty", call)
    passes = {"forward": schedule.forward} | ({"backward": schedule.backward} if schedule.trains else {})
    plans = [own.plans(network.num_layers, route.backend.context(like)) for own in passes.values()]
    overlaps = [f"; {name}, the layers overlap in {own.chunks} chunks" for name, own in passes.items() if own.chunks]
    return Explanation(plans[0][0].algorithm, route.reason + "".join(overlaps), call, *plans)  # type: ignore[arg-type]
