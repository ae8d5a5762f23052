"""Tracing a step, and checking in each later call that the trace still holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ostinato.compat.forking import DISPATCH_MODE_LOCK
from ostinato.compat.internals import saved_tensor_hooks_off, tree_flatten
from ostinato.scan.effects import Assignment, Snapshot
from ostinato.scan.graph import Obstacle, Value, rewritten
from ostinato.scan.recorder import Recorder
from ostinato.scan.script import Follower, Line, Rehearsal, Writer
from ostinato.scan.surrogates import Backward, run_backwards, with_surrogates


class Subject(NamedTuple):
    """A step, and how its arguments nest."""

    step: nn.Module
    modules: list[nn.Module]
    input_layout: Any
    state_layout: Any


class Run(NamedTuple):
    outputs: list[Tensor]
    output_layout: Any
    states: list[Tensor]
    assigned: list[Assignment]
    backwards: list[Backward]
    ending: Any  # all that, as the follower describes it


class Graph(NamedTuple):
    outputs: list[Value]  # y's leaves, and then what the step leaves in attributes
    entering: list[Value]  # the states that it changes
    leaving: list[Value]


@dataclass(frozen=True, eq=False)
class Trace:
    graph: Graph
    output_layout: Any
    attributes: list[tuple[int, str]]  # of the last outputs: a module's place, and a name
    lines: list[Line]
    stand_ins: list[Tensor]
    ending: Any

    def rehearse(self, subject: Subject) -> tuple[list[Tensor], list[Assignment]] | None:
        """If the step still does the same: the tensors from outside, and those of them that it assigns."""
        given = subject.input_layout.num_leaves + subject.state_layout.num_leaves
        rehearsal = Rehearsal(self.lines, self.stand_ins, given)
        try:
            run = run_once(subject, rehearsal)
        except Exception:  # a trace will meet it again, with real tensors
            return None
        if run.ending != self.ending or next(rehearsal.lines, None):
            return None
        return rehearsal.outside, [own for own in run.assigned if rehearsal.numbers[id(own.tensor)] < 0]


def run_once(subject: Subject, follower: Follower) -> Run:
    inputs, snapshot = subject.input_layout.num_leaves, Snapshot(subject.modules)
    x, state = (
        subject.input_layout.unflatten(follower.own[:inputs]),
        subject.state_layout.unflatten(follower.own[inputs:]),
    )
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()), saved_tensor_hooks_off():
            with follower:
                result = subject.step(x, state)
            backwards = run_backwards(follower)
    finally:
        assigned = snapshot.restore()
    if follower.failure:
        raise follower.failure
    if isinstance(assigned, Obstacle):
        raise assigned
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise Obstacle("the step does not return a pair")
    (outputs, output_layout), (states, state_layout) = map(tree_flatten, result)
    if state_layout != subject.state_layout:
        raise Obstacle("the state that the step returns is nested differently from the one that it gets")
    if not all(isinstance(own, Tensor) for own in (*outputs, *states)):
        raise Obstacle("the step returns something other than tensors")
    for own in assigned:
        if follower.numbers.get(id(own.before), 0) < 0:
            raise Obstacle(f"the step keeps state in its attribute {own.name!r}")
    marks = [(own.module, own.name, own.tensor) for own in assigned], [own[1:] for own in backwards]
    ending = output_layout, follower.described((outputs, states, marks))
    return Run(outputs, output_layout, states, assigned, backwards, ending)


@contextmanager
def leaving_no_mark(device: torch.device) -> Iterator[None]:
    """The random generators stay as they are, and autocast's cache is neither read nor filled."""
    caches, has_gradients = torch.is_autocast_cache_enabled(), torch.is_grad_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with (
            torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
            torch.inference_mode(False),
            torch.set_grad_enabled(has_gradients),
        ):
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)


def trace(subject: Subject, inputs: list[Tensor], states: list[Tensor]) -> Trace:
    """From one step's input and state. It raises `Obstacle`, or whatever the step raises."""
    device, has_gradients = states[0].device, torch.is_grad_enabled()
    with DISPATCH_MODE_LOCK, leaving_no_mark(device):
        given = [_leaf(own.detach().clone(), has_gradients) for own in (*inputs, *states)]
        writer = Writer(given, recorder := Recorder(device, has_gradients))
        for number, tensor in enumerate(given[: len(inputs)]):
            recorder.add_leaf(tensor, "input", number)
        entering = [recorder.add_leaf(tensor, "state", number) for number, tensor in enumerate(given[len(inputs) :])]
        with recorder:
            run = run_once(subject, writer)
        stand_ins = [_leaf(own.new_zeros(()).expand(own.shape), own.requires_grad) for own in writer.own]
    memory = {own.untyped_storage() for own in writer.own}
    if any(own.layout == torch.strided and own.untyped_storage() in memory for own in writer.outside):
        raise Obstacle("the step reads a tensor whose origin cannot be followed")
    assigned = [own for own in run.assigned if writer.numbers[id(own.tensor)] >= 0]
    results = [writer.value_of(tensor) for tensor in (*run.states, *run.outputs, *(own.tensor for own in assigned))]
    changed = [number for number, tensor in enumerate(run.states) if tensor is not given[len(inputs) + number]]
    kept = set(entering) - {entering[number] for number in changed}
    results = with_surrogates(results, run.backwards, writer)
    results = rewritten(results, lambda old, new: replace(new, op="carried") if old in kept else new)
    graph = Graph(results[len(states) :], [entering[at] for at in changed], [results[at] for at in changed])
    attributes = [(own.module, own.name) for own in assigned]
    return Trace(graph, run.output_layout, attributes, writer.lines, stand_ins, run.ending)


def _leaf(tensor: Tensor, requires_grad: bool) -> Tensor:
    return tensor.detach().requires_grad_(requires_grad and tensor.is_floating_point())
