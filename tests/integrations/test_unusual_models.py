"""Models that torch.nn accepts although few people write them."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import ostinato
from ostinato.spec.storage import network_with


def test_numpy_sizes_are_planned_as_plain_ones():
    cell, x = ostinato.GRUCell(np.int64(5), np.int64(23)), torch.randn(2, 5)
    assert type(network_with(*cell._network_arguments()).hidden_size) is int
    with ostinato.algorithm("loop"):
        torch.testing.assert_close(torch.export.export(cell, (x,)).module()(x), cell(x))


@pytest.mark.parametrize("name", ["bias_ih", "bias_hh"])
def test_a_cell_with_one_bias_removed(name):
    theirs, x = nn.GRUCell(5, 6), torch.randn(2, 5)
    setattr(theirs, name, None)
    torch.testing.assert_close(ostinato.accelerate(copy.deepcopy(theirs))(x), theirs(x))


def test_fx_keeps_the_modules_whole():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.cell = ostinato.LSTM(5, 6), ostinato.GRUCell(6, 4)

        def forward(self, x, lengths):
            _, (h, _) = self.rnn(x, lengths=lengths)
            return self.cell(h[0])

    model, inputs = Model(), (torch.randn(3, 2, 5), torch.tensor([3, 1]))
    traced = torch.fx.symbolic_trace(model)
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == ["rnn", "cell"]
    torch.testing.assert_close(traced(*inputs), model(*inputs))


def test_a_traced_module_can_be_restored():
    model, x = nn.Sequential(ostinato.GRU(5, 6)), torch.randn(3, 2, 5)
    want = model(x)
    torch.testing.assert_close(ostinato.restore(torch.fx.symbolic_trace(model))(x), want)


class Shifted(nn.GRUCell):
    def forward(self, x):
        return super().forward(x) + 1


@pytest.mark.parametrize("addition", ["hook", "pre-hook", "subclass"])
def test_fx_never_runs_a_modules_additions_twice(addition):
    model, x = nn.Sequential((Shifted if addition == "subclass" else nn.GRUCell)(5, 6)), torch.randn(2, 5)
    if addition == "hook":
        model[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    elif addition == "pre-hook":
        model[0].register_forward_pre_hook(lambda module, inputs: 2 * inputs[0])
    with pytest.raises(torch.fx.proxy.TraceError, match="is_leaf_module"):
        torch.fx.symbolic_trace(ostinato.accelerate(model))
    tracer = type("Leaves", (torch.fx.Tracer,), {"is_leaf_module": lambda self, module, name: module is model[0]})
    torch.testing.assert_close(torch.fx.GraphModule(model, tracer().trace(model))(x), model(x))


def test_a_list_of_lengths_compiles_once_for_many_values():
    module = ostinato.GRU(5, 6)
    with torch._dynamo.config.patch(allow_rnn=True, recompile_limit=2), torch.no_grad():
        compiled = torch.compile(lambda x, n: module(x, lengths=n)[0], fullgraph=True, dynamic=True, backend="eager")
        for length in range(2, 7):
            x, lengths = torch.randn(length + 7, 3, 5), [length, length + 1, length + 2]
            torch.testing.assert_close(compiled(x, lengths), module(x, lengths=lengths)[0])


class ByType(nn.RNN):
    def forward(self, x):
        return super(type(self), self).forward(x)


class ByClass(nn.RNN):
    def forward(self, x):
        return super(self.__class__, self).forward(x)


class Final(nn.RNN):
    def __init_subclass__(cls, *, tag):
        pass


@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, torch.float32) for kind in (ByType, ByClass, Final)), (nn.RNN, torch.cfloat)]
)
def test_accelerate_skips_what_it_would_break(kind, dtype):
    module = kind(5, 6, dtype=dtype)
    with pytest.warns(ostinato.SkippedModuleWarning, match="super|complex|derived"):
        assert type(ostinato.accelerate(module)) is kind
