"""Bad arguments raise before anything runs, and the error names them."""

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import ostinato
from ostinato.engine import phases

X, H = torch.zeros(5, 3, 8), torch.zeros(2, 3, 16)
PACKED = pack_padded_sequence(X, [5, 3, 1])
WRONG_VALUES = {
    "narrow input": ({"input": X[..., :7]}, r"input\.size\(-1\).*8, got 7"),
    "4-d input": ({"input": X[None]}, "input must have 2 or 3 dimensions"),
    "integer input": ({"input": X.long()}, "input has dtype torch.int64"),
    "input unlike the weights": ({"input": X.double()}, "weight_ih_l0 has dtype torch.float32, but input"),
    "input elsewhere": ({"input": X.to("meta")}, "input is on meta"),
    "no steps": ({"input": X[:0]}, "input must have at least one step"),
    "h for another batch": ({"hx": (H[:, :1], H)}, r"hx\[0\] must have shape \[2, 3, 16\], got \[2, 1, 16\]"),
    "c for other layers": ({"hx": (H, H[:1])}, r"hx\[1\] must have shape"),
    "batched hx, unbatched input": ({"input": X[:, 0], "hx": (H, H)}, r"hx\[0\] must have shape \[2, 16\]"),
    "hx dtype": ({"hx": (H, H.double())}, r"hx\[1\] has dtype"),
    "hx elsewhere": ({"hx": (H.to("meta"), H)}, r"hx\[0\] is on meta"),
    "one state of two": ({"hx": (H,)}, "hx must be a tuple of 2"),
    "too few lengths": ({"lengths": [5, 5]}, r"lengths must have shape \[3\]"),
    "long length": ({"lengths": [5, 6, 1]}, "lengths must lie between 0 and .* 5 steps, got 6"),
    "negative length": ({"lengths": torch.tensor([5, -1, 1])}, "lengths must lie between.*got -1"),
    "fractional lengths": ({"lengths": [5.0, 2.5, 1.0]}, "lengths must hold integers"),
    "boolean lengths": ({"lengths": [True, True, False]}, "lengths must hold integers"),
    "lengths elsewhere": ({"lengths": torch.ones(3, dtype=torch.int64, device="meta")}, "lengths is on meta"),
    "transposed resets": ({"resets": torch.zeros(3, 5)}, r"resets must have shape \[5, 3\]"),
    "resets elsewhere": ({"resets": torch.zeros(5, 3, device="meta")}, "resets is on meta"),
    "packed with lengths": ({"input": PACKED, "lengths": [5, 3, 1]}, "PackedSequence.*lengths"),
    "packed with resets": ({"input": PACKED, "resets": torch.zeros(5, 3)}, "PackedSequence.*resets"),
    "packed rows missing": ({"input": PackedSequence(PACKED.data[:-1], PACKED.batch_sizes)}, "input.batch_sizes"),
    "packed sizes rise": ({"input": PackedSequence(PACKED.data, PACKED.batch_sizes.flip(0))}, "input.batch_sizes"),
}
WRONG_TYPES = {"input": X.numpy(), "hx": (H, 0), "lengths": "531", "resets": [[0] * 3] * 5}


@pytest.fixture(autouse=True)
def nothing_runs(monkeypatch):
    monkeypatch.setattr(phases, "forward", lambda *arguments: pytest.fail("the call was not refused"))
    with ostinato.algorithm("loop"):
        yield


@pytest.mark.parametrize(("arguments", "message"), WRONG_VALUES.values(), ids=WRONG_VALUES)
def test_wrong_values(arguments, message):
    with pytest.raises(ValueError, match=message) as caught:
        ostinato.LSTM(8, 16, 2)(**{"input": X} | arguments)
    assert isinstance(caught.value, RuntimeError)  # torch.nn raises either, and callers catch what it raises


@pytest.mark.parametrize("name", WRONG_TYPES)
def test_wrong_types(name):
    with pytest.raises(TypeError, match=f"^{name}"):
        ostinato.LSTM(8, 16, 2)(**{"input": X} | {name: WRONG_TYPES[name]})


def test_a_replaced_weight_of_the_wrong_shape():
    module = ostinato.GRU(8, 16, 2)
    module.weight_hh_l1 = torch.nn.Parameter(torch.zeros(48, 15))
    with pytest.raises(ValueError, match=r"weight_hh_l1 must have shape \[48, 16\]"):
        module(X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X,), "input must have 1 or 2"),
        ((X[0, :, :7],), "input_size"),
        ((X[0], H[0, :2]), r"hx must have shape \[3, 16\]"),
    ],
)
def test_cell_modules(arguments, message):
    with pytest.raises(ValueError, match=message):
        ostinato.GRUCell(8, 16)(*arguments)


def test_an_unknown_nonlinearity():
    with pytest.raises(ValueError, match="nonlinearity"):
        ostinato.RNNCell(8, 16, nonlinearity="gelu")(X[0])
