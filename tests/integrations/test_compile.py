"""torch.compile, torch.export and the operators."""

import io
from unittest import mock

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.nn.utils.rnn import pack_padded_sequence

import ostinato
from ostinato.engine.native import run_native
from ostinato.integrations import operators
from ostinato.spec.storage import network_text
from support.children import run_python
from support.models import (
    DEVICE,
    HIDDEN,
    assert_close,
    draw,
    draw_masks,
    dynamic_shapes,
    results,
    stepper,
    tagger,
    torch_twin,
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


class Graphs(list):
    """A backend that keeps the operators of each forward and backward graph."""

    def keep(self, graph, inputs):
        self.append([str(node.target) for node in graph.graph.nodes if node.op == "call_function"])
        return make_boxed_func(graph)

    def compile(self, function, **options):
        return torch.compile(function, backend=aot_autograd(fw_compiler=self.keep), **options)

    def count(self, name):
        return [sum(name in target for target in graph) for graph in self]


def test_one_graph_serves_every_batch_and_length_without_unrolling():
    model, graphs = tagger(dropout=0.5), Graphs()
    compiled = graphs.compile(model, fullgraph=True, dynamic=True)
    for shape in ((5, 3), (9, 2), (70, 7)):
        x, masks = draw(*shape), draw_masks(*shape)
        assert_close(results(model, x, call=compiled, **masks), results(model, x, **masks))
    assert graphs.count("ostinato.recurrence") == [1, 1]
    assert graphs.count("sigmoid") == [0, 0]


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"kind": ostinato.GRU, "layers": 1, "bidirectional": True, "batch_first": True}, (3, 5)),
        ({"layers": 1, "proj_size": 5, "cell_clip": (-0.1, torch.inf), "bias": "input"}, (5,)),
        ({}, (5, 0)),
    ],
)
def test_options_compile(options, shape):
    model, x = tagger(**options), draw(*shape)
    hx = [torch.randn_like(state) for state in model(x)[1:]]
    hx = tuple(hx) if len(hx) > 1 else hx[0]
    assert_close(results(model, x, hx, call=Graphs().compile(model, fullgraph=True)), results(model, x, hx))


@pytest.mark.parametrize(("algorithm", "count"), [("auto", 0), ("loop", 2)])
def test_cells_compile_without_allow_rnn_and_are_pytorchs_unless_forced(algorithm, count):
    model, x, graphs = stepper(), draw(), Graphs()
    with torch._dynamo.config.patch(allow_rnn=False), ostinato.algorithm(algorithm):
        assert_close(results(model, x, call=graphs.compile(model, fullgraph=True)), results(torch_twin(model), x))
    assert graphs.count("ostinato.recurrence") == [count] * 2


def test_inductor_trains_and_replays():
    model, masks = tagger(), draw_masks()
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    for _ in range(4):  # warm-up, capture, and replays with new inputs and weights
        x = draw()
        got = [result.detach().clone() for result in results(model, x, call=compiled, **masks)]
        assert_close(got, results(model, x, **masks))
        with torch.no_grad():
            model.rnn.weight_hh_l0.mul_(0.9)
    assert DEVICE == "cpu" or not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_algorithm_holds_around_a_compiled_call_and_backward_follows(scans):
    model, x = tagger(layers=1), draw(2, 3)
    compiled = Graphs().compile(model, fullgraph=True)
    for name in ("loop", "stepwise", "loop"):
        with ostinato.algorithm(name):
            loss = compiled(x)[0].sum()
        loss.backward()
        assert scans[-2:] == [(name, "forward", 3), (name, "backward", 3)]
    with ostinato.algorithm("native"), pytest.raises(ostinato.UnsupportedError, match=r"native.*unroll"):
        compiled(x)


def test_a_compiled_backward_leaves_the_record_intact():
    model, x = tagger(), draw()
    loss = torch.compile(model, backend="eager", fullgraph=True)(x)[0].sum()
    first, second = (torch.autograd.grad(loss, list(model.parameters()), retain_graph=keep) for keep in (True, False))
    assert_close(first, second, 1e-30)


@pytest.mark.parametrize("allow_rnn", [False, True])
def test_the_automatic_choice_is_ours_and_is_not_traced_into(scans, allow_rnn):
    model, x, graphs = tagger(), draw(4, 2 + allow_rnn), Graphs()
    with torch._dynamo.config.patch(allow_rnn=allow_rnn), ostinato.algorithm("auto"):
        got = results(model, x, call=graphs.compile(model))
    assert [scan[1] for scan in scans] == ["forward"] * 2 + ["backward"] * 2
    assert_close(got, results(torch_twin(model), x))
    assert sum(graphs.count("ostinato")) == 2 * allow_rnn
    assert sum(graphs.count("addmm")) <= 2  # the model's own
    assert not any(graphs.count("sigmoid") + graphs.count("empty"))


