"""Choosing the plan for each layer of a call."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from math import inf
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

import torch

from ostinato.cells.tracing import trace
from ostinato.choice import Choice
from ostinato.engine.loop import LoopScan
from ostinato.errors import DoesNotFitError, NotResidentError, UnsupportedError
from ostinato.layer import Layer, Precision, Scan
from ostinato.network import Network
from ostinato.plan import Device, Plan, PortablePlan, Problem, ranked_plans
from ostinato.plan.problem import next_power_of_two
from ostinato.plan.stepwise import MAX_DIRECT_STEPS
from ostinato.plan.wavefront import best_chunks
from ostinato.tape import MAX_LINES, Tapes

Result = TypeVar("Result")
_REJECTING = threading.Lock()


class Candidates:
    """The plans for one pass over one layer, best first. One that does not fit is dropped, with its tapes."""

    def __init__(self, layer: Layer, problem: Problem, device: Device | None, choice: Choice) -> None:
        self.layer, self.problem, self.device, self.choice = layer, problem, device, choice
        self.plans: list[Plan] = []
        self.users: WeakSet[Stack] = WeakSet()
        self.scan: Scan = LoopScan(layer)
        if device is not None:
            allowed = [plan for plan in ranked_plans(problem, device) if self._is_allowed(plan)]
            where = "in blocks that can reduce across the units" if problem.reduced_words else "on the chip"
            self._take_first(allowed, f"its recurrent weights do not fit {where}")

    def _is_allowed(self, plan: Plan) -> bool:
        name, portable, accepts, _ = self.choice
        if name not in ("auto", plan.algorithm) or (portable and not isinstance(plan, PortablePlan)):
            return False
        return accepts is None or accepts(self.problem, plan)

    def run(self, action: Callable[..., Result], *arguments: Any) -> Result:
        """`action(scan, *arguments)` with the first scan that fits. One that does not has written no result."""
        while True:
            scan = self.scan
            try:
                return action(scan, *arguments)
            except DoesNotFitError as error:
                with _REJECTING:
                    if scan is self.scan:  # or else another thread has moved on already
                        for stack in self.users:
                            stack.tapes.clear()
                        self._take_first(self._plans_after(error), str(error))

    def _plans_after(self, error: DoesNotFitError) -> list[Plan]:
        """Where the driver refuses a launch, larger ones are not worth compiling."""
        (refused, *others), directions = self.plans, self.problem.directions
        limit = refused.waiting_blocks(directions) if isinstance(error, NotResidentError) else inf
        return [plan for plan in others if plan.waiting_blocks(directions) < limit]

    def _take_first(self, plans: list[Plan], reason: str) -> None:
        from ostinato.kernels.scans import scan_for

        if not plans:
            which = "backward" if self.problem.backward else "forward"
            raise UnsupportedError(
                f'algorithm "{self.choice.name}" cannot serve the {which} pass of hidden size '
                f"{self.layer.hidden_size} in {self.layer.dtype}: {reason}"
            )
        assert self.device is not None
        self.plans = plans
        self.scan = scan_for(self.layer, self.problem, self.plans[0], self.device)


class Program(NamedTuple):
    """Everything that decides how a call runs. Equal programs share their plans."""

    network: Network
    dtype: torch.dtype
    precision: Precision
    steps: int
    batch: int
    layout: str
    trains: bool  # whether forward saves what backward needs
    device: Device | None  # None runs the loop
    choice: Choice
    variant: Hashable  # whatever else selects a compiled kernel, and so may decide whether a plan fits


class Schedule(NamedTuple):
    """One pass over a stack."""

    candidates: list[Candidates]  # for each layer, or for all together if they overlap
    chunks: int = 0  # of time, if they overlap

    def fits_a_tape(self, steps: int) -> bool:
        firsts = [(own.plans[0], own.problem.directions) for own in self.candidates if own.plans]
        launches = sum(plan.launches_a_step(count) for plan, count in firsts if isinstance(plan, PortablePlan))
        return launches * steps <= MAX_LINES

    def plans(self, layers: int) -> tuple[Plan, ...]:
        return tuple(own.plans[0] for own in self.candidates) * (layers if self.chunks else 1)


class Stack:
    """A program's layers and their plans."""

    def __init__(self, program: Program) -> None:
        network = program.network
        self.program = program
        self.network = network
        self.layers = [
            _layer(network, network.layer_input_size(index), program.dtype, program.precision)
            for index in range(network.num_layers)
        ]
        self.tapes: defaultdict[Hashable, Tapes] = defaultdict(Tapes)
        self.forward = self._schedule(backward=False)
        if program.trains and program.choice.name != "auto":
            self.backward  # noqa: B018 (a forced algorithm refuses before anything runs)

    @cached_property
    def backward(self) -> Schedule:
        return self._schedule(backward=True)

    @cached_property
    def forward_fits_a_tape(self) -> bool:
        return self.forward.fits_a_tape(self.program.steps)

    @cached_property
    def backward_fits_a_tape(self) -> bool:
        return self.backward.fits_a_tape(self.program.steps)

    @property
    def backward_has_one_plan(self) -> bool:
        """For all layers. No backward plan depends on the input's size, so only a dropped plan can part them."""
        return len(set(self.backward.plans(self.network.num_layers))) == 1

    def _schedule(self, backward: bool) -> Schedule:
        program, network, device = self.program, self.network, self.program.device
        problems = [self.problem(layer, backward) for layer in self.layers]
        separate = Schedule([self._candidates(*pair) for pair in zip(self.layers, problems, strict=True)])
        is_plain = not (network.bidirectional or network.reverse or network.all_states or network.cell.noise)
        if device is None or network.num_layers == 1 or not is_plain:
            return separate
        layer = replace(self.layers[0], input_size=0, directions=network.num_layers, stacked=True)
        # Never the few steps at which a plan reads the initial states in place: a round overwrites them.
        steps = max(problems[0].steps, MAX_DIRECT_STEPS + 1)
        problem, chunks = self.problem(layer, backward)._replace(steps=steps, is_ragged=False), program.choice.chunks

        def stacked() -> tuple[Problem, float]:
            return problem, self._candidates(layer, problem).plans[0].microseconds

        if not chunks and program.choice.name == "auto":  # a forced "persistent" promises one launch a layer
            alone = [plan.microseconds for plan in separate.plans(network.num_layers)]
            chunks = best_chunks(problems, alone, stacked, program.steps, program.trains, device)
        return Schedule([self._candidates(layer, problem)], chunks) if chunks > 1 else separate

    def _candidates(self, layer: Layer, problem: Problem) -> Candidates:
        program = self.program
        shared = _shared_candidates((program.layout, program.variant), layer, problem, program.device, program.choice)
        with _REJECTING:
            shared.users.add(self)
        return shared

    def problem(self, layer: Layer, backward: bool) -> Problem:
        program, cell, traced = self.program, layer.cell, trace(layer.cell)
        # Plans change slowly with the length, so calls of similar lengths share them.
        steps = program.steps if program.steps <= MAX_DIRECT_STEPS else next_power_of_two(program.steps)
        fusable_size = 0 if cell.noise else layer.input_size  # a mask comes in beside the input products
        sizes = (cell.gates, cell.states, fusable_size, layer.hidden_size, layer.proj_size, layer.directions)
        extra = max(0, traced.slots - cell.gates - 1) + len(cell.vectors) + cell.states * self.network.all_states
        is_ragged, saves = program.layout != "dense", program.trains and not backward
        return Problem(
            *sizes, layer.precision, backward, program.batch, steps, extra, traced.reduced_words, is_ragged, saves
        )


@lru_cache(maxsize=4096)
def _shared_candidates(variant: Hashable, *arguments: Any) -> Candidates:
    return Candidates(*arguments)


@cache
def _layer(network: Network, input_size: int, dtype: torch.dtype, precision: Precision) -> Layer:
    return Layer(
        network.cell,
        input_size,
        network.hidden_size,
        network.proj_size,
        network.directions,
        dtype,
        precision,
        network.reverse,
    )


stack_for = lru_cache(maxsize=4096)(Stack)
