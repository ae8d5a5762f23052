"""Networks and options as versioned JSON, for exported programs and pickles. Every earlier version still loads."""

import json
from ast import literal_eval
from dataclasses import fields
from functools import cache
from typing import Any

import torch

from ostinato.cells.freezing import VERSION, freeze, require_known_version, thaw
from ostinato.spec.network import CELLS, Network
from ostinato.spec.options import network_for, own_options
from ostinato.spec.step import Mask, Product, Step

MODES = {cell: mode for mode, cell in CELLS.items()}
# Version 1 kept the repr of a tuple of these arguments, and modules kept the last four as `_variation`.
_VERSION_1_OPTIONS = ("skip_input", "cell_clip", "clamp_nan", "reverse", "heads", "recurrent_dropout", "zoneout")


@cache
def network_text(network: Network) -> str:
    step = network.step
    data = {
        "cell": MODES.get(step.cell) or json.loads(freeze(step.cell, step.width, torch.float64)),
        "width": step.width,
        "products": [product._asdict() for product in step.products],
        "inputs": [mask._asdict() for mask in step.inputs],
    }
    stack = {field.name: getattr(network, field.name) for field in fields(network)}
    return json.dumps({"version": VERSION, **stack, "step": data})


@cache
def network_from(text: str) -> Network:
    if text.startswith("("):
        arguments = literal_eval(text.replace("inf", "1e999"))
        options = own_options(dict(zip(_VERSION_1_OPTIONS, arguments[7:], strict=False)))
        return network_for(*arguments[:7], *arguments[14:], **options).dense  # its weights were expanded in the graph
    stack = require_known_version(json.loads(text))
    data = stack.pop("step")
    cell = CELLS[data["cell"]] if isinstance(data["cell"], str) else thaw(json.dumps(data["cell"]))
    products, masks = (Product(**own) for own in data["products"]), (Mask(**own) for own in data["inputs"])
    return Network(Step(cell, data["width"], tuple(products), tuple(masks)), **stack)


def options_text(given: dict[str, Any]) -> str:
    return json.dumps({"version": VERSION, **own_options(given)})


@cache
def options_from(text: str) -> dict[str, Any]:
    return own_options(require_known_version(json.loads(text)))


@cache
def network_with(options: str, *arguments: Any) -> Network:
    """`network_for`, with the options as a module keeps them."""
    return network_for(*arguments, **options_from(options))


NO_OPTIONS = options_text({})


def migrate_module(state: dict[str, Any]) -> None:
    """Bring a pickled module's attributes to this version, in place."""
    found = {name: state.pop(name) for name in _VERSION_1_OPTIONS[:3] if name in state}
    found |= zip(_VERSION_1_OPTIONS[3:], state.pop("_variation", ()), strict=False)
    if found:
        state["_options"] = options_text(found)
    if "_state_count" in state and "_cell" not in state:  # a `Recurrent`, whose cell stood in `mode`
        state["_cell"], state["mode"] = state["mode"], "CELL"
    if "_options" in state:
        options_from(state["_options"])  # refuses a later version at once
