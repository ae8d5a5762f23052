"""Data-parallel training of an accelerated model: one process a GPU, or processes on the CPU where there is none.

torchrun --standalone --nproc-per-node 2 examples/distributed_training.py [--fsdp]
"""

import argparse
import os
import time

import torch
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ostinato

SYMBOLS, HIDDEN, BATCH, LENGTH, DELAY, STEPS = 8, 64, 32, 24, 2, 100


class Echo(nn.Module):
    """Learns to repeat its input a few steps later."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(SYMBOLS, HIDDEN)
        self.lstm = nn.LSTM(HIDDEN, HIDDEN)
        self.head = nn.Linear(HIDDEN, SYMBOLS)

    def forward(self, symbols: Tensor) -> Tensor:
        logits = self.head(self.lstm(self.embedding(symbols))[0])
        return nn.functional.cross_entropy(logits[DELAY:].flatten(0, 1), symbols[:-DELAY].flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fsdp", action="store_true", help="shard the weights instead of replicating them")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, size = distributed.get_rank(), distributed.get_world_size()

    torch.manual_seed(0)
    model = ostinato.accelerate(Echo().to(device))  # before wrapping or sharding
    model = fully_shard(model) if options.fsdp else DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    torch.manual_seed(1 + rank)
    for step in range(1, STEPS + 1):
        loss = model(torch.randint(SYMBOLS, (LENGTH, BATCH), device=device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            total = loss.detach()
            distributed.all_reduce(total)
            if rank == 0:
                print(f"step {step:3}: loss {total.item() / size:.4f} over {size} processes")
    distributed.destroy_process_group()
    time.sleep(0.5)  # FSDP keeps gloo's threads alive, and one that frees a tensor while Python exits aborts


if __name__ == "__main__":
    main()
