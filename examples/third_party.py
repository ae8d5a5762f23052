"""Time whole third-party models before and after `ostinato.accelerate`, and compare their outputs.

The weights are random, so nothing is downloaded. A model whose library is not installed is skipped. On a CPU the
inputs are short.
"""

import argparse
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import ostinato
from ostinato.testing.accuracy import relative_error

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
WARM_UPS, REPEATS = (6, 9) if ON_GPU else (1, 1)
BATCH, SECONDS = (4, 5) if ON_GPU else (1, 1)


class Job(NamedTuple):
    model: nn.Module
    run: Callable[[], Tensor]
    size: str


def encodec() -> Job:
    from transformers import EncodecConfig, EncodecModel

    model, audio = EncodecModel(EncodecConfig()), torch.randn(BATCH, 1, 24000 * SECONDS, device=DEVICE)
    # Without the quantizer, whose untrained codebooks are all zeros.
    return Job(model, lambda: model.decoder(model.encoder(audio)), f"{BATCH} x {SECONDS} s")


def squim() -> Job:
    from torchaudio.models import squim_objective_base

    model, audio = squim_objective_base(), torch.randn(BATCH, 16000 * SECONDS, device=DEVICE)
    return Job(model, lambda: torch.stack(model(audio)), f"{BATCH} x {SECONDS} s")


def wavernn() -> Job:
    from torchaudio.models import WaveRNN

    model, frames = WaveRNN([5, 5, 8], n_classes=256, hop_length=200), SECONDS
    audio = torch.randn(4 * BATCH, 1, 200 * frames, device=DEVICE)
    spectrogram = torch.randn(4 * BATCH, 1, 128, frames + 4, device=DEVICE)
    return Job(model, lambda: model(audio, spectrogram), f"{4 * BATCH} x {200 * frames} samples")


MODELS = {"EnCodec": ("transformers", encodec), "SQUIM": ("torchaudio", squim), "WaveRNN": ("torchaudio", wavernn)}


def measure(job: Job, trains: bool) -> tuple[float, Tensor]:
    """The median milliseconds of a forward pass, with its backward pass if it trains, and the output."""
    job.model.train(trains)
    times = []
    for _ in range(WARM_UPS + REPEATS):
        job.model.zero_grad()
        start = time.perf_counter()
        with torch.set_grad_enabled(trains):
            output = job.run()
        if trains:
            output.square().mean().backward()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    return sorted(times[WARM_UPS:])[REPEATS // 2], output.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    console = Console(markup=False, highlight=False, width=120)
    table = Table("Model", "Input", "Pass", "torch.nn ms", "accelerated ms", "Gain", "Output difference")
    table.title = torch.cuda.get_device_name() if ON_GPU else "CPU"
    for name in parser.parse_args().models:
        library, build = MODELS[name]
        if find_spec(library) is None:
            console.print(f"Skipping {name}: {library} is not installed.")
            continue
        torch.manual_seed(0)
        job = build()
        job.model.to(DEVICE)
        for phase, trains in (("inference", False), ("training", True)):
            ostinato.restore(job.model)
            before, want = measure(job, trains)
            ostinato.accelerate(job.model)
            after, got = measure(job, trains)
            difference = "" if trains else f"{relative_error(got, want):.1e}"  # training may draw dropout masks
            table.add_row(name, job.size, phase, f"{before:.2f}", f"{after:.2f}", f"{before / after:.2f}x", difference)
    console.print(table)


if __name__ == "__main__":
    main()
