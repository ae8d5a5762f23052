"""Print how time and memory grow at ten times the steps and ten times the batch. Run it alone on a GPU."""

import torch

import ostinato
from ostinato.cli.bench.timing import peak_memory, time_eager

# (hidden size, layers, steps, batch)
SHAPES = [(16, 1, 500, 32), (256, 1, 500, 32), (256, 3, 500, 8), (1024, 1, 100, 16)]


def measure(module, steps, batch, trains):
    """Milliseconds and megabytes of a call."""
    x = torch.randn(steps, batch, module.input_size, device="cuda")
    weights = list(module.parameters())

    def call():
        with torch.set_grad_enabled(trains):
            y, _ = module(x)
            return torch.autograd.grad(y, weights, y.detach()) if trains else y

    for _ in range(5):  # from here on it is replayed
        call()
    return time_eager(call), peak_memory(call)


def main():
    headings = "".join(f"{f'10 x {axis}: time':>19}{'memory':>8}" for axis in ("steps", "batch"))
    print(f"{'LSTM':34}{'ms':>8}{'MB':>8}{headings}")
    for hidden_size, layers, steps, batch in SHAPES:
        module = ostinato.LSTM(hidden_size, hidden_size, layers, device="cuda")
        for trains in (False, True):
            time, memory = measure(module, steps, batch, trains)
            larger = [measure(module, 10 * steps, batch, trains), measure(module, steps, 10 * batch, trains)]
            ratios = "".join(f"{own[0] / time:19.1f}{own[1] / memory:8.1f}" for own in larger)
            name = f"{layers} x {hidden_size} on [{steps}, {batch}]"
            print(f"{name:24}{'training' if trains else 'inference':10}{time:8.2f}{memory:8.1f}{ratios}", flush=True)


if __name__ == "__main__":
    main()
