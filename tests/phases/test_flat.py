"""Flat weight buffers, against offsets worked out independently."""

import copy
from itertools import product

import numpy as np
import pytest
import torch

import ostinato
from ostinato import phases
from support.cases import CELLS, Case, assert_identical, build_module

MIOPEN_GATES = {"lstm": "ifog", "gru": "zrn", "tanh": "h", "relu": "h"}
TORCH_GATES = {"lstm": "ifgo", "gru": "rzn", "tanh": "h", "relu": "h"}


@pytest.mark.parametrize(("cell", "directions", "skip"), list(product(CELLS[:3], (1, 2), (False, True))))
def test_miopen_offsets(cell, directions, skip):
    hidden, layers, inputs = 3, 3, 3 if skip else 5
    options = {"layers": layers, "bidirectional": directions == 2, "skip_input": skip}
    module = build_module(Case(cell, input_size=inputs, hidden_size=hidden, **options))
    flat, gates = ostinato.to_flat(module, "miopen"), len(TORCH_GATES[cell])
    span, first = directions * gates * hidden, 0 if skip else inputs

    def base(layer):
        return span * (first + hidden + (layer - 1) * (directions + 1) * hidden) if layer else 0

    assert len(flat) == base(layers) + 2 * layers * span
    for layer, direction, gate in product(range(layers), range(directions), range(gates)):
        width, block = directions * hidden if layer else first, (direction * gates + gate) * hidden
        offsets = {
            "weight_hh": base(layer) + span * width + block * hidden,
            "bias_ih": base(layers) + 2 * layer * span + block,
            "bias_hh": base(layers) + (2 * layer + 1) * span + block,
        } | ({"weight_ih": base(layer) + block * width} if width else {})
        for kind, offset in offsets.items():
            weight = getattr(module, f"{kind}_l{layer}{'_reverse' * direction}")
            want = weight.chunk(gates)[TORCH_GATES[cell].index(MIOPEN_GATES[cell][gate])].flatten()
            assert torch.equal(flat[offset : offset + len(want)], want)


@pytest.mark.parametrize("bias", [True, False])
def test_cudnn_has_each_direction_s_matrices_and_then_always_both_biases(bias):
    module = torch.nn.LSTM(5, 3, 2, bias=bias, bidirectional=True, proj_size=2)
    matrices, biases = ([p.flatten() for p in module.parameters() if p.dim() == rank] for rank in (2, 1))
    assert torch.equal(ostinato.to_flat(module, "cudnn"), torch.cat(matrices + (biases or [torch.zeros(8 * 12)])))


@pytest.mark.parametrize("layout", ["cudnn", "miopen"])
@pytest.mark.parametrize("bias", [True, False, "input", "recurrent"])
@pytest.mark.parametrize("cell", CELLS[:3])
def test_round_trip(cell, bias, layout):
    case = Case(cell, bias=bias, layers=2, bidirectional=True, skip_input=cell == "gru", input_size=16)
    source, target = build_module(case), build_module(case)
    flat = ostinato.to_flat(source, layout).double()
    assert not flat.requires_grad
    ostinato.load_flat(target, flat, layout)
    flat.zero_()
    assert_identical(target.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("options", "flat", "layout", "message"),
    [
        ({}, torch.ones(503), "miopen", "504 elements, but flat has 503"),
        ({}, torch.ones(505), "cudnn", "504 elements, but flat has 505"),
        ({}, torch.ones(2, 252), "cudnn", r"1-D .* shape \[2, 252\]"),
        ({}, torch.ones(504).long(), "cudnn", "floating-point"),
        ({}, torch.ones(504), "onnx", "layout must be"),
        ({"bias": False}, torch.ones(504), "miopen", "408 elements, but flat has 504"),
        ({"bias": "input"}, torch.ones(504), "cudnn", "bias_hh_l0 that is not zero"),
        ({"proj_size": 2}, torch.ones(504), "miopen", "cannot hold a projection"),
    ],
)
def test_a_refused_buffer_changes_nothing(options, flat, layout, message):
    module = ostinato.LSTM(5, 3, 2, bidirectional=True, **options)
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(ValueError, match=message):
        ostinato.load_flat(module, flat, layout)
    assert_identical(module.state_dict(), before)


def test_a_parametrised_weight_can_be_read_but_not_loaded():
    module = ostinato.GRU(2, 3)
    want = ostinato.to_flat(module, "cudnn")
    torch.nn.utils.parametrizations.weight_norm(module, "weight_hh_l0")
    torch.testing.assert_close(ostinato.to_flat(module, "cudnn"), want)
    with pytest.raises(ValueError, match="weight_hh_l0 is computed from other parameters"):
        ostinato.load_flat(module, want, "cudnn")


def test_a_module_may_have_numpy_sizes():
    assert len(ostinato.to_flat(torch.nn.LSTM(3, 4, np.int64(2)), "cudnn")) == 304


@pytest.mark.parametrize("call", [phases.flatten_weights, phases.unflatten_weights])
def test_a_module_is_no_description(call):
    with pytest.raises(TypeError, match="must be a Description, got GRU"):
        call(ostinato.GRU(2, 3), {}, "cudnn")


def test_other_modules_are_refused():
    with pytest.raises(TypeError, match="got LSTMCell"):
        ostinato.to_flat(ostinato.LSTMCell(2, 3), "cudnn")
