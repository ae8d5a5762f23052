"""Streaming inference: feed frames to a GRU in chunks as they arrive, and carry the state from chunk to chunk.

The streams share a batch but not a clock. `lengths` says how many frames each has ready; one with none keeps its state.
"""

import argparse
import sys
import time

import torch

import ostinato
from ostinato.testing.accuracy import relative_error

FEATURES, LAYERS = 80, 2
LIMIT = 2e-3  # TF32's rounding, in each of the two runs


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"hidden": 256, "streams": 8, "frames": 500, "chunk": 16}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    options = parser.parse_args()
    for name, value in vars(options).items():
        if value < 1:
            parser.error(f"--{name} must be positive")

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gru = ostinato.GRU(FEATURES, options.hidden, LAYERS, batch_first=True, device=device).eval()
    audio = torch.randn(options.streams, options.frames, FEATURES)
    state = torch.zeros(LAYERS, options.streams, options.hidden, device=device)
    streamed = torch.zeros(options.streams, options.frames, options.hidden)
    heard, times = torch.zeros(options.streams, dtype=torch.long), []
    streams, offsets = torch.arange(options.streams)[:, None], torch.arange(options.chunk)

    while (heard < options.frames).any():
        ready = torch.randint(options.chunk + 1, heard.shape).minimum(options.frames - heard)
        frames = (heard[:, None] + offsets).clamp(max=options.frames - 1)
        chunk = audio[streams, frames]

        start = time.perf_counter()
        output, state = gru(chunk.to(device), state, lengths=ready)
        output = output.cpu()
        times.append((time.perf_counter() - start) * 1e3)

        streamed.index_put_((streams, frames), output, accumulate=True)  # past a stream's length the output is zero
        heard += ready

    print("Algorithm:", ostinato.explain(gru, chunk.to(device), state, lengths=ready).summary)
    print(
        f"{len(times)} chunks of up to {options.chunk} frames: {sorted(times)[len(times) // 2]:.2f} ms each (median)."
    )
    error = relative_error(streamed, ostinato.restore(gru)(audio.to(device))[0].cpu())
    print(f"The output differs from torch.nn.GRU's on the whole streams by {error:.1e} (relative).")
    if not error < LIMIT:
        sys.exit(1)


if __name__ == "__main__":
    main()
