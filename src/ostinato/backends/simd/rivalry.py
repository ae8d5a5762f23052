"""The calls that PyTorch's operator runs faster than the CPU kernels do."""

import torch

from ostinato.backends.simd.cpu import Cpu
from ostinato.spec.network import Network

# In multiplications. PyTorch's bfloat16 products repay its overheads from about these sizes on.
FUSED_CALL, UNFUSED_STEP = 2**24, 2**22
MOST_MEMORY_BOUND_ROWS = 4
SMALL_TRAINING_STEP, SMALL_16_BIT_TRAINING_STEP = 2**20, 2**16
FEWEST_UNITS, WIDE_BATCH = 4, 1024


def native_advantage(
    network: Network, dtype: torch.dtype, steps: int, batch: int, trains: bool, is_cell: bool, cpu: Cpu
) -> str:
    depth = network.state_sizes[0] + network.input_size
    step = batch * network.cell.gates * network.hidden_size * depth
    # With one layer there is no dropout, whose masks must not depend on whether a call trains.
    is_small = step < (SMALL_TRAINING_STEP if dtype.itemsize > 2 else SMALL_16_BIT_TRAINING_STEP)
    if trains and steps == network.num_layers == network.cell.gates == 1 and is_small:
        return "autograd costs PyTorch less for one small step of a plain RNN"
    if network.hidden_size < FEWEST_UNITS and batch >= WIDE_BATCH and dtype != torch.float16:
        return "so few units leave most lanes of a vector idle, and PyTorch fills them from the batch"
    if dtype != torch.bfloat16 or not cpu.multiplies_bfloat16:
        return ""
    if network.cell.name == "lstm" and not (network.proj_size or is_cell):  # oneDNN fuses these
        is_faster = steps * step > FUSED_CALL and (batch > 1 or network.input_size > network.hidden_size)
    else:
        is_faster = step > UNFUSED_STEP and batch > MOST_MEMORY_BOUND_ROWS
    return "PyTorch multiplies in bfloat16 on this CPU, and the kernels in float32" if is_faster else ""
