"""torch.onnx.export, checked in onnxruntime."""

import contextlib
import io

import onnx
import pytest
import torch
from torch import nn

import ostinato
from ostinato.cells.primitives import PRIMITIVES
from support.exports import loaded
from support.models import DEVICE, HIDDEN, assert_close, draw, draw_masks, dynamic_shapes, stepper, tagger


def export(model, inputs, shapes=None):
    return loaded(torch.onnx.export(model, (), kwargs=inputs, dynamic_shapes=shapes, verbose=False).model_proto)


def layer_norm_lstm(*sizes, **options):
    return ostinato.Recurrent(ostinato.cells.layer_norm_lstm, *sizes, **options)


@pytest.mark.parametrize(
    ("options", "masks", "nodes"),
    [
        ({"layers": 2, "bidirectional": True, "dropout": 0.5}, ["lengths"], ["LSTM"] * 2),
        ({"kind": ostinato.GRU, "skip_input": True, "bias": "recurrent", "reverse": True}, ["lengths"], ["GRU"]),
        ({"kind": ostinato.RNN, "nonlinearity": "relu", "heads": 2, "recurrent_dropout": 0.5}, [], ["RNN"]),
        ({"bidirectional": True, "proj_size": 5}, ["lengths", "resets"], ["Scan"] * 2),
        ({"cell_clip": (-0.1, 0.2), "zoneout": 0.3, "reverse": True}, ["resets"], ["Scan"]),
        ({"kind": layer_norm_lstm}, ["lengths"], ["Scan"]),
    ],
)
def test_one_graph_takes_any_batch_and_length(options, masks, nodes):
    def inputs(*shape):
        return {"x": draw(*shape)} | {name: mask for name, mask in draw_masks(*shape).items() if name in masks}

    model = tagger(**{"layers": 1} | options).eval()
    found, run = export(model, inputs(5, 3), dynamic_shapes(inputs(5, 3)))
    assert found == nodes
    for given in (inputs(12, 4), inputs(1, 1)):
        with ostinato.algorithm("loop"):
            assert_close(run(*given.values()), model(**given))


@pytest.mark.parametrize(("options", "node"), [({}, "LSTM"), ({"proj_size": 5}, "Scan")])
def test_chunks_that_pass_the_state_on_equal_the_whole_sequence(options, node):
    model, x = tagger(nn.LSTM, 1, batch_first=True, **options).eval(), draw(2, 9)
    want, (steps, batch) = model(x), torch.export.dims("steps", "batch")
    states = tuple(map(torch.zeros_like, want[1:]))
    inputs, shapes = {"x": draw(2, 5), "hx": states}, {"x": {0: batch, 1: steps}, "hx": ({1: batch},) * 2}
    found, run = export(ostinato.accelerate(model), inputs, shapes)
    assert found == [node]
    outputs = []
    for chunk in x.split([1, 6, 2], 1):
        y, *states = run(chunk, *states)
        outputs.append(y)
    assert_close([torch.cat(outputs, 1), *states], want)


@pytest.mark.parametrize(("kind", "node"), [(ostinato.GRU, "GRU"), (ostinato.LSTM, "Scan")])
def test_all_states_from_an_exported_program(kind, node):
    module, x = kind(HIDDEN, HIDDEN, batch_first=True, device=DEVICE).eval(), torch.randn(3, 5, HIDDEN, device=DEVICE)
    found, run = export(torch.export.export(module, (x,), {"return_all_states": True}), None)
    y, states = module(x, return_all_states=True)
    assert found == [node]
    assert_close(run(x), [y, *states] if kind is ostinato.LSTM else [y, states])


@pytest.mark.parametrize(("dtype", "nodes"), [(torch.float32, ["RNN"] * 2), (torch.float64, [])])
def test_unbatched_cells(dtype, nodes):
    model, x = stepper(ostinato.RNNCell).to(dtype).eval(), draw(2).to(dtype)
    found, run = export(model, {"x": x})
    assert found == nodes
    with ostinato.algorithm("loop"):
        assert_close(run(x), model(x))


class EveryPrimitive(nn.Module):
    def forward(self, first, second):
        masks, results = [first < 0.5, second < 0.5], []
        for primitive in PRIMITIVES.values():
            operands = [*masks[: primitive.mask_operands], first, second, first]
            for count in (3, 2, 1):
                with contextlib.suppress(TypeError):  # it takes fewer
                    results.append(primitive.pytorch(*operands[:count]).float())
                    break
        assert len(results) == len(PRIMITIVES)
        return results


def test_every_primitive_of_a_cell_translates():
    model, first, second = EveryPrimitive().eval(), torch.rand(3, 8), torch.rand(3, 8)
    assert_close(export(model, {"first": first, "second": second})[1](first, second), model(first, second))


@pytest.mark.filterwarnings("ignore")
def test_the_torchscript_exporter_takes_what_torch_nn_can_express():
    model, x, file = tagger(ostinato.GRU, 1).eval(), draw(9, 3), io.BytesIO()
    torch.onnx.export(model, (draw(),), file, dynamo=False, input_names=["x"], dynamic_axes={"x": [0]})
    found, run = loaded(onnx.load_from_string(file.getvalue()))
    assert found == ["GRU"]
    assert_close(run(x), model(x))
    with pytest.raises(ostinato.UnsupportedError, match=r"has no reverse.*dynamo=True"):
        torch.onnx.export(tagger(reverse=True), (x,), file, dynamo=False)
