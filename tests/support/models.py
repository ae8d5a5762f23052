"""An RNN nested inside a larger model, on the GPU where there is one, for the tests of PyTorch's tooling.

All share one shape, so that few kernels are compiled.
"""

import copy

import torch
from torch import nn

import ostinato
from ostinato.testing.accuracy import relative_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FEATURES, HIDDEN, CLASSES = 6, 16, 4
OURS = "auto"
TOLERANCE = 2e-5  # float32 with TF32 off, on both sides


class Tagger(nn.Module):
    def __init__(self, kind=ostinato.LSTM, layers=2, **options):
        super().__init__()
        self.embed = nn.Linear(FEATURES, HIDDEN)
        self.rnn = kind(HIDDEN, HIDDEN, layers, **options)
        self.head = nn.Linear((1 + self.rnn.bidirectional) * (self.rnn.proj_size or HIDDEN), CLASSES)

    def forward(self, x, hx=None, lengths=None, resets=None):
        masks = {name: mask for name, mask in (("lengths", lengths), ("resets", resets)) if mask is not None}
        y, final = self.rnn(self.embed(x), hx, **masks)
        return self.head(y), *(final if isinstance(final, tuple) else (final,))


class Stepper(nn.Module):
    def __init__(self, kind=ostinato.LSTMCell, **options):
        super().__init__()
        self.embed = nn.Linear(FEATURES, HIDDEN)
        self.cell = kind(HIDDEN, HIDDEN, **options)

    def forward(self, x):
        state = self.cell(self.embed(x[1]), self.cell(self.embed(x[0])))
        return state if isinstance(state, tuple) else (state,)


def tagger(*arguments, **options):
    torch.manual_seed(0)
    return Tagger(*arguments, **options).to(DEVICE)


def stepper(*arguments, **options):
    torch.manual_seed(0)
    return Stepper(*arguments, **options).to(DEVICE)


def torch_twin(model):
    return ostinato.restore(copy.deepcopy(model))


def draw(*shape):
    return torch.randn(*shape or (5, 3), FEATURES, device=DEVICE)


def draw_masks(steps=5, batch=3):
    """Lengths from none to all steps, and resets."""
    lengths = torch.linspace(steps, 0, batch, device=DEVICE).long()
    return {"lengths": lengths, "resets": torch.rand(steps, batch, device=DEVICE) < 0.3}


def dynamic_shapes(names):
    """Of these among a tagger's arguments, for any length and batch."""
    steps, batch = torch.export.Dim("steps"), torch.export.Dim("batch")
    return {name: {0: batch} if name == "lengths" else {0: steps, 1: batch} for name in names}


def loss_of(outputs):
    return sum(output.float().sin().sum() for output in outputs)


def results(model, *arguments, call=None, **options):
    """The outputs and every parameter's gradient, from a fixed seed."""
    torch.manual_seed(1)
    outputs = (model if call is None else call)(*arguments, **options)
    return [*outputs, *torch.autograd.grad(loss_of(outputs), list(model.parameters()))]


def assert_close(got, want, tolerance=TOLERANCE):
    errors = [relative_error(*pair) for pair in zip(got, want, strict=True)]
    assert errors
    assert max(errors) < tolerance, errors
