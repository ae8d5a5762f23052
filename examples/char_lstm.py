"""Train one character LSTM twice from the same seed, with ostinato.LSTM and with torch.nn.LSTM.

The text is the language reference behind Python's help(). A GPU gets the full size, a CPU a small one.
"""

import argparse
import time
from pydoc_data.topics import topics

import torch
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from torch import Tensor, nn

import ostinato

ALPHABET = 128  # ASCII
LAYERS = 2
REPORTS = 10
GPU_SIZE = {"hidden": 256, "batch": 64, "length": 256, "steps": 500}
CPU_SIZE = {"hidden": 64, "batch": 32, "length": 32, "steps": 200}


class Trainer:
    """A model and its optimiser. The LSTM's class is all that differs between the two."""

    def __init__(self, lstm_class: type[nn.LSTM], hidden: int, seed: int, device: torch.device) -> None:
        torch.manual_seed(seed)
        # Fixed random codes learn much sooner than one-hot ones, and cost no gradient.
        self.codes = torch.randn(ALPHABET, hidden).to(device)
        self.lstm = lstm_class(hidden, hidden, LAYERS).to(device)
        self.head = nn.Linear(hidden, ALPHABET).to(device)
        self.optimizer = torch.optim.Adam([*self.lstm.parameters(), *self.head.parameters()], lr=3e-3, fused=True)

    def step(self, characters: Tensor) -> Tensor:
        output, _ = self.lstm(nn.functional.embedding(characters[:-1], self.codes))
        loss = nn.functional.cross_entropy(self.head(output).flatten(0, 1), characters[1:].flatten())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def train(self, batches: Tensor) -> tuple[float, float]:
        """The mean loss and the milliseconds a step. Reading the loss is the only wait for the GPU."""
        start = time.perf_counter()
        loss = torch.stack([self.step(batch) for batch in batches]).mean().item()
        return loss, (time.perf_counter() - start) * 1e3 / len(batches)


def draw_batches(steps: int, length: int, batch: int, seed: int) -> Tensor:
    """Random windows of the text, [steps, length + 1, batch]."""
    text = torch.frombuffer(bytearray("".join(topics.values()), "ascii", "ignore"), dtype=torch.uint8).long()
    starts = torch.randint(len(text) - length, (steps, 1, batch), generator=torch.Generator().manual_seed(seed))
    return text[starts + torch.arange(length + 1)[:, None]]


def parse_options(size: dict[str, int]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    meanings = {"hidden": "LSTM width", "batch": "sequences a step", "length": "their length", "steps": "updates"}
    for name, default in size.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=meanings[name])
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the batches")
    options = parser.parse_args()
    for name in size:
        if getattr(options, name) < 1:
            parser.error(f"--{name} must be positive")
    return options


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    options = parse_options(GPU_SIZE if device.type == "cuda" else CPU_SIZE)
    console = Console(markup=False, highlight=False)
    batches = draw_batches(options.steps, options.length, options.batch, options.seed).to(device)
    console.print(
        f"{LAYERS} layers of {options.hidden}, batch {options.batch}, {options.length} characters, on "
        + (torch.cuda.get_device_name() if device.type == "cuda" else "the CPU")
    )

    def make_trainers() -> list[Trainer]:
        return [Trainer(kind, options.hidden, options.seed, device) for kind in (ostinato.LSTM, nn.LSTM)]

    ours, theirs = make_trainers()
    example = ours.codes[batches[0, :-1]]
    native = ostinato.explain(ours.lstm, example).algorithm == "native"
    if native:
        console.print("Our kernels cannot run here, so ostinato.LSTM would call PyTorch's own operator.")
        console.print('To compare two implementations, this run forces the slower "loop" instead.')

    table = Table("Step", "ostinato loss", "torch.nn loss", "ostinato ms", "torch.nn ms")
    done, our_ms, their_ms, widest_gap = 0, 0.0, 0.0, 0.0
    # A refreshing thread would take host time from the steps being timed.
    with ostinato.algorithm("loop" if native else "auto"), Progress(console=console, auto_refresh=False) as progress:
        console.print(f"Algorithm: {ostinato.explain(ours.lstm, example).summary}")
        task = progress.add_task("Warming up", total=options.steps)
        progress.refresh()
        for throwaway in make_trainers():
            throwaway.train(batches[:3])
        for chunk in batches.chunk(REPORTS):
            progress.update(task, description="Training", completed=done, refresh=True)
            (our_loss, our_step), (their_loss, their_step) = ours.train(chunk), theirs.train(chunk)
            done += len(chunk)
            our_ms += our_step * len(chunk) / options.steps
            their_ms += their_step * len(chunk) / options.steps
            widest_gap = max(abs(our_loss - their_loss), widest_gap)
            table.add_row(str(done), f"{our_loss:.4f}", f"{their_loss:.4f}", f"{our_step:.2f}", f"{their_step:.2f}")
        progress.update(task, completed=done)

    console.print(table)
    console.print(f"The losses differ by at most {widest_gap:.1e}.")
    console.print(f"A step: ostinato {our_ms:.2f} ms, torch.nn {their_ms:.2f} ms ({their_ms / our_ms:.2f}x as fast).")


if __name__ == "__main__":
    main()
