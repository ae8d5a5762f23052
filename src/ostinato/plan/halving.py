"""What a float32 layer gains by making its backward products in scaled float16."""

from ostinato.plan.overheads import BYTES_PER_MICROSECOND, LAUNCH_MICROSECONDS
from ostinato.plan.problem import Device, Problem

MAX_HALVED_ROW = 16384  # gate gradients, padded to powers of two: a block holds them in registers
# For each processor. cuBLAS has no wgmma kernel for a TF32 weight gradient.
WEIGHT_SAVING, INPUT_SAVING = 7.5e-7, 3.5e-7  # microseconds a multiply
LAUNCHES = 12  # more than in TF32, for each direction
LEAST_GAIN_MICROSECONDS = 100.0  # for what those cost the host


def can_halve(problem: Problem, device: Device) -> bool:
    return problem.precision == "tf32" and device.backend != "hip" and problem.padded_gate_size <= MAX_HALVED_ROW


def halving_gain(problem: Problem, device: Device, rows: int, input_size: int) -> float:
    """In microseconds, given gate gradients that are halved already."""
    gates, operands = problem.gates * problem.hidden_size, input_size + (problem.proj_size or problem.hidden_size)
    saved = rows * gates * (operands * WEIGHT_SAVING + input_size * INPUT_SAVING) / device.processors
    # Halving reads a factor twice and writes it once, and a result is read and written again to be unscaled.
    moved = 10 * (rows * operands + gates * input_size) + 8 * (rows * input_size + gates * operands)
    return problem.directions * (saved - moved / BYTES_PER_MICROSECOND - LAUNCHES * LAUNCH_MICROSECONDS)


def repays_halving(problem: Problem, device: Device, rows: int) -> bool:
    """Whether a pass that halves the gate gradients is worth its time."""
    cost = 6 * problem.directions * rows * problem.gates * problem.hidden_size / BYTES_PER_MICROSECOND
    gain = halving_gain(problem, device, rows, problem.input_size) - cost
    return can_halve(problem, device) and problem.input_size > 0 and gain > LEAST_GAIN_MICROSECONDS
