"""Other CPU engines, where they are installed: each runs the module's ONNX export, on its own RNN nodes."""

import logging
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from ostinato.cli.bench.contenders import Inputs
from ostinato.cli.bench.timing import time_eager
from ostinato.cli.bench.workloads import Workload
from ostinato.testing.accuracy import relative_error

LARGEST_ERROR = 1e-4  # their activations are rougher than ours; a peer beyond this is not computing the same


def _onnx_runtime(model: bytes, arrays: list[Any]) -> Callable[[], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return partial(
        session.run, None, {own.name: array for own, array in zip(session.get_inputs(), arrays, strict=True)}
    )


def _openvino(model: bytes, arrays: list[Any]) -> Callable[[], Any]:
    import openvino

    core, options = (
        openvino.Core(),
        {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()},
    )
    request = core.compile_model(core.read_model(model), "CPU", options).create_infer_request()
    return partial(request.infer, arrays, share_inputs=True, share_outputs=True)


PEERS = {"ONNX Runtime": ("onnxruntime", _onnx_runtime), "OpenVINO": ("openvino", _openvino)}


def installed_peers() -> dict[str, str]:
    """Each one's package."""
    return {name: package for name, (package, _) in PEERS.items() if find_spec(package) and find_spec("onnxscript")}


def time_peers(workload: Workload, module: torch.nn.RNNBase, inputs: Inputs, seconds: float) -> dict[str, float]:
    """Milliseconds of inference. They get no resets, and in place of ragged sequences as many of the mean length."""
    if workload.dtype != "float32" or workload.proj or not installed_peers():
        return {}
    x, states = inputs.x[: round(workload.positions / workload.batch)], inputs.states
    arguments = (x, states if len(states) > 1 else states[0]) if states else (x,)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        model: Any = torch.onnx.export(module.eval(), arguments, verbose=False)
        expected = module(*arguments)[0]
    times = {}
    for name in installed_peers():
        call = PEERS[name][1](model.model_proto.SerializeToString(), [tensor.numpy() for tensor in (x, *states)])
        if (error := relative_error(torch.tensor(call()[0]), expected)) > LARGEST_ERROR:
            raise RuntimeError(f"{name}'s output differs from ours by {error:.1e}")
        times[name] = time_eager(call, seconds)
        del call  # or its threads would spin beside the next one's
    return times
