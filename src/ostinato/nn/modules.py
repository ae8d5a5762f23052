"""LSTM, GRU and RNN."""

import operator
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx import Proxy
from torch.nn.utils.parametrize import is_parametrized
from torch.nn.utils.rnn import PackedSequence

from ostinato import checks
from ostinato.checks import ArgumentError, Lengths
from ostinato.engine.run import Request, needs_gradients
from ostinato.errors import UnsupportedError
from ostinato.frames import runs_eagerly, untraced
from ostinato.internals import is_symbolic, is_transformed
from ostinato.network import Network, clip_bounds, network_for
from ostinato.nn.familiar import run_if_familiar
from ostinato.nn.options import by_step, with_dropout_states, with_full_matrices, without_dropout_states
from ostinato.nn.serving import Prepared, as_fx_leaf, current_weights, route_for, serve
from ostinato.sequences import Sequences
from ostinato.tooling.tracing import can_trace, run_traced

# One private tuple, since subclasses of `torch.nn`'s modules often have attributes with these names.
VARIATION_NAMES = ("reverse", "heads", "recurrent_dropout", "zoneout")
PLAIN = (False, 1, 0.0, 0.0)
# By how many elements a batch-first output must exceed the input, for a copy of the input to repay the long host path.
LEAST_SAVING = 2**23


