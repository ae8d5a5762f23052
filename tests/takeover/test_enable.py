"""`ostinato.enable()` changes who computes, and nothing that a program can see."""

import copy
import io
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ostinato
from ostinato.nn.watching import WATCHERS
from support.children import run_python
from support.standard import DEVICE

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 7, 2, bidirectional=True),
    "projected": lambda: nn.LSTM(5, 7, 2, bias=False, proj_size=3),
    "gru": lambda: nn.GRU(5, 7, batch_first=True),
    "tanh": lambda: nn.RNN(5, 7, 2, batch_first=True),
    "relu": lambda: nn.RNN(5, 7, nonlinearity="relu", bias=False),
}
CELLS = {
    "lstm": lambda: nn.LSTMCell(5, 7),
    "gru": lambda: nn.GRUCell(5, 7, bias=False),
    "tanh": lambda: nn.RNNCell(5, 7),
    "relu": lambda: nn.RNNCell(5, 7, nonlinearity="relu"),
}
INPUTS = {
    "dense": lambda x: x,
    "one sequence": lambda x: x[:1],
    "one step": lambda x: x[:, :1],
    "unbatched": lambda x: x[0],
    "packed": lambda x: pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False),
}
KERNELS = "stepwise" if DEVICE == "cuda" else "simd"


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    """What ran each call that reached Ostinato."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    found = []
    WATCHERS.append(lambda call: found.append(call.ran))
    yield found
    WATCHERS.clear()
    ostinato.disable()


def tensors(results):
    return [own for own in tree_leaves(results) if own is not None and own.is_floating_point()]


def draw(*shape):
    return torch.randn(*shape, device=DEVICE, requires_grad=True)


def results_and_gradients(module, x, arrange=lambda x: x):
    results = tensors(module(arrange(x)))
    return results, torch.autograd.grad(sum(own.sin().sum() for own in results), [x, *module.parameters()])


def exact_results_and_gradients(module, x, *arrange):
    """PyTorch's, rounded from float64, since cuDNN's float32 is less accurate than the kernels."""
    found = results_and_gradients(copy.deepcopy(module).double(), x.double(), *arrange)
    return tree_map(lambda own: torch.empty_strided(own.shape, own.stride(), device=DEVICE).copy_(own), found)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("input", INPUTS)
def test_results_strides_and_gradients_are_pytorchs(layer, input, seen):
    module, x = LAYERS[layer]().to(DEVICE), draw(4, 3, 5)
    wanted = exact_results_and_gradients(module, x, INPUTS[input])
    with ostinato.enable(), ostinato.algorithm(KERNELS):
        got = results_and_gradients(module, x, INPUTS[input])
        with torch.inference_mode():  # often enough for a replay
            repeated = [tensors(module(INPUTS[input](x.detach()))) for _ in range(7)]
    assert_close(got, wanted)
    for results in (got[0], *repeated):
        assert_close(results, wanted[0], check_stride=True)
    assert (len(seen), "native" in seen) == (8, False)


@pytest.mark.parametrize("cell", CELLS)
def test_cells(cell, seen):
    module, x = CELLS[cell]().to(DEVICE), draw(3, 5)
    wanted = exact_results_and_gradients(module, x)
    with ostinato.enable():
        assert_close(results_and_gradients(module, x), wanted)
        with ostinato.algorithm(KERNELS):
            assert_close(results_and_gradients(module, x), wanted)
        with torch.no_grad():
            assert_close([tensors(module(x)) for _ in range(7)], [wanted[0]] * 7, check_stride=True)
    assert (len(seen), "native" in seen[1:]) == (9, False)


@pytest.mark.parametrize("cell", CELLS)
def test_a_cell_has_pytorchs_strides_from_a_transposed_state(cell, seen):
    module, x, h = CELLS[cell]().to(DEVICE), draw(3, 5), draw(7, 3).T
    with torch.no_grad():
        wanted = module(x, state := (h, h) if cell == "lstm" else h)
        with ostinato.enable():
            assert_close(got := module(x, state), wanted, check_stride=True)
    assert_close([own.detach_() for own in tensors(got)], tensors(wanted))  # which a view refuses
    assert (len(seen), "native" in seen) == (1, False)


SWITCHING = """
import time, torch, ostinato
from concurrent.futures import ThreadPoolExecutor
lstm, x = torch.nn.LSTM(4, 8).requires_grad_(False), torch.randn(5, 2, 4)
with ostinato.enable():
    wanted = lstm(x)
def call():
    for _ in range(3000):
        torch.testing.assert_close(lstm(x), wanted)
calls = ThreadPoolExecutor().submit(call)
while not calls.done():
    with ostinato.enable():
        time.sleep(0.0002)
