"""Recurrent networks for PyTorch on persistent GPU kernels."""

from ostinato import cells, phases
from ostinato.cells import cell
from ostinato.engine.choice import algorithm, recompute
from ostinato.engine.explanation import Explanation
from ostinato.errors import UnsupportedError
from ostinato.integrations.export import decompose
from ostinato.nn.cell_modules import GRUCell, LSTMCell, RNNCell
from ostinato.nn.conversion import SkippedModuleWarning, accelerate, restore
from ostinato.nn.explain import explain
from ostinato.nn.modules import GRU, LSTM, RNN
from ostinato.nn.recurrent import Recurrent
from ostinato.nn.scan import Scan
from ostinato.phases.flat import load_flat, to_flat
from ostinato.takeover.switch import disable, enable

__version__ = "0.2.0"

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Explanation",
    "GRUCell",
    "LSTMCell",
    "RNNCell",
    "Recurrent",
    "Scan",
    "SkippedModuleWarning",
    "UnsupportedError",
    "accelerate",
    "algorithm",
    "cell",
    "cells",
    "decompose",
    "disable",
    "enable",
    "explain",
    "load_flat",
    "phases",
    "recompute",
    "restore",
    "to_flat",
]
