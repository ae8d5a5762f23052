"""Time third-party code that `accelerate` cannot reach, without and with `ostinato.enable()`.

A program whose library is not installed is skipped. They need silero-vad, keras and gluonts[torch].
"""

import argparse
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from importlib import metadata
from importlib.util import find_spec

import numpy
import torch

import ostinato

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Program = Callable[[], float]  # its result shows that both ways compute the same


def silero() -> Program:
    """A TorchScript file, over ten seconds of sound a frame at a time. The result is the mean chance of speech."""
    model = torch.jit.load(metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit"), DEVICE)
    frames = 0.1 * torch.randn(312, 1, 512, device=DEVICE)

    @torch.inference_mode()
    def listen() -> float:
        model.reset_states()
        return torch.cat([model(frame, 16000) for frame in frames]).mean().item()

    return listen


def keras_fit() -> Program:
    """Keras calls PyTorch's operator only on a GPU. The result is the loss."""
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    x = torch.randn(1024, 500 if DEVICE == "cuda" else 10, 32).numpy()

    def fit() -> float:
        keras.utils.set_random_seed(0)
        layers = keras.layers.LSTM(256, return_sequences=True), keras.layers.GRU(256), keras.layers.Dense(1)
        model = keras.Sequential([keras.Input(x.shape[1:]), *layers])
        model.compile("adam", "mse")
        return model.fit(x, x[:, -3:, 0].sum(1), verbose=0).history["loss"][-1]

    return fit


def gluonts_fit() -> Program:
    """DeepAR, which is built inside `train`. The result is the size of its weights afterwards."""
    import pandas
    from gluonts.torch import DeepAREstimator
    from lightning import seed_everything

    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="gluonts|lightning")
    start, hours = pandas.Period("2024-01-01", "h"), numpy.arange(2000)
    series = [{"start": start, "target": 5 + numpy.sin(hours / 4 + shift)} for shift in range(32)]

    def train() -> float:
        seed_everything(0)
        with tempfile.TemporaryDirectory() as folder:
            quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
            options = {"max_epochs": 1, "default_root_dir": folder, **quiet}
            estimator = DeepAREstimator("h", 24, 168, hidden_size=128, dropout_rate=0, trainer_kwargs=options)
            network = estimator.train(series).prediction_net
        return torch.nn.utils.parameters_to_vector(network.parameters()).norm().item()

    return train


PROGRAMS = {"silero_vad": silero, "keras": keras_fit, "gluonts": gluonts_fit}


def measure(program: Program, setting: Callable[[], object]) -> tuple[float, float]:
    with setting():
        start = time.perf_counter()
        result = program()
        return time.perf_counter() - start, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    for library in parser.parse_args().programs:
        if find_spec(library) is None:
            print(f"Skipping {library}: it is not installed.")
            continue
        torch.manual_seed(0)
        program = PROGRAMS[library]()
        turns = [[measure(program, setting) for setting in (nullcontext, ostinato.enable)] for _ in range(3)]
        (before, wanted), (after, got) = map(min, zip(*turns, strict=True))
        times = f"{before:.3f} s, then {after:.3f} s, {before / after:.2f}x as fast"
        print(f"{library}: {times}; results {wanted:.6f} and {got:.6f}")


if __name__ == "__main__":
    main()
