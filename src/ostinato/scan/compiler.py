"""Choosing how a call of `Scan` runs, and keeping what was traced and compiled for the next."""

from collections import OrderedDict
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ostinato.backends.blas import precision_of
from ostinato.backends.loop import LOOP
from ostinato.cells.graph import schedule
from ostinato.compat.internals import autocast_off, is_any_autocast_on, lacks_memory
from ostinato.engine.choice import Choice, current_choice
from ostinato.engine.routing import route
from ostinato.errors import UnsupportedError
from ostinato.scan.arguments import Arguments
from ostinato.scan.cores import Layer, Stages, Target
from ostinato.scan.effects import Assignment, fill_parametrization_cache, refuse_hooks
from ostinato.scan.graph import Obstacle
from ostinato.scan.layers import as_layer
from ostinato.scan.parts import with_masks, with_products_split
from ostinato.scan.program import Core, Program
from ostinato.scan.recomputation import run_in_pieces, spans_of
from ostinato.scan.staging import staged
from ostinato.scan.stepping import Stepping
from ostinato.scan.tracing import Graph, Trace, require_same_form, trace, with_blanks
from ostinato.spec.sequences import Span

MAX_SIGNATURES = 64
MAX_TRACES = 8  # for one signature. A step that needs more would compile kernels for ever.
KEEPS_CHANGING = f"the step has changed {MAX_TRACES} times; keep a number that changes in a buffer"


@dataclass
class Traced:
    trace: Trace
    program: Program | None = None


class Prepared(NamedTuple):
    """A call that is ready for the kernels."""

    call: Arguments
    trace: Trace
    program: Program
    outside: list[Tensor]
    assigned: list[Assignment]

    def describe(self) -> tuple[str, list[str]]:
        return self.program.describe(self.call, torch.is_grad_enabled())

    def recomputed_spans(self) -> list[Span]:
        if (interval := current_choice().interval) is None or not torch.is_grad_enabled():
            return []
        return spans_of(self.program, self.call, self.outside, interval)

    def run(self) -> tuple[Any, Any]:
        call, trace, device = self.call, self.trace, self.call.inputs[0].device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext(), autocast_off():
            if spans := self.recomputed_spans():
                outputs, states = run_in_pieces(self.program, call, self.outside, spans)
            else:
                outputs, states = self.program.run(call, self.outside)
        count = trace.output_layout.num_leaves - len(trace.blanks)
        for (module, name), output in zip(trace.attributes, outputs[count:], strict=True):
            setattr(call.subject.modules[module], name, output[0 if call.reverse else -1])
        for own in self.assigned:
            setattr(call.subject.modules[own.module], own.name, own.tensor)
        ys = trace.output_layout.unflatten(with_blanks(outputs[:count], trace.blanks))
        return ys, trace.later(call.subject).state_of(states)


class Compiler:
    """One module's traces. A copy or a pickle starts without any."""

    def __init__(self) -> None:
        self._known: OrderedDict[Hashable, list[Traced] | Obstacle] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiler, ()

    def prepare(self, call: Arguments) -> Prepared | Obstacle:
        """Or why the loop must run. A forced algorithm raises instead."""
        choice = current_choice().saving_all
        try:
            return self._prepare(call, choice)
        except Obstacle as obstacle:
            if choice.name not in ("auto", "loop"):
                raise UnsupportedError(f'algorithm "{choice.name}" cannot serve this call: {obstacle}') from None
            return obstacle.with_traceback(None)

    def _prepare(self, call: Arguments, choice: Choice, may_round: bool = True) -> Prepared:
        _refuse_tensors(call)
        device, threads = call.inputs[0].device, torch.get_num_threads()
        dtype = next((own.dtype for own in call.states if own.dtype.is_floating_point), torch.float32)
        if (chosen := route(choice, device, dtype, "loop for a step", threads)).backend == LOOP:
            raise Obstacle(chosen.reason.partition(", and PyTorch's operator")[0])
        refuse_hooks(call.subject.modules)
        target = Target(chosen, choice, precision_of(torch.float32, device.type == "cuda", "matmul"))
        signature = _signature(call, target)
        known = self._known.pop(signature, [])
        self._known[signature] = known
        while len(self._known) > MAX_SIGNATURES:
            self._known.popitem(last=False)
        if isinstance(known, Obstacle):
            raise Obstacle(str(known))
        fill_parametrization_cache(call.subject.modules)
        try:
            traced, found = _rehearsed(call, known)
            if traced.trace.is_first_only:  # the next call may find the attribute set for good
                raise StepError("the step reads what the step before left in an attribute")
            graph = traced.trace.graph
            pairs = zip(graph.entering, graph.leaving, strict=True) if may_round and is_any_autocast_on() else ()
            if rounded := {old.args[0]: new.dtype for old, new in pairs if new.dtype != old.dtype}:
                states = [own.to(rounded.get(at, own.dtype)) for at, own in enumerate(call.states)]
                return self._prepare(call._replace(states=states), choice, may_round=False)
            traced.program = traced.program or _program(traced.trace, call, target)
        except StepError as error:
            raise Obstacle(str(error)) from None
        except (Obstacle, UnsupportedError, RecursionError) as error:
            self._known[signature] = Obstacle(str(error))  # so that the loop is not slowed by a rehearsal
            raise Obstacle(str(error)) from None
        return Prepared(call, traced.trace, traced.program, *found)

    def forget_obstacles(self) -> None:
        """The user may have removed them. A step that keeps changing stays as it is."""
        for signature, known in list(self._known.items()):
            if isinstance(known, Obstacle) and str(known) != KEEPS_CHANGING:
                del self._known[signature]


