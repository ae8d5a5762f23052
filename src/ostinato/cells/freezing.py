"""A user's cell as text that holds all that it computes, constants included.

The text is the cell's identity. A layer keeps it in place of the function, so it can be pickled, passed to an
operator in a compiled graph, and run in a process that never saw the function.
"""

import json
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ostinato.cells.definition import Cell, Tensors
from ostinato.cells.graph import Node, Program, apply, as_node
from ostinato.cells.operations import UnsupportedOperation, clamp
from ostinato.cells.recording import record_step

VERSION = 2  # of all that is stored as text
FIELDS = ("name", "gates", "states", "output", "kept_state", "masks")


def require_known_version(data: dict[str, Any]) -> dict[str, Any]:
    """The data without its version."""
    if (version := data.pop("version")) > VERSION:
        raise ValueError(f"this was stored in format {version}, by a later release of ostinato: upgrade it")
    return data


def _parameters(cell: Cell) -> dict[str, int]:
    return {"x": cell.inputs, "r": cell.gates, "state": cell.states, "vectors": len(cell.vectors)}


@dataclass(frozen=True)
class _Replay:
    text: str = field(repr=False)
    program: Program = field(compare=False, repr=False)

    def __call__(self, x: Tensors, r: Tensors, state: Tensors, /, **vectors: Tensor) -> Tensors:
        return self.program(x, r, state, torch.broadcast_tensors(x[0], *vectors.values())[1:])

    def __reduce__(self) -> tuple[object, ...]:
        return _replay_of, (self.text,)  # a copy of a node would not be the one object for its expression


def _replay_of(text: str) -> Any:
    return thaw(text).function


def freeze(cell: Cell, width: int, dtype: torch.dtype = torch.float32) -> str:
    """Run the function now, for a hidden size and a layer's dtype. This is where an unsupported cell is refused."""
    # The function may ask `finfo` about its arguments, as `rms_norm` does, so they have the dtype that it computes in.
    computed = torch.promote_types(dtype, torch.float32)
    new_state, with_more_rows = (record_step(cell, (rows, width), computed) for rows in (2, 3))
    if new_state != with_more_rows:
        raise UnsupportedOperation(f"cell {cell.name!r} depends on the batch size, or changes from call to call")
    program = Program(_parameters(cell), new_state)
    place = {node: index for index, node in enumerate(program.inputs + program.body)}
    body = [
        [node.operation, *map(place.get, node.operands)] if node.operands else node.payload for node in program.body
    ]
    data = {name: getattr(cell, name) for name in FIELDS} | {
        "width": width if program.rounds else 0,
        "vectors": dict(zip(cell.vectors, cell.vector_starts, strict=True)),
        "body": body,
        "results": [place[node] for node in new_state],
    }
    return json.dumps({"version": VERSION, **data})


def _stored(operation: str, *operands: Node) -> Node:
    """Release 0.1.0 stored clamps, also within `elu` and `softplus`, and meant a slope of 1 at the bound."""
    if operation == "clamp_max":
        return clamp(operands[0], max=operands[1])
    return clamp(*operands) if operation == "clamp_min" else apply(operation, *operands)


@cache
def thaw(text: str) -> Cell:
    if text.startswith("{"):
        data = require_known_version(json.loads(text))
    else:  # version 1: a list, in hexadecimal
        names = ("name", "gates", "states", "width", "vectors", "body", "results")
        data = dict(zip(names, json.loads(bytes.fromhex(text)), strict=True))
    starts, known = data["vectors"], {name: data[name] for name in FIELDS if name in data}
    cell = Cell(function=_replay_of, vectors=tuple(starts), vector_starts=tuple(starts.values()), **known)
    nodes = Program(_parameters(cell)).inputs
    for line in data["body"]:
        nodes.append(_stored(line[0], *(nodes[at] for at in line[1:])) if isinstance(line, list) else as_node(line))
    function = _Replay(text, Program(_parameters(cell), tuple(nodes[at] for at in data["results"])))
    return replace(cell, function=function, width=data["width"] or cell.width)
