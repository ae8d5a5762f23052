"""Turn a cell into a step and a derivative over pre-activation slots."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property

from ostinato.cells.definition import Cell
from ostinato.cells.derivative import split
from ostinato.cells.graph import ZERO, Node, Nodes, Program, inputs, schedule, substitute
from ostinato.cells.recording import record


@dataclass(frozen=True, eq=False)
class TracedCell:
    """A cell as three functions over tuples of same-shaped tensors.

    ``pre`` holds ``slots`` pre-activations. Slot ``k < gates`` is ``x[k] + r[k]`` if the cell reads only that sum,
    and otherwise ``x[k]``. The cell's mask follows, if it has one, and then the ``r[k]`` of those other gates.
    After the slots, ``pre`` holds the cell's vectors, which forward does not save.
    """

    slots: int
    # The slot that holds r[k], for each gate k.
    recurrent_slots: tuple[int, ...]
    # Whether the cell reads state[0] itself, and not only through the recurrent products.
    reads_output: bool
    # (pre, state) -> new_state
    step: Program
    # (pre, state) -> everything in the derivative that is free of the incoming gradient
    slopes: Program
    # (slopes, state_gradients) -> (pre_gradients, previous_state_gradients); a structural zero is the float 0.0
    pullback: Program

    @cached_property
    def statistics(self) -> Nodes:
        """The step's reductions that the slopes need too. The kernels save them, which spares backward their rounds."""
        return tuple(node for node in self.slopes.body if node.reduces and node in self.step.body)

    @cached_property
    def reduced_words(self) -> int:
        """The most values that one round of reductions makes. A variance needs its operand's sum too."""
        rounds = (nodes for program in (self.step, self.slopes, self.pullback) for nodes in program.rounds)
        return max((sum(map(len, reduced_operands(nodes))) for nodes in rounds), default=0)


def reduced_operands(reductions: Nodes) -> tuple[Nodes, Nodes]:
    """The operands of a round, and the first of those, whose variance is wanted beside their sum."""
    varied = tuple(node.operands[0] for node in reductions if node.operation == "variance")
    return tuple(dict.fromkeys((*varied, *(node.operands[0] for node in reductions)))), varied


@cache
def trace(cell: Cell) -> TracedCell:
    recording = record(cell)
    x, r, vectors = inputs("x", cell.inputs), inputs("r", cell.gates), inputs("vectors", len(cell.vectors))
    unmerged = [k for k in range(cell.gates) if not only_summed(x[k], r[k], recording.new_state)]
    slots = cell.inputs + len(unmerged)
    pre = inputs("pre", slots + len(vectors))
    # A merged gate's sum arrives in place of x[k], which leaves nothing for r[k] to add.
    to_slots = dict.fromkeys(r, ZERO) | dict(zip((*x, *(r[k] for k in unmerged), *vectors), pre, strict=True))

    new_state = substitute(recording.new_state, to_slots)
    pre_gradients = (*recording.x_gradients, *(recording.r_gradients[k] for k in unmerged), *recording.vector_gradients)
    gradients = substitute((*pre_gradients, *recording.previous_state_gradients), to_slots)
    slopes, gradients = split(gradients, inputs("state_gradients", cell.states))

    parameters = {"pre": len(pre), "state": cell.states}
    linear_parameters = {"slopes": len(slopes), "state_gradients": cell.states}
    return TracedCell(
        slots=slots,
        recurrent_slots=tuple(cell.inputs + unmerged.index(k) if k in unmerged else k for k in range(cell.gates)),
        reads_output=inputs("state", 1)[0] in schedule(new_state),
        step=Program(parameters, new_state),
        slopes=Program(parameters, slopes),
        pullback=Program(linear_parameters, gradients[: len(pre)], gradients[len(pre) :]),
    )


def only_summed(first: Node, second: Node, outputs: Nodes) -> bool:
    """Whether two nodes reach one sum through plain adds, with nothing else reading them on the way."""
    users = defaultdict(list)
    for node in schedule(outputs):
        for operand in node.operands:
            users[operand].append(node)

    def outermost_sum(node: Node) -> Node:
        while node not in outputs and [user.operation for user in users[node]] == ["add"]:
            (node,) = users[node]
        return node

    return outermost_sum(first) is outermost_sum(second)
