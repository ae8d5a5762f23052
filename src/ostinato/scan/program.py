"""A traced step as three parts: what runs before the scan, the scan, and what runs after it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ostinato.backends.interface import Backend
from ostinato.scan.arguments import Arguments, with_plain_padding, zeroed
from ostinato.scan.empty_batches import needs_guard, run_guarded
from ostinato.scan.graph import VIEWS, Scope, Value, ordered
from ostinato.scan.hoisting import Hoisted
from ostinato.scan.tracing import Graph


class Core(ABC):
    """The scan. It takes some hoisted values and the initial states, and gives some values at every step."""

    needs: Sequence[Value]
    gives: Sequence[Value]
    reads_masks: bool  # as two more inputs
    reason = "the step is compiled"

    @abstractmethod
    def run(self, call: Arguments, hoisted: Hoisted, initial: list[Tensor]) -> Sequence[Tensor]:
        """What it gives, and then the final states, in any shapes with the right order of elements."""

    @abstractmethod
    def describe(self, call: Arguments, trains: bool) -> tuple[str, list[str]]:
        """The algorithm's name, and a line for each stage and each pass."""


class Program:
    def __init__(self, graph: Graph, core: Core, backend: Backend) -> None:
        self.graph, self.core, self.backend = graph, core, backend
        self.before = ordered(core.needs)
        self.after = ordered(graph.outputs, {*self.before, *core.gives})
        self.read_after = {
            own for value in self.after if value.op not in VIEWS for own in ordered(value.operands, self.before)
        }
        self.random = [own for own in (*self.before, *self.after) if own.op == "random"]
        tables = (own.args[0] for own in (*self.before, *self.after) if own.name == "embedding" and any(own.args[4:]))
        self.sparse_tables = [own.args[0] for own in tables if own.op == "outside"]  # by their gradients
        computes = any(own.scope == Scope.STEP and own.op != "input" for own in (*self.before, *self.after))
        self.reads_padding = core.reads_masks or computes or bool(self.read_after)  # which a layer by itself skips

    def describe(self, call: Arguments, trains: bool) -> tuple[str, list[str]]:
        algorithm, lines = self.core.describe(call, trains)
        before, after = (_listed(values) for values in (self.before, self.after))
        return algorithm, [f"before the scan: {before}"] * bool(before) + lines + [f"after the scan: {after}"] * bool(
            after
        )

    def draw(self, call: Arguments) -> list[Tensor]:
        """The random values, as `run` draws them unless they are given."""
        return [*map(Hoisted({}, call.steps, call.inputs[0].device).made, self.random)]

    def run(
        self, call: Arguments, outside: list[Tensor], drawn: Sequence[Tensor] = ()
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs and the final states. Autocast is off: the graph has its casts."""
        run = partial(self._run, drawn=drawn)
        if not needs_guard(call):
            return run(call, outside)
        return run_guarded(run, call, outside, [outside[number] for number in self.sparse_tables])

    def _run(
        self, call: Arguments, outside: list[Tensor], drawn: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        graph, core, active, states = self.graph, self.core, call.active, list(call.states)
        inputs = call.filled_inputs(active if self.reads_padding else None)
        masks: list[Any] = [active, call.restarts] if core.reads_masks else []
        hoisted = Hoisted(
            {"input": [*inputs, *masks], "carried": states, "outside": outside},
            call.steps,
            inputs[0].device,
            self.backend,
        )
        hoisted.drawn.update(zip(self.random, drawn, strict=False))
        hoisted.run(self.before)
        results = core.run(call, hoisted, [states[own.args[0]] for own in graph.entering])
        for value, result in zip(core.gives, results, strict=False):
            result = result.reshape(call.steps, *value.shape).to(value.dtype)
            is_read = active is not None and value in self.read_after
            hoisted.tensors[value] = with_plain_padding(result, active) if is_read else result  # type: ignore[arg-type]
        hoisted.run(self.after)
        # Like those of a loop, the outputs are contiguous and share no memory with the arguments or each other.
        ys: list[Tensor] = []
        for value in graph.outputs:
            y = hoisted.over_time(value)
            is_new = value.scope == Scope.STATE and all(y.untyped_storage() is not own.untyped_storage() for own in ys)
            ys.append(y.contiguous() if is_new else y.clone(memory_format=torch.contiguous_format))
        for value, final in zip(graph.entering, results[len(core.gives) :], strict=True):
            states[value.args[0]] = final.reshape(value.shape).to(value.dtype)
        return ys if active is None else [zeroed(y, active) for y in ys], states


def _listed(values: list[Value]) -> str:
    counts = Counter(value.name for value in values if not isinstance(value.op, str) or value.op == "random")
    del counts["detach"]
    return ", ".join(f"{count} x {name}" if count > 1 else name for name, count in counts.items())
