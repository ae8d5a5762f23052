"""LSTM, GRU and RNN."""

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx import Proxy

from ostinato.compat.dynamo import untraced
from ostinato.compat.internals import is_jit_tracing, is_symbolic
from ostinato.engine import checks
from ostinato.engine.checks import ArgumentError, Lengths
from ostinato.engine.run import run_addressable
from ostinato.integrations import torchscript
from ostinato.integrations.tracing import can_trace, run_traced
from ostinato.nn import eager
from ostinato.nn.eager import Settings
from ostinato.nn.lowering import by_step, dense_weights, with_mask_states, without_mask_states
from ostinato.nn.serving import as_fx_leaf, current_weights, traced_form
from ostinato.nn.shortcuts import add_shortcut, compact, run_shortcut
from ostinato.nn.stack import StackModule
from ostinato.scan.tracing import is_step_followed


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
        if is_plain and not is_compiling() and type(input) is Tensor:
            if is_step_followed() and not self._extension():
                return super().forward(input, hx)
            input = compact(input)
            if found := run_shortcut(self._parameters, self._settings(), input, hx):
                return eager.as_in_torch(found[0]) if self.batch_first else found[0], self._pack_states(found[1])
        if isinstance(input, Proxy):
            options = {"lengths": lengths, "resets": resets, "return_all_states": return_all_states}
            return as_fx_leaf(self, SequenceModule.forward, input, hx, **options)
        if (is_compiling() or is_symbolic(input)) and can_trace(input):
            return self._run_traced(input, hx, lengths, resets, bool(return_all_states))
        return self._serve(input, hx, lengths, resets, bool(return_all_states))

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
        if batch_major:  # as `eager.as_in_torch`, for any sizes
            output = output.transpose(0, 1).contiguous().transpose(0, 1)
        return output, self._pack_states(states)

    def _record(self, input: Any, hx: Any, lengths: Lengths, resets: Tensor | None, all_states: bool) -> Any:
        """Under `torch.jit.trace`."""
        torchscript.require_traceable("resets" if resets is not None else self._network(all_states).extension)
        if lengths is None:
            return super().forward(input, hx)
        return torchscript.by_packing(super().forward, input, hx, lengths, self.batch_first)

    def __prepare_scriptable__(self) -> NoReturn:
        raise torchscript.script_refusal(self._extension())

    @untraced
    def _serve(self, input: Any, hx: Any, lengths: Lengths, resets: Any, all_states: bool) -> Any:
        if is_jit_tracing():
            return self._record(input, hx, lengths, resets, all_states)
        settings, initial = self._call_settings(all_states), self._unpack_states(hx)
        weights = current_weights(self, names := settings.network.weight_shapes)
        runner, found = eager.prepare(settings, input, initial, weights, lengths, resets)
        if runner is run_addressable and lengths is None and resets is None and not all_states:
            add_shortcut(self._settings(), found.call, input, hx, names, initial + weights)
        output, states = eager.finish(settings, input, runner, found)
        return output, self._pack_states(states)

    def _call_settings(self, all_states: bool) -> Settings:
        return Settings(self._network(all_states), False, bool(self.batch_first), self._dropout_now())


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
