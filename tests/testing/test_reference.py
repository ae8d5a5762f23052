"""The oracle against torch.nn in float64 and against finite differences; the accuracy rule."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from ostinato.testing import reference
from ostinato.testing.accuracy import is_accurate, relative_error

CELLS = ["lstm", "gru", "tanh", "relu"]
STEPS, BATCH, HIDDEN = 6, 4, 5


def make(cell, input_size=3, **options):
    """A torch.nn module, its weights, the oracle's inputs and the gradients of its outputs."""
    torch.manual_seed(0)
    if cell in ("tanh", "relu"):
        options["nonlinearity"] = cell
    module = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}.get(cell, torch.nn.RNN)(input_size, HIDDEN, **options)
    module.double()
    directions, width = 1 + module.bidirectional, module.proj_size or HIDDEN
    slots = module.num_layers * directions
    draw = np.random.default_rng(0).standard_normal
    inputs = {"x": draw((STEPS, BATCH, input_size)), "hx": draw((slots, BATCH, width))}
    gradients = {"dy": draw((STEPS, BATCH, directions * width)), "dhy": draw((slots, BATCH, width))}
    if cell == "lstm":
        inputs["cx"], gradients["dcy"] = draw((2, slots, BATCH, HIDDEN))
    return module, {name: value.numpy() for name, value in module.state_dict().items()}, inputs, gradients


def assert_same(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-11, atol=1e-13, equal_nan=False)


def everything(result):
    named = {name: value for name, value in vars(result).items() if isinstance(value, np.ndarray)}
    return named | result.dweights


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("lengths", [[STEPS] * BATCH, [3, 6, 1, 4]])
@pytest.mark.parametrize(
    ("cell", "options"),
    [
        *[(cell, {"num_layers": 2, "bidirectional": True}) for cell in CELLS],
        *[(cell, {"bias": False}) for cell in CELLS],
        ("lstm", {"num_layers": 3, "bidirectional": True, "proj_size": 2}),
    ],
)
def test_matches_torch(cell, options, lengths):
    module, weights, inputs, gradients = make(cell, **options)
    leaves = {name: torch.tensor(value, requires_grad=True) for name, value in inputs.items()}
    packed = pack_padded_sequence(leaves["x"], lengths, enforce_sorted=False)
    y, state = module(packed, (leaves["hx"], leaves["cx"]) if cell == "lstm" else leaves["hx"])
    outputs = [pad_packed_sequence(y)[0], *(state if cell == "lstm" else [state])]
    torch.autograd.backward(outputs, [torch.tensor(value) for value in gradients.values()])
    want = {name: value.detach() for name, value in zip(["y", "hy", "cy"], outputs, strict=False)}
    want |= {f"d{name}": leaf.grad for name, leaf in leaves.items()}
    want |= {name: weight.grad for name, weight in module.named_parameters()}

    padding = np.arange(STEPS)[:, None] >= np.array(lengths)
    inputs["x"][padding] = gradients["dy"][padding] = np.nan
    got = everything(reference.run(cell, weights, **inputs, lengths=lengths, **gradients))
    assert got.keys() == want.keys()
    for name in want:
        assert_same(got[name], want[name])


@pytest.mark.parametrize("cell", CELLS)
def test_gradients_match_finite_differences_with_every_option(cell):
    extra = {"proj_size": 2} if cell == "lstm" else {}
    _, weights, inputs, gradients = make(cell, input_size=HIDDEN, num_layers=2, bidirectional=True, **extra)
    for absent in "weight_ih_l0", "weight_ih_l0_reverse", "bias_hh_l1", "bias_ih_l1_reverse":
        del weights[absent]
    random = np.random.default_rng(1)
    options = {"lengths": [6, 0, 3, 5], "resets": random.random((STEPS, BATCH)) < 0.25, "dropout": 0.3, "seed": 2**40}
    options |= {"cell_clip": (-0.3, 0.4)} if cell == "lstm" else {}

    def loss(name, change):
        def moved(arrays):
            return {key: value + change if key == name else value for key, value in arrays.items()}

        result = reference.run(cell, moved(weights), **moved(inputs), **options)
        return sum(np.vdot(getattr(result, key[1:]), value) for key, value in gradients.items())

    result = reference.run(cell, weights, **inputs, **options, **gradients)
    assert result.dweights.keys() == weights.keys()
    for name, gradient in (result.dweights | {name: getattr(result, f"d{name}") for name in inputs}).items():
        change = 1e-6 * random.standard_normal(gradient.shape)
        assert (loss(name, change) - loss(name, -change)) / 2 == pytest.approx(np.vdot(gradient, change), rel=1e-5)


