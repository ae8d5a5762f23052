"""Split a derivative into slopes, which are free of the incoming gradient, and a short part that is linear in it."""

from typing import NamedTuple

from ostinato.cells.graph import ONE, Node, Nodes, apply, as_mask, as_number, inputs, schedule, substitute


class _Scaled(NamedTuple):
    """A value that depends on the incoming gradient, times a coefficient that does not."""

    base: Node
    coefficient: Node = ONE

    def product(self) -> Node:
        return self.base if self.coefficient is ONE else self.base * self.coefficient


def split(outputs: Nodes, gradients: Nodes) -> tuple[Nodes, Nodes]:
    """The slopes, and ``outputs`` as expressions over ``gradients`` and the input ``slopes`` alone."""
    outputs = _fold_coefficients(outputs, gradients)
    dependent = set(gradients)
    needed: list[Node] = []
    for node in schedule(outputs):
        if dependent.intersection(node.operands):
            dependent.add(node)
            needed += node.operands
    slopes = [node for node in dict.fromkeys((*needed, *outputs)) if node not in dependent and not node.is_constant]
    # Masks travel as 0 or 1, so that every slope has one type.
    stand_ins = {
        slope: as_mask(stand_in) if slope.is_mask else stand_in
        for slope, stand_in in zip(slopes, inputs("slopes", len(slopes)), strict=True)
    }
    return tuple(map(as_number, slopes)), substitute(outputs, stand_ins)


def _fold_coefficients(outputs: Nodes, gradients: Nodes) -> Nodes:
    """Regroup ``(gradient * a) * b`` as ``gradient * (a * b)``, and ``gradient * a + gradient * b`` likewise."""
    scaled = {gradient: _Scaled(gradient) for gradient in gradients}

    def value(node: Node) -> Node:
        return scaled[node].product() if node in scaled else node

    for node in schedule(outputs):
        match node.operation, [scaled.get(operand, operand) for operand in node.operands]:
            case "mul" | "div", [_Scaled() as term, Node() as factor]:
                scaled[node] = _Scaled(term.base, apply(node.operation, term.coefficient, factor))
            case "mul", [Node() as factor, _Scaled() as term]:
                scaled[node] = _Scaled(term.base, term.coefficient * factor)
            case "add" | "sub", [_Scaled() as left, _Scaled() as right] if left.base is right.base:
                scaled[node] = _Scaled(left.base, apply(node.operation, left.coefficient, right.coefficient))
            case _ if any(operand in scaled for operand in node.operands):
                # Selects end up here: as a factor of 0, a mask would let an infinite gradient through as NaN.
                scaled[node] = _Scaled(apply(node.operation, *map(value, node.operands)))
    return tuple(map(value, outputs))
