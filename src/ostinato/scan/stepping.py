"""A cycle that no kernel takes, as a loop of its operations alone. The rest of the step is still hoisted."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ostinato.scan.arguments import Arguments
from ostinato.scan.graph import Scope, Value, ordered
from ostinato.scan.hoisting import Hoisted
from ostinato.scan.parts import frontier
from ostinato.scan.program import Core, Program
from ostinato.scan.tracing import Graph

# A hoisted product reads its weights once and not at every step, but its results pass through memory. A CPU reads this
# many elements in the 3 us of one more call from Python. On a GPU nothing is known to pay for such a call.
ELEMENTS_PER_CALL = 30_000


class Stepping(Core):
    reads_masks = True

    def __init__(self, graph: Graph, batch: int, reason: str) -> None:
        self.graph, self.reason = graph, reason
        self.cycle = [own for own in ordered(graph.leaving) if own.scope == Scope.STATE and own.op != "state"]
        inside = {*self.cycle, *graph.entering}
        read = (*graph.leaving, *(own for value in self.cycle for own in value.operands))
        self.needs = list(dict.fromkeys(own for own in read if own not in inside))
        self.gives = frontier(graph, inside, batch)
        splits = _splits(self.cycle)
        self.calls = [
            partial(_split, splits[own]) if own in splits else partial(_run, own)
            for own in self.cycle
            if splits.get(own, True)
        ]

    def run(self, call: Arguments, hoisted: Hoisted, initial: list[Tensor]) -> Sequence[Tensor]:
        step, states, history = Hoisted({}, None, hoisted.device), initial, []
        by_step = {own: hoisted.tensors[own].unbind() for own in self.needs if own.scope}
        step.tensors = tensors = {own: hoisted.tensors[own] for own in self.needs}
        for time in range(call.steps)[:: -1 if call.reverse else 1]:
            tensors.update(zip(self.graph.entering, states, strict=True))
            tensors.update((own, each[time]) for own, each in by_step.items())
            for run in self.calls:
                run(step)
            states = [tensors[own] for own in self.graph.leaving]
            history.append([tensors[own] for own in self.gives])
        return [*(torch.stack(own) for own in zip(*history[:: -1 if call.reverse else 1], strict=True)), *states]

    def describe(self, call: Arguments, trains: bool) -> tuple[str, list[str]]:
        return "loop", [f"a loop of {len(self.calls)} operations"]

    def pays(self, program: Program, users_calls: int, is_on_cpu: bool) -> bool:
        saved = sum(map(_saved_elements, (*program.before, *program.after)))
        return saved > 0 and len(self.calls) - users_calls <= is_on_cpu * saved / ELEMENTS_PER_CALL


def _saved_elements(value: Value) -> int:
    if not value.scope or value.name not in ("mm", "addmm", "bmm", "convolution"):
        return 0
    return sum(own.size for own in value.operands if not own.scope) - 2 * value.size


def _run(value: Value, step: Hoisted) -> None:
    step.tensors[value] = step.made(value)


def _split(parts: list[Value], step: Hoisted) -> None:
    source, axis, _ = parts[0].args
    step.tensors.update(zip(parts, step.tensors[source].split([own.shape[axis] for own in parts], axis), strict=True))


def _splits(cycle: list[Value]) -> dict[Value, list[Value]]:
    """Slices that cover a tensor are made by the first of them, as one `split`, whose backward is one operation."""
    by_source = defaultdict(list)
    found: dict[Value, list[Value]] = {}
    for value in cycle:
        if value.op == "slice" and value.args[2].step == 1:
            by_source[value.args[:2]].append(value)
    for (source, axis), slices in by_source.items():
        parts = sorted(slices, key=lambda own: own.args[2].start)
        ends = [0, *(end for own in parts for end in (own.args[2].start, own.args[2].stop)), source.shape[axis]]
        if ends[::2] == ends[1::2]:
            found |= {own: parts if own is slices[0] else [] for own in slices}
    return found
