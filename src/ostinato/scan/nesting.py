"""A step may return its state as a list for a tuple, or with a dict's keys in another order."""

from collections import OrderedDict
from typing import Any

from ostinato.compat.internals import tree_flatten


def nested_like(tree: Any, model: Any) -> Any:
    """In the model's containers and order, as far as the two agree."""
    if type(model) in (dict, OrderedDict) and isinstance(tree, dict) and tree.keys() == model.keys():
        return type(model)((key, nested_like(tree[key], own)) for key, own in model.items())
    if isinstance(model, tuple | list) and isinstance(tree, tuple | list) and len(tree) == len(model):
        return getattr(model, "_make", type(model))([*map(nested_like, tree, model)])
    return tree


def skeleton(layout: Any) -> Any:
    return layout.unflatten([0] * layout.num_leaves)


def leaves_in(layout: Any, tree: Any) -> list[Any] | None:
    """In the layout's order, or None if the tree does not fit it."""
    leaves, own = tree_flatten(tree)
    if own != layout:
        leaves, own = tree_flatten(nested_like(tree, skeleton(layout)))
    return leaves if own == layout else None
