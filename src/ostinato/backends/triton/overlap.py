"""Whether the layers of a stack should overlap, and in how many chunks of time."""

from collections.abc import Callable, Sequence
from math import sqrt

from ostinato.backends.interface import Plan
from ostinato.backends.problem import Problem
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.overheads import input_product_microseconds

MAX_LAYERS = 8  # a launch picks each layer's tensors from a list
MAX_CHUNKS = 32  # no stack gained from more than 16, and a replay has a limited length
FEWEST_STEPS = 16  # in a chunk; fewer take less time than the round's launches
BACKWARD_WITH_PRODUCTS = 1.2  # over its plans, which leave out the products for dx and the weights
LEAST_GAIN = 1.15  # overlapping costs compilations

Planned = tuple[Problem, Plan]


def best_chunks(
    alone: Sequence[Planned], stacked: Callable[[], Planned], steps: int, trains: bool, device: Device
) -> int:
    """0 if overlapping does not pay. `alone` is each layer's plan, and `stacked` gives that of all at once.

    More chunks shorten the ramps at both ends, but each costs a round. The host must keep up, or an eager call
    would be slower than before.
    """
    problems, times = [problem for problem, _ in alone], [plan.microseconds for _, plan in alone]
    costs, host, mode = device.costs.overlap, device.costs.host, "training" if trains else "inference"
    handovers, share = len(problems) - 1, steps / problems[0].steps  # the problems' length is rounded up
    products = share * sum(input_product_microseconds(problem, device) for problem in problems)
    separate, each_round = share * sum(times), costs.round + handovers * costs.handover
    host_pass, host_handover = host[f"{mode}_pass"], host[f"{mode}_handover"]
    spare = separate * (BACKWARD_WITH_PRODUCTS if problems[0].backward else 1) - host_pass
    affordable = (spare - handovers * host.round) / (host.round + handovers * host_handover)
    balanced = sqrt(handovers * share * min(times) / each_round)
    chunks = min(round(balanced), int(affordable), MAX_CHUNKS, steps // FEWEST_STEPS)
    if chunks < 2 or len(problems) > MAX_LAYERS:
        return 0
    problem, plan = stacked()
    scan = share * (plan.microseconds - input_product_microseconds(problem, device))
    overlapped = (chunks + handovers) * (scan / chunks + each_round) + products
    return chunks if LEAST_GAIN * overlapped < separate else 0
