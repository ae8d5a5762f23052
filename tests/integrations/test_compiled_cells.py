"""Users' cells and the layer options under `torch.compile` and `torch.export`."""

import io

import pytest
import torch

import ostinato
from ostinato.engine.choice import Choice
from support.cases import LOOP
from support.standard import DEVICE
from support.user_cells import CellCase, CellTrial, minimal_gated

OPTIONS = {"layout": "both", "heads": 2, "recurrent_dropout": 0.4, "zoneout": 0.3, "all_states": True}


@pytest.mark.parametrize(
    "case",
    [
        CellCase("layer_norm_lstm", dtype=torch.float64, bidirectional=True, batch_first=True, **OPTIONS),
        CellCase("GRU", dtype=torch.float64, reverse=True, initial_states=False, **OPTIONS),
        CellCase("LSTM", dtype=torch.float64, proj_size=6, heads=2),
    ],
    ids=str,
)
def test_one_graph(case):
    torch.compiler.reset()
    trial = CellTrial(case)
    with torch._dynamo.config.patch(allow_rnn=case.cell.isupper()):
        trial.check(LOOP, torch.compile(trial.module, backend="aot_eager", fullgraph=True))


def test_the_kernels_keep_their_statistics_through_the_operator():
    torch.compiler.reset()
    trial = CellTrial(CellCase("gate_norm_lstm", 4, batch=2, steps=2, device=DEVICE))
    trial.check(Choice("persistent"), torch.compile(trial.module, backend="aot_eager", fullgraph=True))


def test_cells_with_one_name_do_not_share_a_graph():
    def scaled(scale):
        torch.manual_seed(0)
        return ostinato.Recurrent(ostinato.cell(gates=1, states=1)(lambda x, r, state: (scale * (x[0] + r[0]),)), 4, 4)

    torch.compiler.reset()
    run, x = torch.compile(lambda layer, x: layer(x)[0], backend="aot_eager", fullgraph=True), torch.randn(1, 2, 4)
    with ostinato.algorithm("loop"):
        torch.testing.assert_close(run(scaled(3.0), x), 3 * run(scaled(1.0), x))


def test_an_exported_cell_survives_saving():
    layer, x, file = ostinato.Recurrent(minimal_gated, 4, 4), torch.randn(3, 2, 4), io.BytesIO()
    with ostinato.algorithm("loop"):
        torch.export.save(torch.export.export(layer, (x,)), file)
        torch.testing.assert_close(torch.export.load(file).module()(x), layer(x))