@pytest.mark.parametrize("cell", CELLS)
def test_resets_cut_a_row_into_separate_sequences(cell):
    _, weights, inputs, _ = make(cell, num_layers=2, bidirectional=True)
    lengths, cuts = [6, 6, 4, 0], [[0], [2, 3, 5], [1, 4, 5], [0]]
    resets = np.array([[step in row for row in cuts] for step in range(STEPS)])
    got = reference.run(cell, weights, **inputs, lengths=lengths, resets=resets)
    forward = np.array([True, False] * 2)[:, None, None]
    for row, length in enumerate(lengths[:-1]):
        edges = sorted({0, length, *(step for step in cuts[row] if step < length)})
        for start, end in pairwise(edges):
            inherits = np.where(forward, start == 0 and 0 not in cuts[row], end == length)
            states = {name: inputs[name][:, [row]] * inherits for name in inputs.keys() - {"x"}}
            want = reference.run(cell, weights, inputs["x"][start:end, [row]], **states)
            assert_same(got.y[start:end, [row]], want.y)
            is_final = np.where(forward, end == length, start == 0)
            assert_same(got.hy[:, [row]] * is_final, want.hy * is_final)
        assert not got.y[length:, row].any()
    assert not got.y[:, -1].any()
    assert_same(got.hy[:, -1], inputs["hx"][:, -1])


def test_skip_input_feeds_every_gate():
    module, weights, inputs, _ = make("gru", input_size=HIDDEN)
    module.weight_ih_l0.data.copy_(torch.eye(HIDDEN).repeat(3, 1))
    del weights["weight_ih_l0"]
    assert_same(reference.run("gru", weights, inputs["x"]).y, module(torch.tensor(inputs["x"]))[0].detach())


def test_cell_is_clipped_where_it_is_read_and_not_where_it_is_stored():
    open_gates = {"weight_hh_l0": np.zeros((4, 1)), "bias_hh_l0": np.full(4, 50.0)}
    arguments = {"x": np.zeros((1, 3, 1)), "cx": [[[7.0], [0.5], [np.nan]]], "cell_clip": (-2, 0.5)}
    result = reference.run("lstm", open_gates, **arguments, dcy=np.ones((1, 3, 1)))
    np.testing.assert_allclose(result.cy.ravel(), [1.5, 1.5, np.nan])
    np.testing.assert_allclose(result.y.ravel(), np.tanh([0.5, 0.5, np.nan]))
    assert_same(result.dcx.ravel(), [0, 1, 0])
    assert_same(reference.run("lstm", open_gates, **arguments, clamp_nan=True).cy.ravel(), [1.5, 1.5, -1])


def test_dropout_mask_follows_its_formula():
    def mix(v):
        v %= 2**32
        v = (v ^ v >> 16) * 0x7FEB352D % 2**32
        v = (v ^ v >> 15) * 0x31848BAB % 2**32
        return v ^ v >> 16

    low, high, layer = 0x9ABCDEF0, 0x72345678, 2
    scale = reference.dropout_scale(0.25, high << 32 | low, layer, (7, 9, 40))
    for (step, row, unit), value in np.ndenumerate(scale):
        assert value == (mix(mix(mix(mix(mix(low ^ layer) + step) ^ high) + row) ^ unit) >= 2**30) / 0.75
    assert scale.mean() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("p", [0.5, 1.0])
def test_dropout_acts_between_layers_only(p):
    _, weights, inputs, _ = make("gru", num_layers=2, bidirectional=True)
    first, second = ({k.replace(tag, "_l0"): v for k, v in weights.items() if tag in k} for tag in ("_l0", "_l1"))
    between = reference.run("gru", first, inputs["x"]).y
    want = reference.run("gru", second, between * reference.dropout_scale(p, 5, 0, between.shape))
    assert_same(reference.run("gru", weights, inputs["x"], dropout=p, seed=5).y, want.y)


def test_bad_arguments_are_named():
    _, weights, inputs, _ = make("gru")
    with pytest.raises(ValueError, match="cell must be"):
        reference.run("elman", weights, inputs["x"])
    with pytest.raises(ValueError, match="hx must have shape"):
        reference.run("gru", weights, inputs["x"], inputs["hx"][:, :1])
    with pytest.raises(ValueError, match="cell_clip needs an LSTM"):
        reference.run("gru", weights, inputs["x"], cell_clip=(-1, 1))


def test_relative_error():
    assert relative_error(torch.tensor([3.0, 4.5]), np.array([3.0, 4.0])) == pytest.approx(0.1)
    assert relative_error(torch.zeros(2), torch.zeros(2)) == 0
    assert relative_error(torch.ones(2), torch.zeros(2)) == math.inf
    assert relative_error(torch.tensor([1.0, math.nan]), torch.ones(2)) == math.inf
    with pytest.raises(ValueError, match="shape"):
        relative_error(torch.ones(2, 1), torch.ones(2))


@pytest.mark.parametrize(
    ("error", "baseline", "dtype", "tf32", "verdict"),
    [
        (9e-4, 0, torch.float32, True, True),
        (9e-4, 4e-4, torch.float32, False, False),
        (9e-6, 0, torch.float32, False, True),
        (2e-3, 1e-3, torch.float16, False, True),
        (2.1e-3, 1e-3, torch.float16, False, False),
        (9e-3, 0, torch.bfloat16, False, True),
        (math.inf, math.inf, torch.float16, False, False),
    ],
)
def test_accuracy_rule(error, baseline, dtype, tf32, verdict):
    assert is_accurate(error, baseline, dtype, tf32=tf32) == verdict
