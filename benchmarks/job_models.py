"""Whole jobs as their users write them, with `torch.nn` alone. `scale` shrinks them for a test."""

import random
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Job(NamedTuple):
    model: nn.Module  # it returns a loss
    batches: Iterator[tuple[Any, ...]]
    trains: bool = True
    compiled_part: str | None = ""  # the submodule that `torch.compile` gets, if any


def draw(*shape: int) -> Tensor:
    return torch.randn(*shape, device=DEVICE)


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 32, batch_first=True), nn.Linear(32, 1)

    def forward(self, history: Tensor, future: Tensor) -> Tensor:
        return nn.functional.mse_loss(self.head(self.lstm(history)[0][:, -1]), future)


def forecaster(scale: int) -> Job:
    return Job(Forecaster(), cycle([(draw(32, 24, 1), draw(32, 1))]))


class TextClassifier(nn.Module):
    def __init__(self, scale: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(20000 // scale, 128 // scale), nn.Linear(512 // scale, 2)
        self.lstm = nn.LSTM(128 // scale, 256 // scale, 2, dropout=0.3, bidirectional=True)

    def forward(self, words: Tensor, lengths: Tensor, labels: Tensor) -> Tensor:
        _, (h, _) = self.lstm(pack_padded_sequence(self.embedding(words), lengths, enforce_sorted=False))
        return nn.functional.cross_entropy(self.head(torch.cat([h[-2], h[-1]], 1)), labels)


def texts(batch: int, scale: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Of 55 words in the median, and at most 400."""
    generator = random.Random(seed)
    lengths = [max(1, min(400, int(generator.lognormvariate(4, 0.7))) // scale) for _ in range(batch)]
    words = torch.randint(20000 // scale, (max(lengths), batch), device=DEVICE)
    return words, torch.tensor(lengths), words[0] % 2


def text_classifier(scale: int) -> Job:
    return Job(TextClassifier(scale), cycle([texts(32, scale, seed) for seed in range(150)]))


class AttentionStep(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.cell, self.query = nn.LSTMCell(2 * hidden, hidden), nn.Linear(hidden, hidden)

    def forward(self, word: Tensor, memory: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        context = ((memory @ self.query(h)[..., None]).softmax(1).mT @ memory)[:, 0]
        return self.cell(torch.cat([word, context], 1), (h, c))


class Decoder(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.step = AttentionStep(hidden)

    def forward(self, words: Tensor, memory: Tensor) -> Tensor:
        h = c = torch.zeros_like(words[0])
        outputs = []
        for word in words:
            h, c = self.step(word, memory, h, c)
            outputs.append(h)
        return torch.stack(outputs).float().square().mean()


def decoder(scale: int, trains: bool = True) -> Job:
    hidden = 512 // scale
    return Job(Decoder(hidden), cycle([(draw(40 // scale, 32, hidden), draw(32, 50, hidden))]), trains, "step")


class Speaker(nn.Module):
    def __init__(self) -> None:
        from torchaudio.models import Tacotron2

        super().__init__()
        self.tacotron = Tacotron2()

    def forward(self, *batch: Tensor) -> Tensor:
        return (self.tacotron(*batch)[1] - batch[2]).square().mean()


def tacotron2(scale: int) -> Job:
    batch, symbols, frames = 16 // scale, 64 // scale, 64 // scale
    lengths = [torch.full((batch,), size, device=DEVICE) for size in (symbols, frames)]
    text = torch.randint(148, (batch, symbols), device=DEVICE)
    return Job(Speaker(), cycle([(text, lengths[0], draw(batch, 80, frames), lengths[1])]), compiled_part=None)


class Policy(nn.Module):
    """An update that zeroes the state where episodes start, a step at a time, as sb3-contrib's does."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.lstm, self.value = nn.LSTM(4, hidden), nn.Linear(hidden, 1)

    def forward(self, observations: Tensor, keeps: Tensor) -> Tensor:
        h = c = observations.new_zeros(1, observations.shape[1], self.lstm.hidden_size)
        outputs = []
        for observation, keep in zip(observations.split(1), keeps, strict=True):
            output, (h, c) = self.lstm(observation, (keep * h, keep * c))
            outputs.append(output)
        return self.value(torch.cat(outputs)).square().mean()


def policy_update(scale: int) -> Job:
    steps = 32 // scale
    return Job(Policy(256 // scale), cycle([(draw(steps, 16, 4), draw(steps, 16, 1) < 2)]), compiled_part=None)


JOBS: dict[str, Callable[[int], Job]] = {
    "forecaster": forecaster,
    "text-classifier": text_classifier,
    "decoder": decoder,
    "decoder-inference": lambda scale: decoder(scale, trains=False),
    "tacotron2": tacotron2,
    "policy-update": policy_update,
}
