"""A traced step as three parts: what runs before the scan, the scan, and what runs after it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato.backends.interface import Backend
from ostinato.engine.checks import addressable
from ostinato.engine.cycles import CycleCall, run_cycle
from ostinato.scan.arguments import Arguments, with_plain_padding, zeroed
from ostinato.scan.graph import Scope, Value, ordered
from ostinato.scan.hoisting import Hoisted
from ostinato.scan.staging import Staged
from ostinato.scan.tracing import Graph
from ostinato.spec.adjoint import adjoint_of
from ostinato.spec.layer import Precision


class Core(ABC):
    """The scan. It takes some hoisted values and the initial states, and gives some values at every step."""

    needs: Sequence[Value]
    gives: Sequence[Value]
    reads_masks: bool  # as two more inputs

    @abstractmethod
    def run(self, call: Arguments, hoisted: Hoisted, initial: list[Tensor]) -> Sequence[Tensor]:
        """What it gives, and then the final states, in any shapes with the right order of elements."""

    @abstractmethod
    def describe(self, call: Arguments, trains: bool) -> tuple[str, list[str]]:
        """The algorithm's name, and a line for each stage and each pass."""


class Program:
    def __init__(self, graph: Graph, core: Core) -> None:
        self.graph, self.core = graph, core
        self.before = ordered(core.needs)
        self.after = ordered(graph.outputs, {*self.before, *core.gives})

    def run(self, call: Arguments, outside: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs and the final states. Autocast is off: the graph has its casts."""
        graph, core, active, states = self.graph, self.core, call.active, list(call.states)
        inputs = call.inputs if active is None else [with_plain_padding(own, active) for own in call.inputs]
        masks: list[Any] = [active, call.restarts(active)] if core.reads_masks else []
        hoisted = Hoisted(
            {"input": [*inputs, *masks], "carried": states, "outside": outside}, call.steps, inputs[0].device
        )
        hoisted.run(self.before)
        results = core.run(call, hoisted, [states[own.args[0]] for own in graph.entering])
        for value, result in zip(core.gives, results, strict=False):
            result = result.reshape(call.steps, *value.shape).to(value.dtype)
            is_read = active is not None and any(value in own.operands for own in self.after)
            hoisted.tensors[value] = with_plain_padding(result, active) if is_read else result  # type: ignore[arg-type]
        hoisted.run(self.after)
        # Like those of a loop, the outputs are contiguous and share no memory with the arguments.
        ys = [hoisted.over_time(own) for own in graph.outputs]
        ys = [
            y.contiguous() if own.scope == Scope.STATE else y.clone(memory_format=torch.contiguous_format)
            for y, own in zip(ys, graph.outputs, strict=True)
        ]
        for value, final in zip(graph.entering, results[len(core.gives) :], strict=True):
            states[value.args[0]] = final.reshape(value.shape).to(value.dtype)
        return ys if active is None else [zeroed(y, active) for y in ys], states


class Stages(Core):
    """Any cycle, on a back end's scan for those."""

    reads_masks = True

    def __init__(self, staged: Staged, batch: int, backend: Backend, precision: Precision, trains: bool) -> None:
        self.staged, self.needs, self.gives = staged, [*staged.inputs.values(), *staged.matrices], list(staged.results)
        self.call = CycleCall(
            staged.cycle, tuple(staged.inputs), tuple(staged.results.values()), 0, batch, False, backend, precision
        )
        self.is_outrun = self._scan(self.call.forward_cycle(trains)).is_outrun

    def _scan(self, cycle: Any) -> Any:
        call = self.call
        return call.backend.cycle_scan(
            cycle, call.batch, call.precision, tuple(own.dtype for own in self.staged.matrices)
        )

    def run(self, call: Arguments, hoisted: Hoisted, initial: list[Tensor]) -> Sequence[Tensor]:
        tensors, buffers = [], self.staged.cycle.buffers
        for number, value in self.staged.inputs.items():
            shape = -1, 1 if buffers[number].is_shared else call.batch, buffers[number].width
            tensors.append(addressable(hoisted.tensors[value].reshape(shape).to(buffers[number].dtype)))
        tensors += [addressable(state.reshape(call.batch, -1)) for state in initial]
        tensors += [addressable(hoisted.tensors[matrix]) for matrix in self.staged.matrices]
        return run_cycle(self.call._replace(steps=call.steps, reverse=call.reverse), tensors)

    def describe(self, call: Arguments, trains: bool) -> tuple[str, list[str]]:
        forward = self.call.forward_cycle(trains)
        lines = [f"stage {number}: {stage}" for number, stage in enumerate(forward.stages)]
        lines.append(f"forward: {(scan := self._scan(forward))}")
        if trains:
            backward = adjoint_of(forward, frozenset(self.call.outputs), frozenset(self.call.inputs)).cycle
            lines.append(f"backward, in {len(backward.stages)} stages: {self._scan(backward)}")
        return scan.algorithm, lines
