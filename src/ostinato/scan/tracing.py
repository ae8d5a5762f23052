"""Tracing a step, and checking in each later call that the trace still holds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ostinato.compat.forking import DISPATCH_MODE_LOCK
from ostinato.compat.internals import saved_tensor_hooks_off, tree_flatten
from ostinato.scan.effects import Assignment, Snapshot, Watched
from ostinato.scan.graph import Obstacle, Value, rewritten
from ostinato.scan.nesting import leaves_in, nested_like, skeleton
from ostinato.scan.recorder import Recorder, generator_state
from ostinato.scan.script import Follower, Line, Rehearsal, Writer
from ostinato.scan.surrogates import Backward, run_backwards, with_surrogates

_is_followed = ContextVar("ostinato_step", default=False)
is_step_followed = _is_followed.get  # our own modules then spell themselves as PyTorch's do


class Subject(NamedTuple):
    """A step, and how its arguments nest."""

    step: nn.Module
    modules: list[nn.Module]
    input_layout: Any
    state_layout: Any
    nesting: Any = None  # a model for the state, if the step gets it in other containers

    def state_of(self, leaves: list[Any]) -> Any:
        state = self.state_layout.unflatten(leaves)
        return state if self.nesting is None else nested_like(state, self.nesting)


class Run(NamedTuple):
    outputs: list[Tensor]
    output_layout: Any
    blanks: list[int]  # the leaves of y that are None
    nesting: Any  # a model of the state that it returns, if that has other containers
    states: list[Tensor]
    assigned: list[Assignment]
    backwards: list[Backward]
    ending: Any  # all that, as the follower describes it
    watched: Watched


class Graph(NamedTuple):
    outputs: list[Value]  # y's leaves, and then what the step leaves in attributes
    entering: list[Value]  # the states that it changes
    leaving: list[Value]


@dataclass(frozen=True, eq=False)
class Trace:
    graph: Graph
    output_layout: Any
    blanks: list[int]
    nesting: Any
    attributes: list[tuple[int, str]]  # of the last outputs: a module's place, and a name
    lines: list[Line]
    stand_ins: list[Tensor]
    ending: Any
    watched: Watched
    is_first_only: bool = False  # the next step reads what this one leaves in an attribute

    def later(self, subject: Subject) -> Subject:
        """As it is from the second step on."""
        return subject if self.nesting is None else subject._replace(nesting=self.nesting)

    def rehearse(self, subject: Subject) -> tuple[list[Tensor], list[Assignment]] | None:
        """If the step still does the same: the tensors from outside, and those of them that it assigns."""
        given = subject.input_layout.num_leaves + subject.state_layout.num_leaves
        rehearsal, drawn = Rehearsal(self.lines, self.stand_ins, given), generator_state()
        try:
            run = run_once(subject, rehearsal, self.watched)
        except Exception:  # a trace will meet it again, with real tensors
            return None
        if run.ending != self.ending or next(rehearsal.lines, None) or generator_state() != drawn:
            return None
        return rehearsal.outside, [own for own in run.assigned if rehearsal.numbers[id(own.tensor)] < 0]

    def holds_after(self, subject: Subject, assigned: list[Assignment]) -> bool:
        """Whether the step does the same once its attributes have what it assigned, and no longer `None`, say."""
        snapshot = Snapshot(subject.modules, self.watched)
        try:
            for own in assigned:
                setattr(subject.modules[own.module], own.name, _leaf(own.tensor, own.tensor.requires_grad))
            return self.rehearse(self.later(subject)) is not None
        finally:
            snapshot.restore()


def run_once(subject: Subject, follower: Follower, watched: Watched | None = None) -> Run:
    inputs, snapshot = subject.input_layout.num_leaves, Snapshot(subject.modules, watched)
    if watched is None and (change := snapshot.surroundings.hidden_change()):
        raise Obstacle(f"the step may {change}")
    x, state = subject.input_layout.unflatten(follower.own[:inputs]), subject.state_of(follower.own[inputs:])
    token = _is_followed.set(True)
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()), saved_tensor_hooks_off():
            with follower:
                result = subject.step(x, state)
            backwards = run_backwards(follower)
    finally:
        _is_followed.reset(token)
        assigned = snapshot.restore()
    if follower.failure:
        raise follower.failure
    if isinstance(assigned, Obstacle):
        raise assigned
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise Obstacle("the step does not return a pair")
    (outputs, output_layout), (states, state_layout) = map(tree_flatten, result)
    blanks, outputs = [at for at, own in enumerate(outputs) if own is None], [own for own in outputs if own is not None]
    nesting = None if state_layout == subject.state_layout else skeleton(state_layout)
    if nesting is not None and (states := leaves_in(subject.state_layout, result[1])) is None:
        raise Obstacle("the state that the step returns is nested differently from the one that it gets")
    if not all(isinstance(own, Tensor) for own in (*outputs, *states)):
        raise Obstacle("the step returns something other than tensors")
    for own in assigned:
        if follower.numbers.get(id(own.before), 0) < 0:
            raise Obstacle(f"the step keeps state in its attribute {own.name!r}")
    marks = [(own.module, own.name, own.tensor) for own in assigned], [own[1:] for own in backwards]
    ending = output_layout, blanks, state_layout, follower.described((outputs, states, marks))
    watched = watched or Watched(snapshot.surroundings.holders, snapshot.surroundings.names_in_use(), [])
    return Run(outputs, output_layout, blanks, nesting, states, assigned, backwards, ending, watched)


def with_blanks(outputs: Sequence[Tensor], blanks: list[int]) -> list[Any]:
    leaves: list[Any] = list(outputs)
    for place in blanks:
        leaves.insert(place, None)
    return leaves


def require_same_form(old: Tensor | Value, new: Tensor | Value) -> None:
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        forms = (f"{own.dtype} {list(own.shape)}" for own in (old, new))
        raise Obstacle("the step turns a state of {} into one of {}".format(*forms))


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
        writer = Writer(given, recorder := Recorder(states, has_gradients))
        for number, tensor in enumerate(given[: len(inputs)]):
            recorder.add_leaf(tensor, "input", number)
        entering = [recorder.add_leaf(tensor, "state", number) for number, tensor in enumerate(given[len(inputs) :])]
        with recorder:
            run = run_once(subject, writer)
        recorder.refuse_seeding()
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
    script = writer.lines, stand_ins, run.ending, run.watched
    made = Trace(graph, run.output_layout, run.blanks, run.nesting, attributes, *script)
    return replace(made, is_first_only=bool(run.assigned) and not made.holds_after(subject, run.assigned))


def _leaf(tensor: Tensor, requires_grad: bool) -> Tensor:
    return tensor.detach().requires_grad_(requires_grad and tensor.is_floating_point())
