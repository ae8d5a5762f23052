"""Choosing the plan for each layer of a call."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ostinato.backends.interface import Backend, Plan, Scan
from ostinato.backends.problem import FEW_STEPS, Problem
from ostinato.backends.replay import MAX_LINES, Replays
from ostinato.backends.resizing import ResizingReplays
from ostinato.engine.choice import Choice
from ostinato.engine.routing import Route
from ostinato.errors import DoesNotFitError, NotResidentError, UnsupportedError
from ostinato.spec.layer import Layer, Precision
from ostinato.spec.network import FedNetwork, Network

Result = TypeVar("Result")


class Candidates:
    """The plans for one pass over one layer, best first.

    One that does not fit once compiled is dropped. One that a context refuses is dropped for that context alone.
    """

    def __init__(self, layer: Layer, problem: Problem, backend: Backend, choice: Choice, beside: Plan | None) -> None:
        """`beside` is a plan of the same call, whose kernel is compiled anyway."""
        self.layer, self.problem, self.backend, self.choice = layer, problem, backend, choice
        where = "in blocks that can reduce across the units" if problem.reduced_words else "on the chip"
        self._by_context: dict[Hashable, tuple[list[Plan], Scan]] = {}
        allowed = [plan for plan in backend.plans(problem) if choice.allows(problem, plan)]
        allowed = [plan for plan in allowed if choice.name != "auto" or backend.trusts(plan, problem.directions)]
        same = next((plan for plan in allowed if plan == beside), None)
        if same and same.microseconds < backend.compilation_handicap * allowed[0].microseconds:
            allowed.sort(key=lambda plan: plan is not same)
        self._keep(None, allowed, f"its recurrent weights do not fit {where}")

    def _in(self, context: Hashable) -> tuple[list[Plan], Scan]:
        return self._by_context.get(context) or self._by_context[None]

    def best(self, context: Hashable = None) -> Plan:
        return self._in(context)[0][0]

    @property
    def fuses_input(self) -> bool:
        return self._in(None)[1].fuses_input

    def run(self, like: Tensor, action: Callable[..., Result], *arguments: Any) -> Result:
        """`action(scan, *arguments)` with the first scan that fits. One that does not has written no result."""
        while True:
            (best, *others), scan = self._in(context := self.backend.context(like))
            try:
                return action(scan, *arguments)
            except NotResidentError as error:  # then larger launches are not worth compiling
                limit = best.waiting_blocks(directions := self.problem.directions)
                smaller = [plan for plan in others if plan.waiting_blocks(directions) < limit]
                self._keep(self.backend.context(like, is_refusing=True), smaller, str(error))
            except DoesNotFitError as error:
                self._keep(context, others, str(error))

    def _keep(self, context: Hashable, plans: list[Plan], reason: str) -> None:
        if not plans:
            which = "backward" if self.problem.backward else "forward"
            raise UnsupportedError(
                f'algorithm "{self.choice.name}" cannot serve the {which} pass of hidden size '
                f"{self.layer.hidden_size} in {self.layer.dtype}: {reason}"
            )
        self._by_context[context] = plans, self.backend.scan(self.layer, self.problem, plans[0])


class Pass(NamedTuple):
    """Forward or backward over a stack."""

    candidates: list[Candidates]  # for each layer, or for all together if they overlap
    chunks: int  # of time, if they overlap
    is_replayed: bool
    resizing: defaultdict[Hashable, ResizingReplays] | None  # shared with the schedules of similar lengths

    def plans(self, layers: int, context: Hashable = None) -> tuple[Plan, ...]:
        return tuple(own.best(context) for own in self.candidates) * (layers if self.chunks else 1)


@dataclass(eq=False)
class Schedule:
    """Everything that decides how a call runs, and the plans that follow. Like calls share one: see `schedule_for`."""

    network: Network
    dtype: torch.dtype
    precision: Precision
    steps: int
    batch: int
    layout: str
    trains: bool  # whether forward saves what backward needs
    route: Route
    choice: Choice
    variant: Hashable  # whatever else selects a compiled kernel, and so may decide whether a plan fits
    replays: defaultdict[Hashable, Replays] = field(default_factory=lambda: defaultdict(Replays))

    def __post_init__(self) -> None:
        self.backend = self.route.backend
        self.recomputes = self.trains and self.choice.interval is not None
        self.is_left_to_pytorch = self.route.is_native and not self.recomputes  # as a whole

    def changed(self, **changes: Any) -> "Schedule":
        return schedule_for(*(changes.get(name, getattr(self, name)) for name in _DECIDING))

    @cached_property
    def layers(self) -> list[Layer]:
        network = self.network
        inputs = map(network.layer_input_size, range(network.num_layers))
        facts = network.directions, self.dtype, self.precision, network.reverse, False, isinstance(network, FedNetwork)
        return [_layer(network.step, size, *facts) for size in inputs]

    @cached_property
    def may_overlap(self) -> bool:
        """Whether the layers may. Nothing else in the plans follows the length more finely than a `Problem` does."""
        network = self.network
        is_plain = not (network.bidirectional or network.reverse or network.all_states or network.step.cell.masks)
        return network.num_layers > 1 and is_plain

    @cached_property
    def forward(self) -> Pass:
        forward = self._pass(backward=False)
        if self.trains and self.choice.name != "auto":
            self.backward  # noqa: B018 (a forced algorithm refuses before anything runs)
        return forward

    @cached_property
    def backward(self) -> Pass:
        return self._pass(backward=True)

    def _pass(self, backward: bool) -> Pass:
        network, chunks = self.network, 0
        candidates = [self._candidates(layer, self._problem(layer, backward)) for layer in self.layers]
        if not backward and network.num_layers > 1 and not candidates[1].fuses_input:
            candidates[0] = self._candidates(self.layers[0], candidates[0].problem, candidates[1].best())
        if self.may_overlap:
            layer = replace(self.layers[0], input_size=0, directions=network.num_layers, stacked=True)
            # Never the few steps at which a plan reads the initial states in place: a round overwrites them.
            steps = max(candidates[0].problem.steps, FEW_STEPS + 1)
            problem, chunks = self._problem(layer, backward)._replace(steps=steps, is_ragged=False), self.choice.chunks
            if not chunks and self.choice.name == "auto":  # a forced "persistent" promises one launch a layer
                alone = [(own.problem, own.best()) for own in candidates]
                chunks = self.backend.overlap_chunks(
                    alone, lambda: (problem, self._candidates(layer, problem).best()), self.steps, self.trains
                )
            candidates, chunks = ([self._candidates(layer, problem)], chunks) if chunks > 1 else (candidates, 0)
        launches = self.steps * sum(own.best().launches_a_step(own.problem.directions) for own in candidates)
        resizes = self.backend.resizes_replays and self.steps > FEW_STEPS and not (chunks or launches)
        resizing = _resizing_replays(network, self.trains, *candidates) if resizes else None
        return Pass(candidates, chunks, self.backend.replays and launches <= MAX_LINES, resizing)

    def _candidates(self, layer: Layer, problem: Problem, beside: Plan | None = None) -> Candidates:
        return _shared_candidates((self.layout, self.variant), layer, problem, self.backend, self.choice, beside)

    def _problem(self, layer: Layer, backward: bool) -> Problem:
        is_ragged, saves = self.layout != "dense", self.trains and not backward
        return Problem.of(layer, backward, self.batch, self.steps, is_ragged, saves, self.network.all_states)


@lru_cache(maxsize=4096)
def _shared_candidates(variant: Hashable, *arguments: Any) -> Candidates:
    return Candidates(*arguments)


@lru_cache(maxsize=4096)
def _resizing_replays(*key: Hashable) -> defaultdict[Hashable, ResizingReplays]:
    return defaultdict(ResizingReplays)


_DECIDING = [own.name for own in fields(Schedule) if own.name != "replays"]
_layer = cache(Layer)
schedule_for = lru_cache(maxsize=4096)(Schedule)
