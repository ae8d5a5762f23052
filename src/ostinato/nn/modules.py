"""LSTM, GRU and RNN."""

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from ostinato.compat.dynamo import is_between_graphs, runs_eagerly, untraced
from ostinato.compat.internals import is_jit_tracing, is_symbolic, is_transformed
from ostinato.engine import checks
from ostinato.engine.call import Call, needs_gradients
from ostinato.engine.checks import ArgumentError, Lengths
from ostinato.engine.run import run, run_addressable
from ostinato.integrations import torchscript
from ostinato.integrations.tracing import can_trace, run_traced
from ostinato.integrations.transforms import run_transformed
from ostinato.nn.call_cache import CALLS, remember, signature_of, with_masks
from ostinato.nn.lowering import by_step, dense_weights, sources_of, with_mask_states, without_mask_states
from ostinato.nn.serving import as_fx_leaf, current_weights, eager_schedule, traced_form
from ostinato.nn.shortcuts import add_shortcut, compact, run_shortcut
from ostinato.nn.stack import StackModule
from ostinato.spec.network import Network
from ostinato.spec.sequences import Sequences

# By how many elements a batch-first output must exceed the input, for a copy of the input to repay the long host path.
LEAST_SAVING = 2**23


class SequenceModule(StackModule):
    """The call of every stack."""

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
        is_plain = lengths is None and resets is None and not return_all_states
        if is_plain and not is_compiling() and type(input) is Tensor and input.is_cpu:
            input = compact(input)
            if found := run_shortcut(self, self._settings(), input, hx):
                return self._as_in_torch(found[0]) if self.batch_first else found[0], self._pack_states(found[1])
        if isinstance(input, Proxy):
            options = {"lengths": lengths, "resets": resets, "return_all_states": return_all_states}
            return as_fx_leaf(self, SequenceModule.forward, input, hx, **options)
        if (is_compiling() or is_symbolic(input)) and can_trace(input):
            return self._run_traced(input, hx, lengths, resets, bool(return_all_states))
        return self._run_eagerly(input, hx, lengths, resets, bool(return_all_states))

    @untraced
    def _settings(self) -> tuple[Any, ...]:
        return self._network_arguments(), self.batch_first, self.dropout

    def _unpack_states(self, hx: Any) -> list[Any]:
        return checks.unpack_states(hx, 2 if self._network_mode == "LSTM" else 1)

    def _pack_states(self, states: Sequence[Tensor]) -> Any:
        return tuple(states) if len(states) > 1 else states[0]

    def _dropout_now(self) -> float:
        if not (self.training and self.num_layers > 1):
            return 0.0
        if not 0 <= self.dropout <= 1:  # it may have been assigned
            raise ArgumentError(f"dropout must be a number from 0 to 1, got {self.dropout!r}")
        return float(self.dropout)

    def _run_traced(self, x: Any, hx: Any, lengths: Lengths, resets: Tensor | None, all_states: bool) -> Any:
        checks.require_tensor("input", x)
        text, sizes, sources, masked, is_random = traced_form(*self._network_arguments(all_states))
        initial, weights = (
            self._unpack_states(hx),
            dense_weights(current_weights(self, self._flat_weights_names), sources, x),
        )
        batch_major, directions = bool(self.batch_first) and x.dim() == 3, 2 if self.bidirectional else 1
        if masked:
            shape = (self.num_layers * directions, *checks.padded_shape(x, batch_major)[1], self.hidden_size)
            initial = with_mask_states(initial, shape, x, masked)
        options = lengths, resets, batch_major, self._dropout_now(), is_random
        output, *states = run_traced(text, sizes, x, initial, weights, *options)
        states = without_mask_states(states) if masked else states
        states = [by_step(own, directions, batch_major) for own in states] if all_states else states
        return _lying_time_major(output) if batch_major else output, self._pack_states(states)

    def _record(self, input: Any, hx: Any, lengths: Lengths, resets: Tensor | None, all_states: bool) -> Any:
        """Under `torch.jit.trace`."""
        network = self._network(all_states)
        used = {"resets": resets is not None, "heads": network.dense is not network}
        torchscript.require_traceable(next(filter(used.get, used), network.extension))
        if lengths is None:
            return super().forward(input, hx)
        return torchscript.by_packing(super().forward, input, hx, lengths, self.batch_first)

    def __prepare_scriptable__(self) -> NoReturn:
        raise torchscript.script_refusal(self._extension())

    @runs_eagerly
    def _run_eagerly(self, *arguments: Any) -> Any:
        return self._serve(is_between_graphs(), *arguments)

    @untraced
    def _serve(self, is_compiled: bool, input: Any, hx: Any, lengths: Lengths, resets: Any, all_states: bool) -> Any:
        if is_jit_tracing():
            return self._record(input, hx, lengths, resets, all_states)
        network, initial = self._network(all_states), self._unpack_states(hx)
        weights = current_weights(self, network.weight_shapes)
        settings = network, self.batch_first, self._dropout_now(), lengths is None, resets is None, is_compiled
        if call := CALLS.get(signature := signature_of(settings, input, initial + weights)):
            if lengths is not None or resets is not None:
                call = with_masks(call, input, lengths, resets)
            elif input.is_cpu and not all_states:
                add_shortcut(self._settings(), call, input, hx, network.weight_shapes, initial + weights)
            output, *states = run_addressable(call, input, initial, weights)
        else:
            transformed, masked = is_transformed() or is_symbolic(input), network.step.mask_probability("call")
            call, x, initial, weights = self._checked(
                network, input, initial, weights, lengths, resets, transformed, is_compiled
            )
            output, *states = (run_transformed if transformed else run)(call, x, initial, weights)
            if x is input and network.dense is network and not masked:
                remember(signature, call)
            states = without_mask_states(states) if masked else states
        if all_states:
            states = [_history_by_step(history, call) for history in states]
        if isinstance(input, PackedSequence):
            output = PackedSequence(output, *input[1:])
            if input.unsorted_indices is not None:
                states = [state.index_select(-2, input.unsorted_indices) for state in states]
        elif self.batch_first and output.dim() == 3:
            output = self._as_in_torch(output) if call.sequences.batch_major else output.transpose(0, 1)
        return output, self._pack_states(states)

    @untraced
    def _as_in_torch(self, output: Tensor) -> Tensor:
        """A batch-first output."""
        needs_copy = output.dim() == 3 and 1 not in output.shape[:2] and output.is_contiguous()
        return _lying_time_major(output) if needs_copy else output

    def _checked(
        self,
        network: Network,
        input: Any,
        initial: list[Any],
        weights: list[Any],
        lengths: Any = None,
        resets: Any = None,
        transformed: bool = False,
        is_compiled: bool = False,
    ) -> tuple[Call, Tensor, list[Any], list[Tensor]]:
        """The call, x, the initial states and the weights, as the engine takes them."""
        if isinstance(input, PackedSequence):
            if lengths is not None or resets is not None:
                raise ArgumentError("a PackedSequence cannot be combined with lengths or resets")
            x, initial, weights = checks.check_tensors(input.data, initial, weights, (2,), network)
            sequences = _packed_sequences(input)
            state_shape: tuple[int, ...] = (network.num_layers * network.directions, sequences.batch)
            checks.check_states(initial, state_shape, x, network)
        else:
            x, initial, weights = checks.check_tensors(input, initial, weights, (2, 3), network)
            batch_major = bool(self.batch_first) and x.dim() == 3
            sequences, state_shape = checks.checked_batch(
                network, x, initial, lengths, resets, batch_major, not transformed
            )
            # Transforms take only time-major data.
            if batch_major and (transformed or _is_cheaper_time_major(x, weights, network)):
                x, resets = x.transpose(0, 1), None if resets is None else sequences.resets.T.contiguous()  # type: ignore[union-attr]
                sequences = Sequences.padded(sequences.steps, sequences.batch, False, sequences.lengths, resets)
        if network.dense is not network:
            weights = dense_weights(weights, sources_of(network), x)
        if masked := network.step.mask_probability("call"):
            initial = with_mask_states(initial, (*state_shape, self.hidden_size), x, masked)
        if sequences.caller_rows is not None:
            initial = [None if state is None else state.index_select(1, sequences.caller_rows) for state in initial]
        schedule = eager_schedule(network.dense, sequences, x, initial, weights, transformed, is_compiled)
        return Call(schedule, sequences, state_shape, self._dropout_now()), x, initial, weights


def _lying_time_major(output: Tensor) -> Tensor:
    """As a batch-first output of `torch.nn` does, which callers of `view` rely on."""
    return output.transpose(0, 1).contiguous().transpose(0, 1)


def _is_cheaper_time_major(x: Tensor, weights: Sequence[Tensor], network: Network) -> bool:
    """The scans lay y out as x is, so one of them must be copied. A copy of x would mostly need one of dy too."""
    saving = x.shape[0] * x.shape[1] * (network.output_size - network.input_size)
    return not x.is_contiguous() or (saving > LEAST_SAVING and not needs_gradients((x, *weights)))


def _history_by_step(history: Tensor, call: Call) -> Tensor:
    sequences = call.sequences
    if sequences.offsets is not None:
        grid = history.new_zeros(sequences.steps, sequences.batch, len(history), history.shape[-1])
        history = grid.index_put(sequences.coordinates(history.device), history.transpose(0, 1)).movedim(2, 0)
    return by_step(history, call.schedule.network.directions, sequences.batch_major)


def _packed_sequences(input: PackedSequence) -> Sequences:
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
