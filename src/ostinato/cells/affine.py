"""Expressions that are affine in some of their inputs."""

from collections.abc import Collection

from ostinato.cells.graph import ZERO, Node, Nodes, apply, schedule


def linear_part(outputs: Nodes, variables: Collection[Node]) -> Nodes | None:
    """The outputs without their terms that are free of the variables, or None if they are not affine."""
    linear = {node: node for node in variables}
    for node in schedule(outputs, known=variables):
        varies = [operand in linear for operand in node.operands]
        if not any(varies):
            continue
        match node.operation, varies:
            case ("add" | "sub" | "detach", _):
                linear[node] = apply(node.operation, *(linear.get(operand, ZERO) for operand in node.operands))
            case "where", [False, _, _]:
                linear[node] = apply("where", node.operands[0], *(linear.get(own, ZERO) for own in node.operands[1:]))
            case ("mul", [True, False] | [False, True]) | ("div", [True, False]):
                linear[node] = apply(node.operation, *(linear.get(operand, operand) for operand in node.operands))
            case _:
                return None
    return tuple(linear.get(output, ZERO) for output in outputs)
