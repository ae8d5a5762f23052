"""torch.onnx.export, checked in onnxruntime."""

import onnxruntime
import pytest
import torch
from torch import nn

import ostinato
from support.models import DEVICE, HIDDEN, assert_close, draw, draw_masks, stepper, tagger

STEPS, BATCH = torch.export.Dim("steps"), torch.export.Dim("batch")


def export(model, inputs, shapes):
    """The recurrent nodes, and a function that runs the graph."""
    proto = torch.onnx.export(model.eval(), (), kwargs=inputs, dynamic_shapes=shapes, verbose=False).model_proto
    session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])

    def run(**inputs):
        outputs = session.run(None, {name: tensor.cpu().numpy() for name, tensor in inputs.items()})
        return [torch.from_numpy(output) for output in outputs]

    return [node.op_type for node in proto.graph.node if node.op_type in ("LSTM", "GRU", "RNN")], run


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ({"bidirectional": True, "dropout": 0.5}, ["LSTM"] * 2),
        ({"kind": ostinato.GRU, "layers": 1, "skip_input": True, "bias": "recurrent"}, ["GRU"]),
        ({"kind": ostinato.RNN, "layers": 1, "nonlinearity": "relu", "bidirectional": True}, ["RNN"]),
    ],
)
def test_native_nodes_take_any_length_and_lengths(options, nodes):
    model, shapes = tagger(**options), {"x": {0: STEPS, 1: BATCH}, "lengths": {0: BATCH}}
    found, run = export(model, {"x": draw(), "lengths": draw_masks()["lengths"]}, shapes)
    assert found == nodes
    inputs = {"x": draw(12, 4), "lengths": draw_masks(12, 4)["lengths"]}
    with ostinato.algorithm("loop"):
        assert_close(run(**inputs), model(**inputs))


def test_an_accelerated_batch_first_model_takes_states():
    model = tagger(nn.GRU, batch_first=True)
    inputs = {"x": draw(3, 9), "hx": torch.randn(2, 3, HIDDEN, device=DEVICE)}
    want = model(**inputs)
    found, run = export(ostinato.accelerate(model), inputs | {"x": draw(3, 5)}, {"x": {1: STEPS}, "hx": None})
    assert found == ["GRU"] * 2
    assert_close(run(**inputs), want)


def test_unbatched_cells():
    model, x = stepper(ostinato.RNNCell), draw(2)
    with ostinato.algorithm("loop"):
        assert_close(export(model, {"x": x}, None)[1](x=x), model(x))


@pytest.mark.parametrize("name", ["resets", "proj_size", "cell_clip"])
def test_what_onnx_cannot_express_raises(name):
    model = tagger(**{"proj_size": {name: 5}, "cell_clip": {name: (-1, 1)}}.get(name, {}))
    inputs = {"x": draw()} | ({name: draw_masks()[name]} if name == "resets" else {})
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"cannot express .*{name}"):
        export(model, inputs, None)