calls.result()
"""


def test_a_call_in_another_thread_outlasts_switching():
    child = run_python(SWITCHING)
    assert child.returncode == 0, child.stderr[-2000:]


def test_it_lasts_for_its_block_or_until_disabled_and_reaches_every_thread(seen):
    module, x = LAYERS["gru"]().to(DEVICE), draw(4, 3, 5)

    def is_ours():
        seen.clear()
        module(x)
        return bool(seen)

    assert not is_ours()
    with pytest.raises(KeyError), ostinato.enable(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(is_ours).result()
        raise KeyError
    assert not is_ours()
    ostinato.enable()
    with ostinato.enable():
        y = module(x)[0]
    with ostinato.disable():
        assert not is_ours()
    assert is_ours()
    ostinato.disable()
    assert not is_ours()
    assert type(module) is nn.GRU
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(module(x)[0].sum(), x))


def test_importing_changes_nothing():
    child = run_python(
        "import torch\n"
        "tables = lambda: [torch._C._dispatch_dump_table(f'aten::{name}') for name in ('lstm.input', 'gru_cell')]\n"
        "before = tables()\n"
        "import ostinato\n"
        "assert tables() == before\n"
        "with ostinato.enable(): assert tables() != before\n"
        "assert tables() == before\n"
        "ostinato.enable()\n"
    )
    assert (child.returncode, child.stderr) == (0, "")


def test_algorithm_applies_and_our_modules_hand_back_only_once(seen):
    module, x = LAYERS["lstm"]().to(DEVICE), draw(4, 3, 5)
    wanted, exact = module(x), exact_results_and_gradients(module, x)[0]
    with ostinato.enable():
        with ostinato.algorithm("loop"):
            assert_close(tensors(module(x)), exact)
        with ostinato.algorithm("native"):
            assert_close(module(x), wanted, rtol=0, atol=0)
            assert_close(ostinato.accelerate(module)(x), wanted)
        with ostinato.algorithm("persistent"), pytest.raises(ostinato.UnsupportedError, match="float64"):
            ostinato.restore(module).double()(x.double())
    assert seen == ["loop", "native", "native"]


def outcome(call):
    try:
        return [(own.shape, own.dtype) for own in tensors(call())]
    except Exception as error:
        return type(error), str(error)


def operator_call(x=(4, 3, 5), h=(1, 3, 7), layers=1, dtype=torch.float32):
    weights = [draw(21, 5), draw(21, 7)]
    return lambda: torch.gru(draw(*x).to(dtype), draw(*h), weights, False, layers, 0.0, False, False, False)


@pytest.mark.parametrize(
    "call",
    [
        lambda: operator_call(x=(4, 3, 6)),
        lambda: operator_call(x=(0, 3, 5)),
        lambda: operator_call(x=(4, 0, 5), h=(1, 0, 7)),
        lambda: operator_call(h=(1, 2, 7)),
        lambda: operator_call(layers=2),
        lambda: operator_call(dtype=torch.float64),
        lambda: lambda: torch.lstm_cell(draw(3, 5), [draw(3, 7)], draw(28, 5), draw(28, 7)),
        lambda: lambda: torch.gru_cell(draw(3, 5), draw(3, 7), draw(20, 5), draw(21, 7)),
        lambda: lambda: torch.rnn_tanh_cell(draw(3, 5), draw(3, 7), draw(7, 5), draw(7, 7), None, draw(7)),
        lambda: lambda: nn.GRU(5, 7, dtype=torch.cfloat)(torch.ones(2, 3, 5, dtype=torch.cfloat))[0].abs(),
    ],
)
@pytest.mark.filterwarnings("ignore:RNN module weights", "ignore:Complex")
def test_mistakes_and_oddities_end_as_in_pytorch(call):
    wanted = outcome(call())
    with ostinato.enable():
        assert outcome(call()) == wanted


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layer", ["lstm", "gru", "projected", "packed", "cell"])
def test_autocast_gives_pytorchs_dtypes(layer, dtype, seen):
    module = {**LAYERS, "packed": LAYERS["lstm"], "cell": CELLS["lstm"]}[layer]().to(DEVICE)
    x = INPUTS[{"packed": "packed", "cell": "unbatched"}.get(layer, "dense")](draw(4, 3, 5))
    with torch.autocast(DEVICE, dtype), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        wanted = outcome(lambda: module(x))
        with ostinato.enable():
            assert outcome(lambda: module(x)) == wanted
    if DEVICE == "cuda" and layer != "cell":
        assert "native" not in seen


def test_dropout_follows_the_mode_and_the_seed():
    module, x = nn.GRU(5, 7, 2, dropout=0.5).to(DEVICE), draw(4, 3, 5)
    wanted = module.eval()(x)[0]
    with ostinato.enable():
        assert_close(module(x)[0], wanted)
        assert not torch.allclose(module.train()(x)[0], wanted)
        found = []
        for run in (module, lambda x: checkpoint(module, x, use_reentrant=False)):
            torch.manual_seed(1)
            found.append(torch.autograd.grad(run(x)[0].sum(), x))
    assert_close(*found, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["LSTM", "LSTMCell"])
def test_torchscript_files_run_on_the_kernels_and_hold_pytorchs_operator(name, seen):
    module, x = getattr(nn, name)(5, 7).to(DEVICE).eval(), draw(3, 5).detach()
    with torch.no_grad():
        wanted = module(x)
        with ostinato.enable():
            traced = torch.jit.trace(module, x, check_trace=False)
            assert_close(traced(x), wanted)
            # Tracing takes a cell apart.
            traced = torch.jit.script(module) if name == "LSTMCell" else traced
            torch.jit.save(traced, file := io.BytesIO())
            loaded = torch.jit.load(io.BytesIO(file.getvalue()))
            seen.clear()
            assert_close([loaded(x) for _ in range(4)], [wanted] * 4)
    assert "aten::lstm" in str(traced.inlined_graph)
    assert (len(seen), "native" in seen) == (4, False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["LSTM", "GRUCell"])
def test_export_and_counters_see_what_they_saw(name):
    module, x = getattr(nn, name)(5, 7), torch.randn(3, 5)

    def views():
        exported = torch.export.export(module, (x,))
        with FlopCounterMode(display=False) as counter:
            module(x)
        graphs = exported.graph, exported.run_decompositions().graph, exported.run_decompositions({}).graph
        return [[node.target for node in graph.nodes] for graph in graphs], counter.get_total_flops()

    with ostinato.enable():
        got = views()
    assert got == views()


@pytest.mark.filterwarnings("ignore")
def test_transforms_compilers_and_second_derivatives_work(seen):
    module, x = nn.GRU(5, 7).double(), torch.randn(4, 3, 5, dtype=torch.float64, requires_grad=True)

    def loss(x):
        return module(x)[0].square().sum()

    def uses():
        first = torch.autograd.grad(loss(x), x, create_graph=True)[0]
        compiled = torch.compile(loss, backend="aot_eager")(x)
        return torch.func.grad(loss)(x), torch.autograd.grad(first.square().sum(), x), compiled

    wanted = uses()
    with ostinato.enable():
        assert_close(uses(), wanted)
    assert seen == ["simd", "simd"]


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantisation_works():
    model, x = nn.Sequential(nn.LSTM(5, 7)), torch.randn(4, 3, 5)
    results = []
    for setting in (nullcontext, ostinato.enable):
        with setting():
            results.append(torch.ao.quantization.quantize_dynamic(model)(x))
    assert_close(*results, rtol=0, atol=0)


def test_accelerate_says_when_it_finds_nothing():
    with pytest.warns(ostinato.SkippedModuleWarning, match=r"no torch.nn RNN or cell in Linear.*enable"):
        ostinato.accelerate(nn.Linear(2, 2))


def test_a_thread_may_outlive_the_main_one():
    child = run_python(
        "import threading, torch, ostinato\n"
        "from ostinato.backends import ahead\n"
        "ostinato.enable()\n"
        "def work():\n"
        "    threading.main_thread().join()\n"
        "    with ostinato.algorithm('simd'): torch.nn.GRU(3, 4)(torch.zeros(5, 2, 3))\n"
        "    ahead.offered_rehearsal.set(lambda: ahead.current_collector()(lambda: print('compiled')))\n"
        "    ahead.compile_ahead()\n"
        "threading.Thread(target=work).start()\n"
    )
    assert (child.stdout, child.stderr) == ("compiled\n", "")


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_a_batch_first_input_may_change_before_backward_on_a_cpu(name, seen):
    module, leaf = getattr(nn, name)(5, 5, batch_first=True), torch.randn(4, 3, 5, requires_grad=True)

    def gradients():
        x = leaf.clone()
        x += module(x)[0]
        return torch.autograd.grad(x.square().sum(), [leaf, *module.parameters()])

    wanted = gradients()
    with ostinato.enable():
        assert_close([gradients() for _ in range(3)], [wanted] * 3, rtol=1e-4, atol=1e-4)
    assert seen == ["simd"] * 3


def test_gradients_may_be_switched_on_in_inference_mode():
    module = LAYERS["gru"]()
    with torch.inference_mode(), torch.enable_grad():
        wanted = module(x := torch.randn(4, 3, 5))
        with ostinato.enable():
            assert_close(module(x), wanted)


def test_the_rule_for_large_cells_puts_no_bound_on_a_symbolic_batch():
    with FakeTensorMode(shape_env=(shapes := ShapeEnv())), torch.no_grad(), ostinato.enable():
        batch = shapes.create_symintnode(shapes.create_symbol(3, ConstantSource("batch")), hint=3)
        tensors = [torch.empty(shape, device="cuda") for shape in ((batch, 5), (batch, 7), (7, 5), (7, 7))]
        torch.rnn_tanh_cell(*tensors)
    assert not shapes.guards


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "error::torch.jit.TracerWarning")
def test_the_rule_for_large_cells_reads_no_traced_size(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    with torch.no_grad(), ostinato.enable():
        tensors = tuple(map(torch.randn, ((3, 5), (3, 7), (21, 5), (21, 7))))
        torch.jit.trace(lambda *given: torch.gru_cell(*given).relu(), tensors, check_trace=False)
