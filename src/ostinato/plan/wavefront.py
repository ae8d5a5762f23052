"""Whether the layers of a stack should overlap, and in how many chunks of time."""

from collections.abc import Sequence
from math import sqrt

from ostinato.plan.overheads import input_product_microseconds
from ostinato.plan.problem import Device, Problem

MAX_LAYERS = 8  # a launch picks each layer's tensors from a list
MAX_CHUNKS = 32
FEWEST_STEPS = 16  # in a chunk
ROUND_MICROSECONDS = 12.0  # a launch, and loading the weights
HANDOVER_MICROSECONDS = 8.0  # the product that takes a chunk from one layer to the next
LEAST_GAIN = 1.2  # overlapping costs compilations and host time


def best_chunks(problem: Problem, microseconds: Sequence[float]) -> int:
    """Given each layer's time by itself. More chunks shorten the ramps at both ends, but each costs a round.

    Below 2 there is no gain.
    """
    handovers = len(microseconds) - 1
    if len(microseconds) > MAX_LAYERS:
        return 0
    balanced = sqrt(handovers * min(microseconds) / (ROUND_MICROSECONDS + handovers * HANDOVER_MICROSECONDS))
    return min(round(balanced), MAX_CHUNKS, problem.steps // FEWEST_STEPS)


def is_faster_overlapped(
    problems: Sequence[Problem], microseconds: Sequence[float], chunks: int, round_microseconds: float, device: Device
) -> bool:
    """`round_microseconds` is the time of all layers' scans over one chunk."""
    handovers = len(problems) - 1
    products = sum(input_product_microseconds(problem, device) for problem in problems)
    # A forward plan's time includes launching its input products.
    each_round = round_microseconds + problems[0].backward * handovers * HANDOVER_MICROSECONDS
    return LEAST_GAIN * ((chunks + handovers) * each_round + products) < sum(microseconds)
