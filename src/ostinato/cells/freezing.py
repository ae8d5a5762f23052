"""A user's cell as text that holds all that it computes, constants included.

The text is the cell's identity. A layer keeps it in place of the function, so it can be pickled, passed to an
operator in a compiled graph, and run in a process that never saw the function.
"""

import json
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch import Tensor

from ostinato.cells.definition import Cell, Tensors
from ostinato.cells.graph import Node, Program, apply, as_node
from ostinato.cells.operations import UnsupportedOperation, clamp
from ostinato.cells.recording import record_step


def _parameters(gates: int, states: int, vectors: int) -> dict[str, int]:
    return {"x": gates, "r": gates, "state": states, "vectors": vectors}


@dataclass(frozen=True)
class _Replay:
    text: str = field(repr=False)
    program: Program = field(compare=False, repr=False)

    def __call__(self, x: Tensors, r: Tensors, state: Tensors, /, **vectors: Tensor) -> Tensors:
        return self.program(x, r, state, torch.broadcast_tensors(x[0], *vectors.values())[1:])

    def __reduce__(self) -> tuple[object, ...]:
        return _replay_of, (self.text,)  # a copy of a node would not be the one object for its expression


def _replay_of(text: str) -> object:
    return thaw(text).function


def freeze(cell: Cell, width: int, dtype: torch.dtype = torch.float32) -> str:
    """Run the function now, for a hidden size and a layer's dtype. This is where an unsupported cell is refused."""
    # The function may ask `finfo` about its arguments, as `rms_norm` does, so they have the dtype that it computes in.
    computed = torch.promote_types(dtype, torch.float32)
    new_state, with_more_rows = (record_step(cell, (rows, width), computed) for rows in (2, 3))
    if new_state != with_more_rows:
        raise UnsupportedOperation(f"cell {cell.name!r} depends on the batch size, or changes from call to call")
    program = Program(_parameters(cell.gates, cell.states, len(cell.vectors)), new_state)
    place = {node: index for index, node in enumerate(program.inputs + program.body)}
    body = [
        [node.operation, *map(place.get, node.operands)] if node.operands else node.payload for node in program.body
    ]
    sizes = [cell.gates, cell.states, width if program.rounds else 0]
    starts = dict(zip(cell.vectors, cell.vector_starts, strict=True))
    # In hexadecimal, which no graph format needs to escape.
    return json.dumps([cell.name, *sizes, starts, body, [place[node] for node in new_state]]).encode().hex()


def _stored(operation: str, *operands: Node) -> Node:
    """Release 0.1.0 stored clamps, also within `elu` and `softplus`, and meant a slope of 1 at the bound."""
    if operation == "clamp_max":
        return clamp(operands[0], max=operands[1])
    return clamp(*operands) if operation == "clamp_min" else apply(operation, *operands)


@cache
def thaw(text: str) -> Cell:
    name, gates, states, width, starts, body, results = json.loads(bytes.fromhex(text))
    parameters = _parameters(gates, states, len(starts))
    nodes = Program(parameters).inputs
    for line in body:
        nodes.append(_stored(line[0], *(nodes[at] for at in line[1:])) if isinstance(line, list) else as_node(line))
    function = _Replay(text, Program(parameters, tuple(nodes[at] for at in results)))
    cell = Cell(name, gates, states, function, tuple(starts), tuple(starts.values()))
    return replace(cell, width=width) if width else cell
