"""Train a recurrent spiking network with `ostinato.Scan`, and with its own loop from the same seed.

Each class is a pattern of firing rates over time. A sample is one draw of spikes from its class's pattern.
"""

import argparse
import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import ostinato

INPUTS, CLASSES, PHASES, REPORTS = 32, 10, 5, 5


class Spike(torch.autograd.Function):
    """A step function, with the slope of a fast sigmoid."""

    @staticmethod
    def forward(ctx: Any, potential: Tensor) -> Tensor:
        ctx.save_for_backward(potential)
        return (potential > 0).to(potential.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient / (1 + 10 * ctx.saved_tensors[0].abs()) ** 2


class Neurons(nn.Module):
    """One step of leaky integrate-and-fire neurons, and what they vote for."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.synapses, self.votes = nn.Linear(INPUTS + hidden, hidden), nn.Linear(hidden, CLASSES)
        self.leak = nn.Parameter(torch.full((hidden,), 2.0))

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        potential, spikes = state
        potential = self.leak.sigmoid() * potential + self.synapses(torch.cat([x, spikes], -1))
        spikes = Spike.apply(potential - 1)
        return self.votes(spikes), (potential - spikes.detach(), spikes)


def loop(step: nn.Module, xs: Tensor, state: Any) -> tuple[Tensor, Any]:
    ys = []
    for x in xs:
        y, state = step(x, state)
        ys.append(y)
    return torch.stack(ys), state


def train(run: Callable[..., Any], step: nn.Module, options: argparse.Namespace) -> tuple[list[float], float]:
    """The loss of each update, and the median milliseconds of one."""
    torch.manual_seed(1)
    rates = torch.rand(PHASES, CLASSES, INPUTS, device=options.device) ** 3
    rates = rates[torch.arange(options.length) * PHASES // options.length]
    rest = torch.zeros(options.batch, options.hidden, device=options.device)
    optimizer, losses, seconds = torch.optim.Adam(step.parameters(), 5e-3), [], []
    for _ in range(options.updates):
        labels = torch.randint(CLASSES, (options.batch,), device=options.device)
        xs, start = torch.bernoulli(rates[:, labels]), time.perf_counter()
        votes, _ = run(xs, (rest, rest))
        loss = functional.cross_entropy(votes.mean(0), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, 1e3 * sorted(seconds)[len(seconds) // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("hidden", 128), ("batch", 16), ("length", 100), ("updates", 100)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if min(options.hidden, options.batch, options.length, options.updates) < 1:
        parser.error("--hidden, --batch, --length and --updates must be positive")

    torch.manual_seed(0)
    step = Neurons(options.hidden).to(options.device)
    scan = ostinato.Scan(copy.deepcopy(step))
    rest = torch.zeros(options.batch, options.hidden, device=options.device)
    print(ostinato.explain(scan, rest.new_zeros(options.length, options.batch, INPUTS), (rest, rest)))

    (ours, our_time), (theirs, their_time) = train(scan, scan, options), train(partial(loop, step), step, options)
    print(f"\n{'Update':>6} {'Scan':>8} {'Loop':>8}")
    for update in sorted({report * (options.updates - 1) // REPORTS for report in range(REPORTS + 1)}):
        print(f"{update + 1:6} {ours[update]:8.4f} {theirs[update]:8.4f}")
    print(f"\nAn update takes {our_time:.1f} ms with Scan and {their_time:.1f} ms with the loop.")


if __name__ == "__main__":
    main()
