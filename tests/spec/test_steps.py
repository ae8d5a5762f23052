"""A step's description: its stored form, and the forms that the engine runs as dense."""

import json
from dataclasses import replace

import pytest
import torch

import ostinato
from ostinato import cells
from ostinato.cells.freezing import freeze, thaw
from ostinato.nn.lowering import dense_weights, sources_of
from ostinato.spec.network import Network
from ostinato.spec.options import network_for
from ostinato.spec.step import Step
from ostinato.spec.storage import network_from, network_text

OPTIONS = [{}, {"heads": 2}, {"zoneout": 0.25}, {"recurrent_dropout": 0.5, "reverse": True}, {"cell_clip": (-1.0, 2.0)}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_network_survives_its_text(options):
    network = network_for("LSTM", 3, 4, 2, "input", **options)
    loaded = network_from(network_text(network))
    assert replace(loaded, step=replace(loaded.step, cell=network.cell)) == network
    assert freeze(loaded.cell, 4) == freeze(network.cell, 4)


def test_a_later_format_is_refused_by_name():
    for load, text in ((network_from, network_text(network_for("GRU", 3, 4))), (thaw, freeze(cells.GRU, 4))):
        with pytest.raises(ValueError, match="later release"):
            load(json.dumps(json.loads(text) | {"version": 99}))


def test_a_step_without_products_has_no_recurrent_weight_and_runs_with_zeros():
    network = Network(Step(cells.GRU, 4), 3)
    assert list(network.weight_shapes) == ["weight_ih_l0", "bias_ih_l0", "bias_hh_l0"]
    weights = [torch.randn(shape) for shape in network.weight_shapes.values()]
    dense = dense_weights(weights, sources_of(network), weights[0])
    torch.testing.assert_close(dense, [weights[0], torch.zeros(12, 4), *weights[1:]])


def test_an_option_that_is_assigned_later_takes_effect():
    module, x = ostinato.LSTM(3, 4), 9 * torch.randn(6, 2, 3)
    clipped = ostinato.LSTM(3, 4, cell_clip=(-0.1, 0.1))
    clipped.load_state_dict(module.state_dict())
    module(x)
    module.cell_clip = -0.1, 0.1
    torch.testing.assert_close(module(x), clipped(x))
