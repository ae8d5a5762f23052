"""Running an ONNX graph."""

import onnxruntime
import torch


def loaded(proto):
    """The nodes that run over time, and a function that runs the graph."""
    session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])

    def run(*inputs):
        arrays = {own.name: t.detach().cpu().numpy() for own, t in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, arrays)]

    return [node.op_type for node in proto.graph.node if node.op_type in ("LSTM", "GRU", "RNN", "Scan")], run
