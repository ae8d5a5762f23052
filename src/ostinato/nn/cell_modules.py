"""LSTMCell, GRUCell and RNNCell: one step of one layer."""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx import Proxy

from ostinato import checks
from ostinato.engine.run import Request
from ostinato.frames import runs_eagerly, untraced
from ostinato.internals import is_symbolic, is_transformed
from ostinato.network import BIAS_KINDS, checked_bias, network_for
from ostinato.nn.familiar import run_if_familiar
from ostinato.nn.serving import Prepared, as_fx_leaf, current_weights, route_for, serve
from ostinato.sequences import Sequences
from ostinato.tooling.tracing import can_trace, run_traced_step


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
        if isinstance(input, Proxy):
            return as_fx_leaf(self, CellModule.forward, input, hx)
        if not (self.input_size and self.hidden_size):  # torch.nn allows that only in a cell
            return super().forward(input, hx)
        if (is_compiling() or is_symbolic(input)) and can_trace(input):
            weights = [self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh]
            states = run_traced_step(
                self._network_arguments(), input, self._unpack_states(hx), [w for w in weights if w is not None]
            )
        else:
            states = self._run_eagerly(input, hx)
        return tuple(states) if len(states) > 1 else states[0]

    def _network_arguments(self) -> tuple[Any, ...]:
        has_input, has_recurrent = self.bias_ih is not None, self.bias_hh is not None
        bias = has_input if has_input == has_recurrent else "input" if has_input else "recurrent"
        return self._mode, int(self.input_size), int(self.hidden_size), 1, bias

    def _unpack_states(self, hx: Any) -> list[Any]:
        return checks.unpack_states(hx, 2 if self._mode == "LSTM" else 1)

    @runs_eagerly
    def _run_eagerly(self, x: Any, hx: Any) -> Any:
        network = network_for(*self._network_arguments())
        results = run_if_familiar(self, network, network.weight_kinds[0], "one step", x, hx)
        return (results or serve(self._prepare(x, hx)))[1:]

    @untraced
    def _prepare(self, x: Any, hx: Any) -> Prepared:
        network, transformed = network_for(*self._network_arguments()), is_transformed()
        initial, weights = self._unpack_states(hx), current_weights(self, network.weight_kinds[0])
        x, initial, weights = checks.check_tensors(x, initial, weights, (1, 2), network)
        batch_shape = x.shape[:-1]
        checks.check_states(initial, batch_shape, x, network)
        sequences = Sequences.padded(1, batch_shape[0] if batch_shape else 1, False)
        request = Request(network, sequences, x, initial, weights, batch_shape, returns_output=False)
        return Prepared(request, route_for(x, network.extension, transformed), transformed)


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
