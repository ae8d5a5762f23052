"""Recurrent cells, written once in PyTorch; their derivatives and Triton code are derived on first use."""

from ostinato.cells.builtin import GRU, LSTM, RNN_RELU, RNN_TANH
from ostinato.cells.definition import Cell, cell
from ostinato.cells.operations import UnsupportedOperation
from ostinato.cells.published import coupled_lstm, gate_norm_lstm, layer_norm_lstm, light_gru, peephole_lstm, slstm

__all__ = [
    "GRU",
    "LSTM",
    "RNN_RELU",
    "RNN_TANH",
    "Cell",
    "UnsupportedOperation",
    "cell",
    "coupled_lstm",
    "gate_norm_lstm",
    "layer_norm_lstm",
    "light_gru",
    "peephole_lstm",
    "slstm",
]
