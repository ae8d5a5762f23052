"""Modules and inputs for a workload, bound into calls that take no arguments."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import ostinato
from ostinato.cli.bench.workloads import DTYPES, Workload

RESET_RATE = 0.03


@dataclass(frozen=True)
class Inputs:
    """Time-major and padded; `packed` says that the module is to get them as a PackedSequence."""

    x: Tensor
    dy: Tensor
    states: tuple[Tensor, ...]
    lengths: Tensor | None
    resets: Tensor | None
    packed: bool

    def for_torch(self) -> "Inputs":
        """The nearest call that torch.nn can express."""
        return replace(self, resets=None, packed=self.lengths is not None)


class Contender:
    """A module bound to its inputs. `infer` and `train` are the calls to measure."""

    def __init__(self, module: torch.nn.RNNBase, inputs: Inputs) -> None:
        self.module = module
        x, self.dy = inputs.x, inputs.dy
        self.options = {} if inputs.resets is None else {"resets": inputs.resets}
        self.packing: PackedSequence | None = None
        if inputs.lengths is not None and inputs.packed:
            self.packing = pack_padded_sequence(x, inputs.lengths.cpu())
            x, self.dy = self.packing.data, pack_padded_sequence(self.dy, inputs.lengths.cpu()).data
        elif inputs.lengths is not None:
            self.options["lengths"] = inputs.lengths

        x, *states = (tensor.detach().requires_grad_() for tensor in (x, *inputs.states))
        self.input = x if self.packing is None else PackedSequence(x, self.packing.batch_sizes)
        self.hx = states[0] if len(states) == 1 else tuple(states) or None
        self.leaves = dict(zip(("x", "hx", "cx"), (x, *states), strict=False)) | dict(module.named_parameters())

    def infer(self) -> list[Tensor]:
        """The output and the final states, in eval mode and without autograd."""
        with torch.no_grad():
            return self._forward(training=False)

    def bound_for_inference(self) -> Callable[[], Any]:
        """The module's call alone, to repeat under `torch.no_grad`. It lasts until the next call that trains."""
        return partial(self.module.eval(), self.input, self.hx, **self.options)

    def train(self) -> tuple[list[Tensor], tuple[Tensor, ...]]:
        """The output and the final states, and the gradient of each of `leaves`."""
        outputs = self._forward(training=True)
        gradients = torch.autograd.grad(outputs[0], list(self.leaves.values()), self.dy)
        # A live autograd graph would tie the leaves to this stream, and break a later capture on another.
        return [output.detach() for output in outputs], gradients

    def explain(self, *, training: bool) -> ostinato.Explanation:
        """What `ostinato.explain` says of `train` or `infer`."""
        with torch.set_grad_enabled(training):
            return ostinato.explain(self.module.train(training), self.input, self.hx, **self.options)

    def padded(self, sequence: Tensor) -> Tensor:
        """An output or an input gradient as [steps, batch, width]."""
        if self.packing is None:
            return sequence
        return pad_packed_sequence(PackedSequence(sequence, self.packing.batch_sizes))[0]

    def _forward(self, *, training: bool) -> list[Tensor]:
        if self.module.training != training:
            self.module.train(training)
        y, state = self.module(self.input, self.hx, **self.options)
        return [y if self.packing is None else y.data, *(state if isinstance(state, tuple) else (state,))]


@contextmanager
def precision(workload: Workload) -> Iterator[None]:
    """Set PyTorch's TF32 switch as the workload asks, for both sides."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=workload.tf32), warnings.catch_warnings():
        # PyTorch flattens every dtype's weights but bfloat16's, and then warns about those on each call.
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
        warnings.filterwarnings("ignore", "LSTM with projections is not supported with oneDNN")
        yield


def draw_inputs(workload: Workload, device: torch.device | str, seed: int = 0) -> Inputs:
    """Random inputs and a dense output gradient. Only a one-step workload has initial states."""
    generator = torch.Generator(device).manual_seed(seed)
    steps, batch, lengths = workload.steps, workload.batch, workload.lengths

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=DTYPES[workload.dtype])

    state_widths = [workload.state_width, workload.hidden] if workload.cell == "lstm" else [workload.hidden]
    resets = torch.rand(steps, batch, generator=generator, device=device) < RESET_RATE
    return Inputs(
        x=normal(steps, batch, workload.input),
        dy=normal(steps, batch, workload.output_width),
        states=tuple(normal(workload.scans, batch, width).tanh() for width in state_widths) if steps == 1 else (),
        lengths=None if lengths is None else torch.tensor(lengths, device=device),
        resets=resets if workload.extra == "resets" else None,
        packed=workload.extra == "packed",
    )


def build_module(library: ModuleType, workload: Workload, like: Tensor) -> torch.nn.RNNBase:
    """The workload's module from `ostinato` or `torch.nn`, with the device and dtype of `like`."""
    kind, options = {"lstm": (library.LSTM, {"proj_size": workload.proj}), "gru": (library.GRU, {})}.get(
        workload.cell, (library.RNN, {"nonlinearity": workload.cell})
    )
    return kind(
        workload.input,
        workload.hidden,
        num_layers=workload.layers,
        bidirectional=workload.bidirectional,
        device=like.device,
        dtype=like.dtype,
        **options,
    )


def build_contenders(workload: Workload, inputs: Inputs, seed: int = 0) -> tuple[Contender, Contender]:
    """Ours and torch.nn's, with equal weights. torch.nn flattens its own for cuDNN when it is built."""
    torch.manual_seed(seed)
    baseline = build_module(torch.nn, workload, inputs.x)
    ours = build_module(ostinato, workload, inputs.x)
    ours.load_state_dict(baseline.state_dict())
    return Contender(ours, inputs), Contender(baseline, inputs.for_torch())
