"""`torch.jit.trace` records PyTorch's operator, and what it cannot record names a way out."""

import io

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import ostinato
from support.models import DEVICE, HIDDEN, assert_close, draw, draw_masks, results, stepper, tagger, torch_twin

pytestmark = pytest.mark.filterwarnings("ignore")


def operators_in(trace):
    return {node.kind() for node in trace.inlined_graph.nodes()}


def traced(model, operator, **inputs):
    """Stored and loaded again."""
    trace, file = torch.jit.trace(model, example_kwarg_inputs=inputs), io.BytesIO()
    assert f"aten::{operator}" in operators_in(trace)
    torch.jit.save(trace, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    ("options", "operator"),
    [
        ({"proj_size": 5, "bidirectional": True}, "lstm"),
        ({"kind": ostinato.RNN, "batch_first": True, "heads": 2}, "rnn_tanh"),
    ],
)
def test_a_trace_takes_other_sizes_and_trains(options, operator):
    model, x = tagger(**options), draw(7, 2)
    for _ in range(6):  # a cached call must not hide from the tracer
        model(draw())
    assert_close(results(traced(model, operator, x=draw()), x), results(model, x))


@pytest.mark.parametrize("kind", [ostinato.LSTMCell, ostinato.GRUCell])
def test_cells_are_recorded_as_torch_nns(kind):
    model, x = stepper(kind), draw(2, 5)
    ours, theirs = (torch.jit.trace(own, draw()) for own in (model, torch_twin(model)))
    assert operators_in(ours) == operators_in(theirs)
    assert_close(ours(x), model(x))


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = ostinato.GRU(6, HIDDEN, bidirectional=True, device=DEVICE)

    def forward(self, x, lengths):
        y, h = self.rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(y)[0], h


def test_packed_input_keeps_no_length_as_a_constant():
    model, x, lengths = Packing(), draw(7, 4), torch.tensor([2, 7, 1, 4])
    assert_close(traced(model, "gru", x=draw(), lengths=torch.tensor([3, 5, 1]))(x, lengths), model(x, lengths))


class Padded(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, lengths, h):
        return self.model(x, h if isinstance(self.model.rnn, nn.GRU) else None, lengths)


@pytest.mark.parametrize(("kind", "batch_first"), [(ostinato.LSTM, False), (ostinato.GRU, True)])
def test_lengths_are_recorded_as_packing(kind, batch_first):
    def inputs(steps, lengths):
        shape, h = (steps, len(lengths)), torch.randn(4, len(lengths), HIDDEN, device=DEVICE)
        return {"x": draw(*shape[:: -1 if batch_first else 1]), "lengths": torch.tensor(lengths).to(DEVICE), "h": h}

    model, given = Padded(tagger(kind, bidirectional=True, batch_first=batch_first)), inputs(8, [2, 0, 6, 4])
    assert_close(traced(model, kind.__name__.lower(), **inputs(5, [5, 3, 1]))(**given), model(**given))


@pytest.mark.parametrize(
    "options", [{"reverse": True}, {"zoneout": 0.1}, {"bias": "input"}, {"skip_input": True}], ids=str
)
def test_what_torch_nn_lacks_is_sent_to_export(options):
    model, name = tagger(layers=1, **options), next(iter(options))
    for record in (lambda: torch.jit.trace(model, draw()), lambda: torch.jit.script(model)):
        with pytest.raises(ostinato.UnsupportedError, match=rf"{name}.*: use torch.export.export") as caught:
            record()
        assert "restore" not in str(caught.value)


def test_other_refusals():
    with pytest.raises(ostinato.UnsupportedError, match=r"has no resets: use torch\.export"):
        torch.jit.trace(tagger(), example_kwarg_inputs={"x": draw(), "resets": draw_masks()["resets"]})
    with pytest.raises(ostinato.UnsupportedError, match="lengths only with a padded batch"):
        torch.jit.trace(tagger(), example_kwarg_inputs={"x": draw(5), "lengths": torch.tensor([3])})
    single = stepper(bias="recurrent")
    for record in (lambda: torch.jit.trace(single, draw()), lambda: torch.jit.script(single)):
        with pytest.raises(ostinato.UnsupportedError, match=r"single bias: use torch\.export"):
            record()
    with ostinato.algorithm("loop"), pytest.raises(ostinato.UnsupportedError, match="trace outside"):
        torch.jit.trace(tagger(), draw())
