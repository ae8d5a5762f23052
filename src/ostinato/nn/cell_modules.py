"""LSTMCell, GRUCell and RNNCell: one step of one layer."""

from typing import Any, NoReturn

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx import Proxy

from ostinato.compat.dynamo import is_between_graphs, runs_eagerly, untraced
from ostinato.compat.internals import is_jit_tracing, is_symbolic, is_transformed
from ostinato.engine import checks
from ostinato.engine.call import Call
from ostinato.engine.run import run, run_addressable
from ostinato.integrations import torchscript
from ostinato.integrations.tracing import can_trace, run_traced_step
from ostinato.integrations.transforms import run_transformed
from ostinato.nn.call_cache import CALLS, remember, signature_of
from ostinato.nn.serving import as_fx_leaf, current_weights, eager_schedule, traced_form
from ostinato.nn.shortcuts import add_shortcut, compact, run_shortcut
from ostinato.spec.network import BIAS_KINDS, Network
from ostinato.spec.options import checked_bias
from ostinato.spec.sequences import Sequences
from ostinato.spec.storage import NO_OPTIONS, network_with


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
        if not is_compiling() and type(input) is Tensor and input.is_cpu:
            input = compact(input)
            if found := run_shortcut(self, self._network_arguments(), input, hx):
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
            states = self._run_eagerly(input, hx)
        return tuple(states) if len(states) > 1 else states[0]

    def _network_arguments(self) -> tuple[Any, ...]:
        input_bias, recurrent_bias = current_weights(self, BIAS_KINDS[True])  # quicker than as attributes
        has_input, has_recurrent = input_bias is not None, recurrent_bias is not None
        bias = has_input if has_input == has_recurrent else "input" if has_input else "recurrent"
        return NO_OPTIONS, self._mode, int(self.input_size), int(self.hidden_size), 1, bias

    def _unpack_states(self, hx: Any) -> list[Any]:
        return checks.unpack_states(hx, 2 if self._mode == "LSTM" else 1)

    def __prepare_scriptable__(self) -> NoReturn:
        raise torchscript.script_refusal(network_with(*self._network_arguments()).extension)

    @runs_eagerly
    def _run_eagerly(self, x: Any, hx: Any) -> Any:
        return self._serve(is_between_graphs(), x, hx)

    @untraced
    def _serve(self, is_compiled: bool, x: Any, hx: Any) -> Any:
        network, initial = network_with(*self._network_arguments()), self._unpack_states(hx)
        if is_jit_tracing():
            torchscript.require_traceable(network.extension)
            states = super().forward(x, hx)
            return states if isinstance(states, tuple) else (states,)
        weights = current_weights(self, network.weight_kinds[0])
        if call := CALLS.get(signature := signature_of((network, is_compiled), x, initial + weights)):
            if x.is_cpu:
                add_shortcut(self._network_arguments(), call, x, hx, network.weight_kinds[0], initial + weights)
            return run_addressable(call, x, initial, weights)[1:]
        transformed = is_transformed()
        call, *tensors = self._checked(network, x, initial, weights, transformed, is_compiled)
        remember(signature, call)
        return (run_transformed if transformed else run)(call, *tensors)[1:]

    def _checked(
        self,
        network: Network,
        x: Any,
        initial: list[Any],
        weights: list[Any],
        transformed: bool = False,
        is_compiled: bool = False,
    ) -> tuple[Call, Any, Any, Any]:
        x, initial, weights = checks.check_tensors(x, initial, weights, (1, 2), network)
        batch_shape = x.shape[:-1]
        checks.check_states(initial, batch_shape, x, network)
        sequences = Sequences.padded(1, batch_shape[0] if batch_shape else 1, False)
        schedule = eager_schedule(network, sequences, x, initial, weights, transformed, is_compiled)
        return Call(schedule, sequences, batch_shape, returns_output=False), x, initial, weights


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