class StepError(Exception):
    """An obstacle to this call alone. The loop will raise it, if it is an error of the step's own."""


def _rehearsed(call: Arguments, known: list[Traced]) -> tuple[Traced, tuple[list[Tensor], list[Assignment]]]:
    """A trace that holds now. A new one joins the known ones."""
    for traced in known[::-1]:
        if found := traced.trace.rehearse(call.subject):
            return traced, found
    if len(known) == MAX_TRACES:
        raise Obstacle(KEEPS_CHANGING)
    try:
        known.append(traced := Traced(trace(call.subject, [own[0] for own in call.inputs], call.states)))
    except Obstacle:
        raise
    except Exception as error:
        raise StepError(f"tracing the step raised {type(error).__name__}: {error}") from None
    if not (found := traced.trace.rehearse(traced.trace.later(call.subject))):
        raise Obstacle("the step does not do the same at every step")
    return traced, found


def _refuse_tensors(call: Arguments) -> None:
    tensors, device = (*call.inputs, *call.states), call.inputs[0].device
    if not call.states or not all(isinstance(own, Tensor) for own in call.states):
        raise Obstacle("the state is not made of tensors")
    if any(
        type(own) not in (Tensor, torch.nn.Parameter) or lacks_memory(own) or own.layout != torch.strided
        for own in tensors
    ):
        raise Obstacle("the kernels read only plain tensors")
    if any(own.device != device for own in tensors):
        raise Obstacle("the inputs and states are on several devices")
    if not call.batch:
        raise Obstacle("the batch is empty")


def _signature(call: Arguments, target: Target) -> Hashable:
    """What a trace and its program hold for, beyond what a rehearsal checks."""
    device, subject = call.inputs[0].device, call.subject
    casts = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    forms = *((own.shape[1:], own.dtype) for own in call.inputs), *((own.shape, own.dtype) for own in call.states)
    modes = torch.is_grad_enabled(), casts, torch.get_default_dtype(), *(own.training for own in subject.modules)
    options = target, call.reverse, call.lengths is None, call.resets is None
    return device, forms, modes, options, subject.input_layout, subject.state_layout


def _program(trace: Trace, call: Arguments, target: Target) -> Program:
    graph = trace.graph
    if not graph.entering:
        raise Obstacle("the step changes no state")
    for old, new in zip(graph.entering, graph.leaving, strict=True):
        require_same_form(old, new)
    graph, backend = with_products_split(graph), target.route.backend
    masked = with_masks(graph, call)
    try:
        core = _on_kernels(graph, masked, call, target)
        return Program(masked if core.reads_masks else graph, core, backend)
    except (Obstacle, UnsupportedError) as obstacle:
        program = Program(masked, stepping := Stepping(masked, call.batch, str(obstacle)), backend)
        if target.choice.name == "auto" and stepping.pays(program, len(trace.lines), call.inputs[0].is_cpu):
            return program
        raise


def _on_kernels(graph: Graph, masked: Graph, call: Arguments, target: Target) -> Core:
    plain, trains, is_automatic = staged(graph, call.batch), torch.is_grad_enabled(), target.choice.name == "auto"
    if layer := as_layer(plain, call.batch, target.route.backend.runs_fed_layers):
        core = Layer(plain, layer, target, call.reverse)
        # A layer that reduces and is not persistent has all its units in one block, which is slower than stages.
        reduces = any(node.reduces for node in schedule(plain.cycle.stages[1].results))  # type: ignore[union-attr]
        if not (is_automatic and reduces and core.schedule(call, trains).forward.plans(1)[0].algorithm == "stepwise"):
            return core
    if target.choice.name == "stepwise":
        raise Obstacle("only a step of one product has a stepwise scan")
    stages = Stages(plain if masked is graph else staged(masked, call.batch), call.batch, target, trains)
    if stages.is_outrun and is_automatic:
        raise Obstacle("its products are so large that the library's are predicted to be faster")
    return stages
