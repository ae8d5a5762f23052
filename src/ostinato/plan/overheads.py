"""Predicted microseconds of what surrounds a scan."""

from ostinato.plan.problem import Device, Problem

LAUNCH_MICROSECONDS = 3.0  # on the GPU
HOST_LAUNCH_MICROSECONDS, HOST_PRODUCT_MICROSECONDS = 15.0, 25.0  # with their allocations
MULTIPLIES_PER_MICROSECOND = {"half": 2.3e6, "tf32": 1.1e6, "exact": 0.14e6}  # what cuBLAS gets from one processor
BYTES_PER_MICROSECOND = 2.8e6

# Input products beyond this size count as slower than they are, so that a scan which never stores them is preferred.
# That is for inference: training's record has room for them anyway.
COMFORTABLE_BYTES = 512e6
MICROSECONDS_PER_EXTRA_BYTE = 2e-6


def library_microseconds(problem: Problem, device: Device, rows: int, results: int, depth: int) -> float:
    """One product by cuBLAS for each direction."""
    arithmetic = rows * results * depth / (device.processors * MULTIPLIES_PER_MICROSECOND[problem.precision])
    # Narrow products are bound by their number of tiles: 165,000 x 24 x 8 took 23 microseconds.
    arithmetic = max(arithmetic, rows * 1.3e-4)
    moved = (rows * results + (rows + results) * depth) * problem.element_bytes
    return problem.directions * (LAUNCH_MICROSECONDS + max(arithmetic, moved / BYTES_PER_MICROSECOND))


def input_product_microseconds(problem: Problem, device: Device) -> float:
    """The library product that a forward scan needs unless it fuses it."""
    if problem.backward:
        return 0.0
    rows, results = problem.steps * problem.batch, problem.gates * problem.hidden_size
    size = problem.directions * rows * results * problem.element_bytes
    crowding = 0.0 if problem.saves else max(0.0, size - COMFORTABLE_BYTES) * MICROSECONDS_PER_EXTRA_BYTE
    return library_microseconds(problem, device, rows, results, problem.input_size) + crowding


def with_host(problem: Problem, microseconds: float, launches: int, fuses_input: bool) -> float:
    """The mean of a persistent scan's time when replayed and when eager, where the host may be the slower."""
    products = 0 if problem.backward or fuses_input else problem.directions
    host = launches * HOST_LAUNCH_MICROSECONDS + products * HOST_PRODUCT_MICROSECONDS
    return (microseconds + max(microseconds, host)) / 2
