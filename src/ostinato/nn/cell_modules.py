"""LSTMCell, GRUCell and RNNCell: one step of one layer."""

from typing import Any, NoReturn

from torch import Tensor, gru_cell, is_autocast_enabled, lstm_cell, nn, rnn_relu_cell, rnn_tanh_cell
from torch.compiler import is_compiling
from torch.fx import Proxy

from ostinato.compat.dynamo import untraced
from ostinato.compat.internals import is_exporting, is_jit_tracing, is_symbolic
from ostinato.engine import checks
from ostinato.engine.choice import current_choice
from ostinato.engine.run import run_addressable
from ostinato.integrations import torchscript
from ostinato.integrations.tracing import can_trace, run_traced_step
from ostinato.nn import eager
from ostinato.nn.eager import Settings
from ostinato.nn.serving import as_fx_leaf, current_weights, leaves_step_to_pytorch, traced_form
from ostinato.nn.shortcuts import add_shortcut, compact, run_shortcut
from ostinato.scan.tracing import is_step_followed
from ostinato.spec.network import BIAS_KINDS
from ostinato.spec.options import checked_bias
from ostinato.spec.storage import NO_OPTIONS, network_with

WEIGHT_NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
OPERATORS: dict[str, Any] = {"LSTM": lstm_cell, "GRU": gru_cell, "RNN_TANH": rnn_tanh_cell, "RNN_RELU": rnn_relu_cell}


class _SingleBias(nn.RNNCellBase):
    """`bias` may also be "input" or "recurrent". This comes last, so that `skip_init` finds `torch.nn`'s signature."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(self.bias, str):
            for name in set(BIAS_KINDS[True]) - set(BIAS_KINDS[checked_bias(self.bias)]):
                self.register_parameter(name, None)


class CellModule(nn.RNNCellBase):
    """What the three cells share. It holds no state of its own."""

    _mode: str

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        if is_compiling():  # the compiler can fuse PyTorch's cell with its neighbours, and ours costs a call in Python
            if not is_exporting() and current_choice().name == "auto" and self._is_torchs_call(hx):
                return self._run_in_torch(input, hx)
        elif type(input) is Tensor:
            find = self._parameters.get
            is_left = is_step_followed() or leaves_step_to_pytorch(input, find("weight_ih"), find("weight_hh"))
            if is_left and (states := self._run_plainly_in_torch(input, hx)) is not None:
                return states
            if is_left and self._is_torchs_call(hx):
                return self._run_in_torch(input, hx)
            if found := run_shortcut(self._parameters, self._network_arguments(), input := compact(input), hx):
                return tuple(found[1]) if len(found[1]) > 1 else found[1][0]
        if isinstance(input, Proxy):
            return as_fx_leaf(self, CellModule.forward, input, hx)
        if not (self.input_size and self.hidden_size):  # torch.nn allows that only in a cell
            return super().forward(input, hx)
        if (is_compiling() or is_symbolic(input)) and can_trace(input):
            weights = [self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh]
            text, sizes = traced_form(*self._network_arguments())[:2]
            states = run_traced_step(text, sizes, input, self._unpack_states(hx), [w for w in weights if w is not None])
        else:
            states = self._serve(input, hx)
        return tuple(states) if len(states) > 1 else states[0]

    def _is_torchs_call(self, hx: Any) -> bool:
        has_all_states = not isinstance(hx, (tuple, list)) or all(state is not None for state in hx)
        return has_all_states and (self.bias_ih is None) == (self.bias_hh is None)

    def _run_plainly_in_torch(self, x: Tensor, hx: Any) -> Any:
        """The usual call on a GPU, or None. Leaving out `torch.nn`'s Python repays the choice of what runs."""
        states, weights = hx if type(hx) is tuple and self._mode == "LSTM" else (hx,), self._parameters
        if not x.is_cuda or x.dim() != 2 or tuple(weights) != WEIGHT_NAMES:
            return None
        for state in states:
            if type(state) is not Tensor or state.dim() != 2:
                return None
        has_both_or_no_biases = (weights["bias_ih"] is None) == (weights["bias_hh"] is None)
        return OPERATORS[self._mode](x, hx, *weights.values()) if has_both_or_no_biases else None

    def _run_in_torch(self, x: Any, hx: Any) -> Any:
        if x.is_cpu and is_autocast_enabled("cpu"):  # or the states would stay in float32
            x, hx = (
                checks.autocast(x),
                [*map(checks.autocast, hx)] if isinstance(hx, (tuple, list)) else checks.autocast(hx),
            )
        return super().forward(x, hx)

    def _network_arguments(self) -> tuple[Any, ...]:
        input_bias, recurrent_bias = current_weights(self, BIAS_KINDS[True])  # quicker than as attributes
        has_input, has_recurrent = input_bias is not None, recurrent_bias is not None
        bias = has_input if has_input == has_recurrent else "input" if has_input else "recurrent"
        return NO_OPTIONS, self._mode, int(self.input_size), int(self.hidden_size), 1, bias

    def _unpack_states(self, hx: Any) -> list[Any]:
        return checks.unpack_states(hx, 2 if self._mode == "LSTM" else 1)

    def __prepare_scriptable__(self) -> NoReturn:
        raise torchscript.script_refusal(network_with(*self._network_arguments()).extension)

    @untraced
    def _serve(self, x: Any, hx: Any) -> Any:
        settings, initial = self._call_settings(), self._unpack_states(hx)
        if is_jit_tracing():
            torchscript.require_traceable(settings.network.extension)
            states = super().forward(x, hx)
            return states if isinstance(states, tuple) else (states,)
        weights = current_weights(self, names := settings.network.weight_kinds[0])
        runner, found = eager.prepare(settings, x, initial, weights)
        if runner is run_addressable:
            add_shortcut(self._network_arguments(), found.call, x, hx, names, initial + weights)
        return eager.finish(settings, x, runner, found)[1]

    def _call_settings(self, all_states: bool = False) -> Settings:
        return Settings(network_with(*self._network_arguments()), is_cell=True)


class LSTMCell(CellModule, nn.LSTMCell, _SingleBias):
    """`torch.nn.LSTMCell` in one fused kernel."""

    _mode = "LSTM"


class GRUCell(CellModule, nn.GRUCell, _SingleBias):
    """`torch.nn.GRUCell` in one fused kernel."""

    _mode = "GRU"


class RNNCell(CellModule, nn.RNNCell, _SingleBias):
    """`torch.nn.RNNCell` in one fused kernel."""

    @property
    def _mode(self) -> str:  # type: ignore[override]
        if self.nonlinearity not in ("tanh", "relu"):
            raise checks.ArgumentError(f"nonlinearity must be 'tanh' or 'relu', got {self.nonlinearity!r}")
        return f"RNN_{self.nonlinearity.upper()}"
