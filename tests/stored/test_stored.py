"""What a released version has stored opens whole. Each folder here was written by the release of its name."""

import copy
import io
from pathlib import Path

import pytest
import torch
from stored_models import Doubled, leaky, results

import ostinato
from support.cases import rnn_tf32
from support.standard import DEVICE

FOLDER = Path(__file__).parent / "0.1.0"
EXPECTED = torch.load(FOLDER / "expected.pth")
PICKLES, PROGRAMS = (sorted(name for name in EXPECTED if name.endswith(suffix)) for suffix in (".pt", ".pt2"))


def unpickled(name):
    return torch.load(FOLDER / name, weights_only=False)


def assert_computes_as_before(module, name, device="cpu"):
    arguments, wanted = EXPECTED[name]
    with rnn_tf32(False):
        found = results(module, *(argument.to(device) for argument in arguments))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-5, check_device=False)


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickled_module_computes_as_before_and_can_be_stored_again(name):
    module = unpickled(name)
    torch.save(copy.deepcopy(module), buffer := io.BytesIO())
    again = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    assert repr(again) == repr(module)
    assert_computes_as_before(module, name)
    assert_computes_as_before(again.to(DEVICE), name, DEVICE)


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_program_computes_as_before(name):
    assert_computes_as_before(torch.export.load(FOLDER / name).module(), name)


def test_options_that_act_only_in_training_are_kept():
    x = EXPECTED["regularised.pt"][0][0]
    fresh = ostinato.RNN(3, 4, nonlinearity="relu", bias="recurrent", zoneout=0.2, recurrent_dropout=0.3)
    fresh.load_state_dict((stored := unpickled("regularised.pt").train()).state_dict())
    outputs = [(torch.manual_seed(0), module(x)[0])[1] for module in (stored, fresh, copy.deepcopy(fresh).eval())]
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.equal(outputs[0], outputs[2])


def test_a_converted_subclass_can_be_restored():
    assert type(ostinato.restore(unpickled("converted_subclass.pt"))) is Doubled


def test_a_stored_layer_starts_its_vectors_where_its_cell_said():
    (module := unpickled("users_cell.pt")).reset_parameters()
    assert (module.gain_l1.tolist(), module.leak_l0_reverse.tolist()) == ([1.5] * 4, [0.25] * 4)


def test_pickled_cells():
    assert unpickled("cells.pickle") == [leaky, ostinato.cells.slstm, ostinato.cells.LSTM]


def test_a_stored_cell_keeps_its_slope_at_a_kink():
    """Without input or biases, `elu` is at exactly 0."""
    stored, fresh = unpickled("users_cell.pt"), ostinato.Recurrent(leaky, 3, 4, 2, bidirectional=True)
    for name, weight in stored.named_parameters():
        weight.data.mul_(not name.startswith("bias"))
    stored.gain_l1.data.copy_(torch.arange(4))  # under equal gains the normalisation would cancel the gradient
    fresh.load_state_dict(stored.state_dict())
    found, wanted = (results(module, torch.zeros(2, 1, 3)) for module in (stored, fresh))
    torch.testing.assert_close(found, wanted)


def test_a_pickled_description_and_its_bytes():
    description, needed = unpickled("description.pkl")
    assert description == ostinato.phases.Description("lstm", 3, 4, cell_clip=(-1, 1))
    assert description.state_shapes(2) == [(1, 2, 4)] * 2
    assert isinstance(needed, ostinato.phases.Bytes)
