"""Whether the layers of a stack should overlap, and in how many chunks of time. The costs are measured on an H200."""

from collections.abc import Callable, Sequence
from math import sqrt

from ostinato.plan.overheads import input_product_microseconds
from ostinato.plan.problem import Device, Problem

MAX_LAYERS = 8  # a launch picks each layer's tensors from a list
MAX_CHUNKS = 32  # no stack gained from more than 16, and a tape has a limited length
FEWEST_STEPS = 16  # in a chunk; fewer take less time than the round's launches
BACKWARD_WITH_PRODUCTS = 1.2  # over its plans, which leave out the products for dx and the weights
LEAST_GAIN = 1.15  # overlapping costs compilations

# A round is a launch, and a product for each layer that hands a chunk to the next.
ROUND_MICROSECONDS, HANDOVER_MICROSECONDS = 7.0, 4.0
HOST_ROUND_MICROSECONDS = 12.0
HOST_MICROSECONDS = {False: (100.0, 30.0), True: (580.0, 45.0)}  # a pass, and a handover; by whether the call trains


def best_chunks(
    problems: Sequence[Problem],
    alone: Sequence[float],
    stacked: Callable[[], tuple[Problem, float]],
    steps: int,
    trains: bool,
    device: Device,
) -> int:
    """0 if overlapping does not pay. `alone` is each layer's predicted time, and `stacked` gives that of all at once.

    More chunks shorten the ramps at both ends, but each costs a round. The host must keep up, or an eager call
    would be slower than before.
    """
    handovers, share = len(problems) - 1, steps / problems[0].steps  # the problems' length is rounded up
    products = share * sum(input_product_microseconds(problem, device) for problem in problems)
    separate, each_round = share * sum(alone), ROUND_MICROSECONDS + handovers * HANDOVER_MICROSECONDS
    host_pass, host_handover = HOST_MICROSECONDS[trains]
    spare = separate * (BACKWARD_WITH_PRODUCTS if problems[0].backward else 1) - host_pass
    affordable = (spare - handovers * HOST_ROUND_MICROSECONDS) / (HOST_ROUND_MICROSECONDS + handovers * host_handover)
    balanced = sqrt(handovers * share * min(alone) / each_round)
    chunks = min(round(balanced), int(affordable), MAX_CHUNKS, steps // FEWEST_STEPS)
    if chunks < 2 or len(problems) > MAX_LAYERS:
        return 0
    problem, microseconds = stacked()
    scan = share * (microseconds - input_product_microseconds(problem, device))
    overlapped = (chunks + handovers) * (scan / chunks + each_round) + products
    return chunks if LEAST_GAIN * overlapped < separate else 0
