"""Refusing a job that is too large, before it allocates."""

import os
from decimal import Decimal
from typing import Any

import torch

from ostinato import phases
from ostinato.cli.driver.flags import Job
from ostinato.cli.driver.verification import part_count
from ostinato.cli.usage import UsageError
from ostinato.spec.sequences import MAX_ROWS

BYTES_PER_LENGTH = 24  # an int64, and the copies made while it is checked
VAST_BATCH = 2**20  # whose lengths are too costly to build for a job that cannot fit


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def free_bytes(gpu: torch.device) -> int:
    return torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)


def require_room(job: Job, where: torch.device) -> None:
    description, network, itemsize = job.description, job.description.network, job.dtype.itemsize
    grid, slots, gates = job.steps * job.batch, network.num_layers * network.directions, network.cell.gates
    # In elements. Closed forms, since even a list of the layers may be too large.
    inputs = network.layer_input_size(0) + (network.num_layers - 1) * network.output_size
    weights = gates * network.hidden_size * (network.directions * inputs + slots * (network.hidden_size + 2))
    states = slots * job.batch * sum(network.state_sizes)
    row = network.input_size + network.output_size * job.runs_backward
    arguments = weights + states * (1 + job.runs_backward) + job.rows * row
    # The oracle keeps about 2 * gates + 3 values for each unit and step, and works on one layer's gates at a time.
    tape = grid * network.hidden_size * (slots * (2 * gates + 3) + 3 * gates)
    padding = (grid - job.rows) * row  # which the oracle adds to packed data
    oracle = 8 * (tape + 3 * (arguments + padding) + weights * part_count(job.batch)) if job.verifies else 0
    host = 2 * itemsize * arguments + BYTES_PER_LENGTH * job.batch + oracle  # arguments are drawn, and then converted

    def require(device_bytes: int) -> None:
        on_gpu = where.type == "cuda"
        needs = [("host", host + device_bytes * (not on_gpu), host_bytes())]
        for place, needed, available in needs + ([("GPU", device_bytes, free_bytes(where))] if on_gpu else []):
            if needed > available:
                advice = " or verify nothing with -V 0" if place == "host" and needed - oracle <= available else ""
                raise UsageError(
                    f"the problem needs at least {Decimal(needed) / 2**30:.3g} GiB of {place} memory, and there are "
                    f"{available / 2**30:.3g} GiB: reduce -n, -k, -W, -H or -l{advice}"
                )

    require(0)
    if grid > MAX_ROWS:
        raise UsageError(f"-n times -k is {grid}, and the limit is {MAX_ROWS}")
    placed = itemsize * arguments
    # A rehearsal needs the lengths and compiles the kernels, so what the saved gates alone rule out is refused first.
    require(placed + itemsize * job.rows * network.hidden_size * slots * gates * job.training)

    def rehearse(**options: Any) -> None:
        options |= {"dtype": job.dtype, "device": where, "training": job.training}
        needed = phases.bytes_needed(description, job.steps, job.batch, **options)
        require(placed + (needed.peak if job.runs_backward else needed.forward))

    if job.batch > VAST_BATCH and job.rows == grid:
        rehearse()
    rehearse(layout=job.layout, lengths=job.lengths())