class SequenceModule(nn.RNNBase):
    """What the modules share. One without the options below has the attributes of its `torch.nn` namesake."""

    skip_input = False
    cell_clip: tuple[float, float] | None = None
    clamp_nan = False
    _bias_position = 3
    _variation = PLAIN

    def __init__(
        self,
        *args: Any,
        skip_input: bool = False,
        cell_clip: tuple[float, float] | None = None,
        clamp_nan: bool = False,
        reverse: bool = False,
        heads: int = 1,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        """As in `torch.nn`, and:

        bias: also "input" or "recurrent", for that bias alone.
        skip_input: layer 0 has no input matrix, and adds the input itself to every gate.
        cell_clip: (low, high) bounds on an LSTM's c where it is read. The returned c is not clipped.
        clamp_nan: the clip turns a NaN into `low`, instead of passing it on.
        reverse: every layer runs from a sequence's last step to its first.
        heads: the recurrent weights are block-diagonal, with this many blocks in each gate.
        recurrent_dropout: in training, drops units of h from the recurrent product, with one mask a sequence.
        zoneout: the probability that a unit keeps its states through a step of training.
        """
        position = self._bias_position
        bias = args[position] if len(args) > position else kwargs.get("bias")
        if isinstance(bias, str) and len(args) > position:
            args = (*args[:position], True, *args[position + 1 :])
        elif isinstance(bias, str):
            kwargs["bias"] = True
        super().__init__(*args, **kwargs)
        if isinstance(bias, str) or skip_input or cell_clip is not None or clamp_nan:
            self.bias = bias if isinstance(bias, str) else self.bias  # type: ignore[assignment, has-type]
            self.skip_input, self.clamp_nan = bool(skip_input), bool(clamp_nan)
            self.cell_clip = None if cell_clip is None else clip_bounds(cell_clip)
            self._keep_only(self._network().weight_shapes)
        rates = checks.probability("recurrent_dropout", recurrent_dropout), checks.probability("zoneout", zoneout)
        if (variation := (bool(reverse), operator.index(heads), *rates)) != PLAIN:
            self._variation = variation
            if self._network().heads > 1:
                self._create_parameters(self.weight_hh_l0.device, self.weight_hh_l0.dtype)  # type: ignore[arg-type]

    def _create_parameters(self, device: Any, dtype: torch.dtype | None) -> None:
        """In place of those of `torch.nn`."""
        network = self._network()
        self._keep_only(())
        for name, shape in network.weight_shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        self._flat_weights_names = list(network.weight_shapes)
        self._all_weights = [[key.name for key in own] for _, own in groupby(network.weight_keys, lambda key: key[1:])]
        self.reset_parameters()

    def _keep_only(self, names: Collection[str]) -> None:
        for name in set(self._parameters) - set(names):
            delattr(self, name)
        self._flat_weights_names = list(names)
        self._all_weights: list[list[str]] = [[name for name in own if name in names] for own in self._all_weights]

    @untraced
    def _network(self) -> Network:
        return network_for(*self._network_arguments())

    def _extension(self) -> str:
        """An option that `torch.nn` lacks, in either mode, or an empty string."""
        return next(iter(self._varied()), self._network().extension)

    def _varied(self) -> dict[str, Any]:
        options = zip(VARIATION_NAMES, self._variation, PLAIN, strict=True)
        return {name: value for name, value, plain in options if value != plain}

    @property
    def _network_mode(self) -> str:
        """A subclass of `torch.nn.LSTM` or `GRU` may have its own use for `mode`, which their forward never reads."""
        return self.mode

    def _network_arguments(self, all_states: bool = False) -> tuple[Any, ...]:
        arguments = (
            self._network_mode,
            self.input_size,
            self.hidden_size,
            int(self.num_layers),
            self.bias,
            self.bidirectional,
            int(self.proj_size),
            self.skip_input,
            self.cell_clip,
            self.clamp_nan,
        )
        if all_states or self._variation != PLAIN:
            return (*arguments, *self._variation, self.training, all_states)
        return arguments

    def extra_repr(self) -> str:
        options = [
            f"{name}={value}" for name in ("skip_input", "cell_clip", "clamp_nan") if (value := getattr(self, name))
        ]
        options += [f"{name}={value}" for name, value in self._varied().items()]
        return ", ".join([super().extra_repr(), *options])

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read each parameter where it is."""

    # torch.nn keeps a second list of the weights. It would hold on to the tensors of a parametrization or of
    # `functional_call`, which breaks `deepcopy` and export, so here it is made on demand.
    @property
    def _flat_weights(self) -> Any:
        return tuple(getattr(self, name, None) for name in self._flat_weights_names)  # so that a write to it raises

    @_flat_weights.setter
    def _flat_weights(self, weights: list[Any]) -> None:
        for name, weight in zip(self._flat_weights_names, weights, strict=False):
            if weight is not getattr(self, name, None) and not is_parametrized(self, name):
                raise UnsupportedError(f"ostinato reads each weight by name: assign to {name}, not to _flat_weights")

    def __setattr__(self, name: str, value: Any) -> None:
        super(nn.RNNBase, self).__setattr__(name, value)  # RNNBase only writes to its list

    def _init_flat_weights(self) -> None:
        vars(self).update(_flat_weights=[], _flat_weight_refs=[])

    def _weights_have_changed(self) -> bool:
        return False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._init_flat_weights()

    def forward(
        self,
        input: Any,
        hx: Any = None,
        *,
        lengths: Lengths = None,
        resets: Tensor | None = None,
        return_all_states: bool = False,
    ) -> Any:
        """As in `torch.nn`, and:

        lengths: each sequence's number of steps, in any order and on either device. Output past the end is zero.
        resets: a mask shaped like the input without its last axis, true where a new sequence starts.
        return_all_states: each state comes back for every step, as [steps, layers * directions, batch, width].
        """
        if isinstance(input, Proxy):
            options = {"lengths": lengths, "resets": resets, "return_all_states": return_all_states}
            return as_fx_leaf(self, SequenceModule.forward, input, hx, **options)
        if (is_compiling() or is_symbolic(input)) and can_trace(input):
            return self._run_traced(input, hx, lengths, resets, bool(return_all_states))
        return self._run_eagerly(input, hx, lengths, resets, return_all_states)

    def _unpack_states(self, hx: Any) -> list[Any]:
        return checks.unpack_states(hx, 2 if self._network_mode == "LSTM" else 1)

    def _pack_states(self, states: Sequence[Tensor]) -> Any:
        return tuple(states) if len(states) > 1 else states[0]

    def _run_traced(self, x: Any, hx: Any, lengths: Lengths, resets: Tensor | None, all_states: bool) -> Any:
        checks.require_tensor("input", x)
        _, heads, recurrent_dropout, zoneout = self._variation
        names, initial, directions = self._flat_weights_names, self._unpack_states(hx), 2 if self.bidirectional else 1
        weights = with_full_matrices(current_weights(self, names), names, heads)
        batch_major, drops = self.batch_first and x.dim() == 3, self.training and recurrent_dropout > 0
        if drops:
            shape = (self.num_layers * directions, *checks.padded_shape(x, batch_major)[1], self.hidden_size)
            initial = with_dropout_states(initial, shape, x, recurrent_dropout)
        options = self._network_arguments(all_states), self.batch_first, self._dropout_now()
        output, *states = run_traced(*options, x, initial, weights, lengths, resets, self.training and zoneout > 0)
        states = without_dropout_states(states) if drops else states
        output = _lying_time_major(output) if batch_major else output
        return output, self._pack_states(
            [by_step(own, directions, batch_major) for own in states] if all_states else states
        )

    def _dropout_now(self) -> float:
        if not (self.training and self.num_layers > 1):
            return 0.0
        if not 0 <= self.dropout <= 1:  # it may have been assigned
            raise ArgumentError(f"dropout must be a number from 0 to 1, got {self.dropout!r}")
        return float(self.dropout)

    @runs_eagerly
    def _run_eagerly(self, input: Any, hx: Any, lengths: Lengths, resets: Tensor | None, all_states: bool) -> Any:
        if not (all_states or self._dropout_now()):
            network = self._network()
            masks = {name: mask for name, mask in (("lengths", lengths), ("resets", resets)) if mask is not None}
            if results := run_if_familiar(self, network, network.weight_shapes, self.batch_first, input, hx, **masks):
                return self._as_in_torch(results[0]), self._pack_states(results[1:])
        prepared = self._prepare(input, hx, lengths, resets, all_states)
        output, *states = serve(prepared)
        if self._network().recurrent_dropout:
            states = without_dropout_states(states)
        if all_states:
            states = [_history_by_step(history, prepared.request) for history in states]
        if isinstance(input, PackedSequence):
            output = PackedSequence(output, *input[1:])
            if input.unsorted_indices is not None:
                states = [state.index_select(-2, input.unsorted_indices) for state in states]
        else:
            output = output.transpose(0, 1) if prepared.is_transposed else self._as_in_torch(output)
        return output, self._pack_states(states)

    @untraced
    def _as_in_torch(self, output: Tensor) -> Tensor:
        needs_copy = self.batch_first and output.dim() == 3 and output.is_contiguous() and 1 not in output.shape[:2]
        return _lying_time_major(output) if needs_copy else output

    @untraced
    def _prepare(
        self, input: Any, hx: Any, lengths: Any = None, resets: Any = None, return_all_states: bool = False
    ) -> Prepared:
        network = network_for(*self._network_arguments(bool(return_all_states)))
        transformed = is_transformed() or is_symbolic(input)
        is_packed, is_transposed, batch_major = isinstance(input, PackedSequence), False, False
        if is_packed and (lengths is not None or resets is not None):
            raise ArgumentError("a PackedSequence cannot be combined with lengths or resets")
        x = input.data if is_packed else input
        initial, weights = self._unpack_states(hx), current_weights(self, network.weight_shapes)
        x, initial, weights = checks.check_tensors(x, initial, weights, (2,) if is_packed else (2, 3), network)

        if is_packed:
            sequences = _packed_sequences(input)
            batch_shape: tuple[int, ...] = (sequences.batch,)
        else:
            batch_major = self.batch_first and x.dim() == 3
            steps, batch_shape = checks.padded_shape(x, batch_major)
            lengths, resets = checks.checked_masks(lengths, resets, steps, batch_shape, x, not transformed)
            # Transforms take only time-major data.
            if batch_major and (transformed or _is_cheaper_time_major(x, weights, network)):
                x, resets = x.transpose(0, 1), None if resets is None else resets.T
                batch_major, is_transposed = False, True
            resets = resets if transformed else checks.addressable(resets)
            sequences = Sequences.padded(steps, batch_shape[0] if batch_shape else 1, batch_major, lengths, resets)

        state_shape = (network.num_layers * network.directions, *batch_shape)
        checks.check_states(initial, state_shape, x, network)
        if network.runnable is not network:
            weights = with_full_matrices(weights, network.weight_shapes, network.heads)
            if network.recurrent_dropout:
                initial = with_dropout_states(initial, (*state_shape, self.hidden_size), x, network.recurrent_dropout)
            network = network.runnable
        if sequences.caller_rows is not None:
            initial = [None if state is None else state.index_select(1, sequences.caller_rows) for state in initial]
        obstacle = "lengths" if lengths is not None else "resets" if resets is not None else network.extension
        layout = batch_major, input.batch_sizes if is_packed else None
        request = Request(network, sequences, x, initial, weights, state_shape, self._dropout_now(), True, *layout)
        return Prepared(request, route_for(x, obstacle, transformed), transformed, is_transposed)


def _lying_time_major(output: Tensor) -> Tensor:
    """As a batch-first output of `torch.nn` does, which callers of `view` rely on."""
    return output.transpose(0, 1).contiguous().transpose(0, 1)


def _is_cheaper_time_major(x: Tensor, weights: Sequence[Tensor], network: Network) -> bool:
    """The scans lay y out as x is, so one of them must be copied. A copy of x would mostly need one of dy too."""
    saving = x.shape[0] * x.shape[1] * (network.output_size - network.input_size)
    return not x.is_contiguous() or (saving > LEAST_SAVING and not needs_gradients((x, *weights)))


@untraced
def _history_by_step(history: Tensor, request: Request) -> Tensor:
    sequences = request.sequences
    if sequences.offsets is not None:
        grid = history.new_zeros(sequences.steps, sequences.batch, len(history), history.shape[-1])
        history = grid.index_put(sequences.coordinates(history.device), history.transpose(0, 1)).movedim(2, 0)
    return by_step(history, request.network.directions, request.batch_major)


def _packed_sequences(input: PackedSequence) -> Sequences:
    checks.refuse_jit_tracing("packed input")  # it would keep these sizes as constants
    sizes = input.batch_sizes.tolist()
    if not sizes or sizes[-1] <= 0 or sizes != sorted(sizes, reverse=True) or sum(sizes) != len(input.data):
        raise ArgumentError("input.batch_sizes must be positive, never rise, and sum to the rows of input.data")
    return Sequences.packed(sizes, input.sorted_indices, input.data.device)


class LSTM(SequenceModule, nn.LSTM):  # type: ignore[misc]
    """`torch.nn.LSTM` on persistent kernels, with `lengths` and `resets`."""

    _network_mode = "LSTM"


class GRU(SequenceModule, nn.GRU):  # type: ignore[misc]
    """`torch.nn.GRU` on persistent kernels, with `lengths` and `resets`."""

    _network_mode = "GRU"


class RNN(SequenceModule, nn.RNN):  # type: ignore[misc]
    """`torch.nn.RNN` on persistent kernels, with `lengths` and `resets`."""

    _bias_position = 4  # after nonlinearity

    @property
    def _network_mode(self) -> str:
        if self.mode not in ("RNN_TANH", "RNN_RELU"):
            raise ArgumentError(f"mode must be 'RNN_TANH' or 'RNN_RELU', got {self.mode!r}")
        return self.mode
