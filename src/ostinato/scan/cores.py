"""The scan of a compiled step: as a layer, or as a cycle of stages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ostinato.backends.interface import CycleScan
from ostinato.engine.call import Call, needs_gradients
from ostinato.engine.checks import addressable
from ostinato.engine.choice import Choice
from ostinato.engine.cycles import CycleCall, run_cycle
from ostinato.engine.routing import Route
from ostinato.engine.run import run_addressable
from ostinato.engine.schedule import Schedule, schedule_for
from ostinato.scan.arguments import Arguments
from ostinato.scan.graph import Value
from ostinato.scan.hoisting import Hoisted
from ostinato.scan.layers import AsLayer
from ostinato.scan.program import Core
from ostinato.scan.staging import Staged
from ostinato.spec.adjoint import adjoint_of
from ostinato.spec.cycle import Cycle
from ostinato.spec.layer import Precision
from ostinato.spec.sequences import Sequences


class Target(NamedTuple):
    route: Route
    choice: Choice
    precision: Precision  # of float32 products


def _stage_lines(staged: Staged) -> list[str]:
    return [f"stage {number}: {stage}" for number, stage in enumerate(staged.cycle.stages)]


class Layer(Core):
    reads_masks = False

    def __init__(self, staged: Staged, layer: AsLayer, target: Target, reverse: bool) -> None:
        self.staged, self.layer, self.target, self.gives = staged, layer, target, list(staged.results)
        self.network, self.dtype = replace(layer.network, reverse=reverse), layer.x.dtype
        self.needs = [layer.x, *layer.weights, *(own for own in layer.states if isinstance(own, Value))]
        self.precision = target.precision
        if self.dtype != torch.float32:
            self.precision = target.route.backend.precision(self.dtype, torch.device("cpu"))

    def schedule(self, call: Arguments, trains: bool) -> Schedule:
        sizes, layout = (call.steps, call.batch), "dense" if call.lengths is None else "lengths"
        facts = trains, self.target.route, self.target.choice, (call.resets is None, False)
        return schedule_for(self.network, self.dtype, self.precision, *sizes, layout, *facts)

    def run(self, call: Arguments, hoisted: Hoisted, initial: list[Tensor]) -> Sequence[Tensor]:
        layer, heads, x = self.layer, self.network.directions, addressable(hoisted.over_time(self.layer.x))
        x = x.clone() if x.data_ptr() & 15 else x  # it may serve as the record, which is aligned
        given = [initial[own] if isinstance(own, int) else hoisted.tensors.get(own) for own in layer.states]  # type: ignore[arg-type]
        states = [None if own is None else self._by_head(own, call.batch) for own in given]
        weights = self._weights([addressable(hoisted.tensors[own]) for own in layer.weights])
        sequences = Sequences.padded(call.steps, call.batch, False, call.lengths, addressable(call.resets))
        schedule = self.schedule(call, needs_gradients((x, *states, *weights)))
        y, *found = run_addressable(Call(schedule, sequences, (heads, call.batch)), x, states, weights)
        finals = [found[layer.states.index(number)] for number in range(len(initial))]
        if not self.network.all_states:
            return [y] * len(self.gives) + [own.transpose(0, 1) if heads > 1 else own for own in finals]
        finals = [_last(call, own[0], first) for own, first in zip(finals, initial, strict=True)]
        return [found[own] for own in layer.results] + finals

    def _by_head(self, state: Tensor, batch: int) -> Tensor:
        heads = self.network.directions
        state = state.reshape(batch, heads, -1).transpose(0, 1) if heads > 1 else state.reshape(1, batch, -1)
        return addressable(state.to(self.dtype))

    def _weights(self, by_kind: list[Tensor]) -> list[Tensor]:
        if self.network.directions == 1:
            return by_kind
        return [own for head in zip(*(own.unbind() for own in by_kind), strict=True) for own in head]

    def describe(self, call: Arguments, trains: bool) -> tuple[str, list[str]]:
        schedule = self.schedule(call, trains)
        passes = {"forward": schedule.forward} | ({"backward": schedule.backward} if trains else {})
        lines = [f"{name}, as a layer: {own.plans(1)[0]}" for name, own in passes.items()]
        return schedule.forward.plans(1)[0].algorithm, _stage_lines(self.staged) + lines


def _last(call: Arguments, history: Tensor, initial: Tensor) -> Tensor:
    if call.lengths is None:
        return history[0 if call.reverse else -1].clone()
    last = history[0] if call.reverse else history[call.lengths - 1, torch.arange(call.batch, device=history.device)]
    return torch.where(call.lengths[:, None] > 0, last, initial.reshape(last.shape))


class Stages(Core):
    reads_masks = True

    def __init__(self, staged: Staged, batch: int, target: Target, trains: bool) -> None:
        self.staged, self.needs, self.gives = staged, [*staged.inputs.values(), *staged.matrices], list(staged.results)
        buffers = tuple(staged.inputs), tuple(staged.results.values())
        self.call = CycleCall(staged.cycle, *buffers, 0, batch, False, target.route.backend, target.precision)
        self.is_outrun = self._scan(self.call.forward_cycle(trains)).is_outrun

    def _scan(self, cycle: Cycle) -> CycleScan:
        call, dtypes = self.call, tuple(own.dtype for own in self.staged.matrices)
        return call.backend.cycle_scan(cycle, call.batch, call.precision, dtypes)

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
        lines = [*_stage_lines(self.staged), f"forward: {(scan := self._scan(forward))}"]
        if trains:
            backward = adjoint_of(forward, frozenset(self.call.outputs), frozenset(self.call.inputs)).cycle
            lines.append(f"backward: {self._scan(backward)}")
        return scan.algorithm, lines
