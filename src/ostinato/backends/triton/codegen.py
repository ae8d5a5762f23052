"""Generate Triton functions from a traced cell."""

import hashlib
import inspect
import linecache
import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy
import triton
import triton.language as tl

from ostinato.backends.triton.language import device_math
from ostinato.cells.definition import Cell
from ostinato.cells.graph import ONE, Node, Program, inputs, substitute
from ostinato.cells.tracing import reduced_operands, trace
from ostinato.spec.cycle import Pointwise

_MAXIMUM = "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)"
_MINIMUM = "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)"

# For each primitive but the sums of a round, a format string over its operands and the `{math}` mode.
EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} * device_math.reciprocal({1}, {math})",
    "abs": "tl.abs({0})",
    "exp": "device_math.exp({0}, {math})",
    "log": "tl.log({0})",
    "expm1": "device_math.expm1({0}, {math})",
    "log1p": "device_math.log1p({0}, {math})",
    "erf": "tl.erf({0})",
    "sqrt": "tl.sqrt({0})",
    "sin": "tl.sin({0})",
    "cos": "tl.cos({0})",
    "floor": "tl.floor({0})",
    "sigmoid": "device_math.sigmoid({0}, {math})",
    "tanh": "device_math.tanh({0}, {math})",
    "maximum": _MAXIMUM,
    "minimum": _MINIMUM,
    "relu": _MAXIMUM.format("{0}", 0.0),
    "detach": "{0}",
    "surrogate": "{0}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "not": "~{0}",
    "where": "tl.where({0}, {1}, {2})",
    "peak": "STAGE.peak({0}, across)",
}


@dataclass(frozen=True, eq=False, repr=False)
class LoweredCell:
    """A ``TracedCell`` as ``triton.jit`` functions over float32 tensors, callable from Triton and Gluon kernels.

    ``step`` returns the statistics after the states, and ``slopes`` takes them as a third argument. Both then take the
    ``MATH`` mode of ``device_math``. For a cell that reduces across the units, all three also take the scan's
    ``across`` and ``STAGE``, and call ``STAGE.reduce``.
    """

    gates: int
    states: int
    slots: int
    recurrent_slots: tuple[int, ...]
    reads_output: bool
    inputs: int
    vectors: int
    statistics: int
    output: int
    kept_state: int
    forward_rounds: int  # of reductions in a step
    backward_rounds: int
    digest: str
    step: Any
    slopes: Any
    pullback: Any

    def __repr__(self) -> str:
        # Triton's disk cache knows a constexpr argument only by its repr.
        return f"LoweredCell_{self.digest}"


@cache
def lower(cell: Cell) -> LoweredCell:
    traced = trace(cell)
    step = Program(traced.step.parameters, traced.step.results[0] + traced.statistics)
    saved = len(traced.statistics)
    stand_ins = dict(zip(traced.statistics, inputs("statistics", saved), strict=True))
    slopes = Program(traced.slopes.parameters | {"statistics": saved}, substitute(traced.slopes.results[0], stand_ins))
    definitions = {
        "step": _definition(step, takes_math=True),
        "slopes": _definition(slopes, takes_math=True),
        "pullback": _definition(traced.pullback, takes_math=False, first_round=len(slopes.rounds)),
    }
    rounds = len(step.rounds), len(slopes.rounds) + len(traced.pullback.rounds)
    extras = (cell.inputs, len(cell.vectors), saved, cell.output, cell.kept_state, *rounds)
    layout = (cell.gates, cell.states, traced.slots, traced.recurrent_slots, traced.reads_output, *extras)
    digest = hashlib.sha256(repr((layout, definitions, inspect.getsource(device_math))).encode()).hexdigest()[:16]
    # Triton takes two functions with one name for the same function.
    functions = {name: _jit(f"{name}_{digest}", definition) for name, definition in definitions.items()}
    return LoweredCell(*layout, digest, **functions)


@cache
def lower_stage(stage: Pointwise) -> Any:
    """A jit function like a cell's ``step``, from a cycle's reads to its writes. Its name has its digest."""
    definition = _definition(stage.program, takes_math=True)
    return _jit(f"stage_{hashlib.sha256(definition.encode()).hexdigest()[:16]}", definition)


def _definition(program: Program, takes_math: bool, first_round: int = 0) -> str:
    """A function's source, from its parameter list on."""
    parameters = [*program.parameters, "MATH: tl.constexpr"] if takes_math else program.parameters
    lines = [f"({', '.join(parameters)}, across=None, STAGE: tl.constexpr = None):"]
    text = {node: node.payload for node in program.inputs}
    sums = [tuple(node for node in nodes if node.operation != "peak") for nodes in program.rounds]
    rounds = {nodes[0]: (number, nodes) for number, nodes in enumerate(sums, first_round) if nodes}
    for node in program.body:
        if node in rounds:
            number, reductions = rounds[node]
            summed, varied = reduced_operands(reductions)
            values = "".join(f"{text[operand]}, " for operand in summed)
            lines.append(f"    round{number} = STAGE.reduce(({values}), {len(varied)}, across, {number}, STAGE)")
            for each in reductions:
                place = summed.index(each.operands[0]) + len(summed) * (each.operation == "variance")
                text[each] = f"round{number}[{place}]"
        if node in text:
            continue
        if node.is_constant:
            text[node] = _literal(node.payload)
            continue
        expression = _expression(node, text, "MATH" if takes_math else '"portable"')
        text[node] = f"v{len(lines)}"
        lines.append(f"    {text[node]} = {expression}")
    results = ("(" + "".join(f"{text[node]}, " for node in result).rstrip() + ")" for result in program.results)
    return "\n".join([*lines, f"    return {', '.join(results)}\n"])


def _expression(node: Node, text: dict[Node, str], math_mode: str) -> str:
    first, last = node.operands[0], node.operands[-1]
    if node.operation == "div" and last.operation == "sqrt":  # one slow instruction for two, in every normalisation
        return f"{text[first]} * tl.rsqrt({text[last.operands[0]]})"
    if node.operation == "sub" and first is ONE:  # as they stand, these two would cancel where a gate saturates
        if last.operation == "sigmoid":
            return f"device_math.sigmoid_complement({text[last.operands[0]]}, {math_mode})"
        if last.operation == "mul" and (factor := last.operands[0]) is last.operands[1] and factor.operation == "tanh":
            return f"device_math.tanh_slope({text[factor.operands[0]]}, {math_mode})"
    return EXPRESSIONS[node.operation].format(*(text[operand] for operand in node.operands), math=math_mode)


def _literal(value: float) -> str:
    if not math.isfinite(value):
        return f'float("{value}")'
    limits = numpy.finfo(numpy.float32)
    if value and not float(limits.tiny) <= abs(value) <= float(limits.max):
        # Triton would type this literal, and all that follows from it, as float64.
        return f"tl.cast({value!r}, tl.float32)"
    return repr(value)


def _jit(name: str, definition: str) -> Any:
    source, filename = f"def {name}{definition}", f"<ostinato {name}>"
    # Triton reads source through `inspect`. An entry with no modification time is never checked against the disk.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = {"__name__": __name__, "tl": tl, "device_math": device_math}
    exec(compile(source, filename, "exec"), namespace)
    return triton.jit(namespace[name])
