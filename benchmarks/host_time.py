"""Print the microseconds that the host spends on a call, without waiting for the device, by the kind of call."""

import statistics
import time
from itertools import cycle
from typing import Any

import torch
from torch.nn.utils.rnn import pack_padded_sequence

import ostinato
from job_models import texts
from measuring import DEVICE, OURS, print_table, wait

KINDS = ("Dense, repeated", "Dense, new lengths", "Packed, new lengths", "Dense, with dropout")


def inputs_of(kind: str, scale: int, count: int) -> list[Any]:
    batches = [texts(32, scale, seed if "new" in kind else 0)[:2] for seed in range(count)]
    padded = [(torch.randn(*words.shape, 128 // scale, device=DEVICE), lengths) for words, lengths in batches]
    return [pack_padded_sequence(x, lengths, enforce_sorted=False) if "Packed" in kind else x for x, lengths in padded]


def host_seconds(module: ostinato.LSTM, x: Any, trains: bool) -> float:
    module.zero_grad()
    wait()
    start = time.perf_counter()
    with torch.set_grad_enabled(trains):
        y = module(x)[0]
    if trains:
        (y if isinstance(y, torch.Tensor) else y.data).sum().backward()
    return time.perf_counter() - start


def medians(trains: bool, scale: int, count: int) -> list[float]:
    """The kinds take turns. The first half of the calls warms up."""
    options = [{"dropout": 0.3 * ("dropout" in kind), "bidirectional": True, "device": DEVICE} for kind in KINDS]
    modules = [ostinato.LSTM(128 // scale, 256 // scale, 2, **own) for own in options]
    inputs = [cycle(inputs_of(kind, scale, count)) for kind in KINDS]
    with ostinato.algorithm(OURS):
        turns = [
            [host_seconds(module, next(own), trains) for module, own in zip(modules, inputs, strict=True)]
            for _ in range(count)
        ]
    return [statistics.median(times) * 1e6 for times in zip(*turns[count // 2 :], strict=True)]


def main(scale: int = 1, count: int = 400) -> None:
    passes = [medians(trains, scale, count) for trains in (False, True)]
    rows = (
        [kind, *(text for own in passes for text in (f"{own[index]:.0f}", f"{own[index] / own[0]:.2f}x"))]
        for index, kind in enumerate(KINDS)
    )
    print_table(["Call", "Inference", "Over the first", "Training", "Over the first"], rows)


if __name__ == "__main__":
    main()
