"""`ostinato.Recurrent`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ostinato.cells import Cell
from ostinato.cells.freezing import freeze, thaw
from ostinato.cells.tracing import trace
from ostinato.engine.checks import ArgumentError
from ostinato.nn.modules import SequenceModule
from ostinato.spec.network import Bias


class Recurrent(SequenceModule):
    """Layers of any cell, with the arguments of `ostinato.GRU`. States go in and out as a tuple.

    The cell's function runs here and never again: the layer keeps what it computed.
    """

    _bias_position = 4  # after the mode
    _cell = "RNN_TANH"  # frozen; this one stands in while `torch.nn` checks the arguments

    def __init__(
        self,
        cell: Cell,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: Bias = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: Any = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        if not isinstance(cell, Cell):
            raise TypeError(f"cell must be a function decorated with ostinato.cell, got {type(cell).__name__}")
        if refused := options.keys() & {"proj_size", "cell_clip", "clamp_nan"}:
            raise ValueError(f"{min(refused)} is only for ostinato.LSTM")
        # torch.nn checks the arguments, but knows only its own cells. On the meta device their weights cost nothing.
        layout = (num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__("RNN_TANH", input_size, hidden_size, *layout, device="meta", **options)
        self._cell, self._state_count = freeze(cell, hidden_size, dtype or torch.get_default_dtype()), cell.states
        self.mode = "CELL"
        trace(thaw(self._cell))
        self._create_parameters(device, dtype)

    @property
    def _network_mode(self) -> str:
        return self._cell

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if hasattr(self, "_state_count"):  # torch.nn calls this before there is a cell
            cell = thaw(self._cell)
            starts = dict(zip(cell.vectors, cell.vector_starts, strict=True))
            for key in self._network().weight_keys:
                if key.kind in starts:
                    nn.init.constant_(getattr(self, key.name), starts[key.kind])

    def extra_repr(self) -> str:
        return f"{thaw(self._cell).name}, {super().extra_repr()}"

    def _unpack_states(self, hx: Any) -> list[Any]:
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == self._state_count):
            raise ArgumentError(f"hx must be a tuple of {self._state_count} tensors, one for each state")
        return [None] * self._state_count if hx is None else list(hx)

    def _pack_states(self, states: Sequence[Tensor]) -> Any:
        return tuple(states)