def test_packed_input_and_transforms_break_the_graph():
    model, x = tagger(), draw()

    def packed(x):
        return [model.rnn(pack_padded_sequence(model.embed(x), [3, 5, 1], enforce_sorted=False))[0].data]

    def slopes(x):
        return [torch.func.grad(lambda x: model(x)[0].sum())(x)]

    for function in (packed, slopes):
        assert_close(Graphs().compile(function)(x), function(x))


def test_wrong_arguments_are_named_under_compile():
    compiled = Graphs().compile(tagger())
    with pytest.raises(RuntimeError, match=r"lengths must have shape"):
        compiled(draw(), lengths=[1, 2])


def test_importing_leaves_dynamo_alone():
    child = run_python(
        "import sys, torch, ostinato\n"
        "ostinato.GRU(2, 2)(torch.ones(2, 2), lengths=[1])\n"
        "assert 'torch._dynamo' not in sys.modules\n"
        "import torch._dynamo\n"
        "assert not torch._dynamo.config.allow_rnn\n"
    )
    assert child.returncode == 0, child.stderr


@pytest.mark.parametrize("strict", [False, True])
def test_export_has_a_dynamic_length_and_survives_saving(strict):
    model, shapes, file = tagger(), dynamic_shapes(["x", "lengths", "resets"]), io.BytesIO()
    torch.export.save(torch.export.export(model, (draw(),), draw_masks(), dynamic_shapes=shapes, strict=strict), file)
    loaded = torch.export.load(file).module()
    for shape in ((11, 4), (1, 2)):
        x, masks = draw(*shape), draw_masks(*shape)
        assert_close(results(loaded, x, **masks), results(model, x, **masks))


@pytest.mark.parametrize("saves", [True, False])
def test_opcheck(saves):
    rnn, masks = tagger(proj_size=5, layers=1).rnn if saves else tagger().rnn, draw_masks()
    x = torch.randn(5, 3, HIDDEN, device=DEVICE, requires_grad=True)
    h, c = (torch.randn_like(state).requires_grad_() for state in rnn(x)[1])
    seed = torch.tensor([7], device=DEVICE)
    rest = (*masks.values(), seed, network_text(rnn._network()), False, 0.5, "auto", False)
    torch.library.opcheck(torch.ops.ostinato.recurrence, (x, [h, c], list(rnn.parameters()), *rest, saves))
    call = (x.detach(), [h.detach(), c.detach()], [weight.detach() for weight in rnn.parameters()], *rest)
    y, hy, _, *saved = torch.ops.ostinato.recurrence(*call, True)
    wanted = [True] * (3 + len(call[2]))
    torch.library.opcheck(torch.ops.ostinato.recurrence_backward, ([y, hy, None], saved, wanted, *call))


@pytest.mark.parametrize(
    ("trains", "has_lengths", "is_native"), [(False, False, True), (True, False, False), (False, True, False)]
)
def test_compiled_inference_on_a_cpu_takes_pytorchs_operator_where_eager_calls_do(trains, has_lengths, is_native):
    module, x = ostinato.GRU(5, 3, 2, batch_first=True, bidirectional=True), torch.randn(1024, 2, 5)
    with torch.set_grad_enabled(trains), mock.patch.object(operators, "run_native", wraps=run_native) as native:
        found = Graphs().compile(module, fullgraph=True)(x, lengths=torch.full((1024,), 2) if has_lengths else None)
    assert native.called == is_native
    torch.testing.assert_close(found, torch_twin(module)(x))


@pytest.mark.parametrize("trains", [False, True])
def test_a_graph_break_takes_pytorchs_operator_where_eager_calls_do(trains):
    module, x = ostinato.GRU(5, 3), torch.randn(2, 1024, 5)
    with (
        torch.set_grad_enabled(trains),
        torch._dynamo.config.patch(allow_rnn=False),
        mock.patch("ostinato.engine.run.run_native", wraps=run_native) as native,
    ):
        found = Graphs().compile(lambda x: module(x * 2)[0] + 1)(x)
    assert native.called
    torch.testing.assert_close(found, torch_twin(module)(x * 2)[0] + 1)
