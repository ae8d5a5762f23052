"""Run the trained LSTM of the Silero voice activity detector over a minute of sound, beside torch.nn.LSTM.

It needs only the model file: pip install --no-deps silero-vad. The sound is synthetic speech with pauses, and the
model's own encoder turns it into the LSTM's input. Exits 1 if ostinato.LSTM breaks the accuracy rule.
"""

import argparse
import math
import sys
from functools import partial
from importlib import metadata
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import ostinato
from ostinato.cli.bench import time_eager
from ostinato.testing import reference
from ostinato.testing.accuracy import is_accurate, relative_error

SAMPLE_RATE = 16000
FRAME, CONTEXT = 512, 64  # samples a step, and those of the step before that the encoder also sees
SECONDS = 60
SYLLABLES_A_SECOND = 4
VOWEL_FORMANTS = [[730, 1090, 2440], [270, 2290, 3010], [530, 1840, 2480], [570, 840, 2410], [300, 870, 2240]]  # Hz


def synthetic_speech() -> Tensor:
    """Harmonics of a wandering pitch, shaped into random vowels: three seconds of talk, two of quiet noise."""
    generator = torch.Generator().manual_seed(0)

    def glide(points: Tensor) -> Tensor:
        return nn.functional.interpolate(points[None], size=SECONDS * SAMPLE_RATE, mode="linear")[0]

    syllables = SECONDS * SYLLABLES_A_SECOND
    vowels = torch.randint(len(VOWEL_FORMANTS), (syllables,), generator=generator)
    formants = glide(torch.tensor(VOWEL_FORMANTS).float()[vowels].T)
    pitch = glide(100 + 60 * torch.rand(1, syllables, generator=generator))[0]
    phase = (2 * math.pi * (pitch.double().cumsum(0) / SAMPLE_RATE % 1)).float()
    voice = torch.zeros_like(phase)
    for harmonic in range(1, 30):
        resonance = (1 / (1 + ((harmonic * pitch - formants) / 90) ** 2)).sum(0)
        voice += resonance / harmonic * torch.sin(harmonic * phase)
    time = torch.arange(len(voice)) / SAMPLE_RATE
    loudness = torch.sin(math.pi * SYLLABLES_A_SECOND * time).abs() * (time % 5 < 3)
    return 0.5 * loudness * voice + 0.002 * torch.randn(len(voice), generator=generator)


def find_model() -> Path:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="silero_vad.jit (default: the installed package's)")
    path = parser.parse_args().model
    if path is None:
        try:
            # Found through its metadata: importing the package would need its dependencies.
            path = Path(str(metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit")))
        except metadata.PackageNotFoundError:
            parser.error("install the model with `pip install --no-deps silero-vad`, or name its silero_vad.jit")
    if not path.is_file():
        parser.error(f"{path} is not a file")
    return path


@torch.no_grad()
def main() -> int:
    model = torch.jit.load(find_model(), map_location="cpu").eval()._model  # the 16 kHz network
    frames = nn.functional.pad(synthetic_speech(), (CONTEXT, 0)).unfold(0, CONTEXT + FRAME, FRAME)
    features = model.encoder(model.stft(frames)).transpose(1, 2).contiguous()  # [steps, 1, width]
    weights = {f"{name}_l0": value for name, value in model.decoder.rnn.state_dict().items()}
    exact = reference.run("lstm", {name: value.numpy() for name, value in weights.items()}, features.numpy())
    assert exact.cy is not None

    def hears_speech(y: Tensor) -> Tensor:
        return model.decoder.decoder(y.float().cpu().transpose(1, 2)).flatten() > 0.5

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    x = features.to(device)
    ours, theirs = (kind(x.shape[2], exact.y.shape[2], device=device).eval() for kind in (ostinato.LSTM, nn.LSTM))
    for module in ours, theirs:
        module.load_state_dict(weights)
    # Left to choose, a device without our kernels would run PyTorch's operator on both sides.
    algorithm = "loop" if ostinato.explain(ours, x).algorithm == "native" else "auto"

    console = Console(markup=False, highlight=False)
    speech = hears_speech(torch.from_numpy(exact.y))
    console.print(f"{SECONDS} s of sound, {len(x)} steps, on {device}; float64 hears speech in {speech.sum()} of them.")
    table = Table("TF32", "LSTM", "y error", "h error", "c error", "Changed decisions", "ms")
    accurate = True
    for tf32 in (True, False) if device.type == "cuda" else (False,):
        switch, errors = "on" if tf32 else "off", []
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32), ostinato.algorithm(algorithm):
            console.print(f"Algorithm with TF32 {switch}: {ostinato.explain(ours, x).summary}")
            for name, module in ("ostinato", ours), ("torch.nn", theirs):
                y, (h, c) = module(x)
                errors.append([relative_error(*pair) for pair in ((y, exact.y), (h, exact.hy), (c, exact.cy))])
                changed, ms = (hears_speech(y) != speech).sum(), time_eager(partial(module, x))
                table.add_row(switch, name, *(f"{error:.1e}" for error in errors[-1]), f"{changed}", f"{ms:.2f}")
        for error, baseline_error in zip(*errors, strict=True):
            accurate &= is_accurate(error, baseline_error, torch.float32, tf32=tf32)
    console.print(table)
    console.print(f"Against float64, ostinato.LSTM {'meets' if accurate else 'BREAKS'} the accuracy rule.")
    return 0 if accurate else 1


if __name__ == "__main__":
    sys.exit(main())
