"""`ostinato.Scan` as a module: its arguments, and the rest of PyTorch around it."""

import copy
import io
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ostinato
from ostinato.cells.operations import installed_clamps
from ostinato.testing.accuracy import is_accurate, relative_error
from steps import unrolled
from support.scans import Inline, converted, example, masks, outcome, reference

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def prepared(name, dtype=torch.float64, device="cpu"):
    step, *arguments = example(name)
    return ostinato.Scan(step.to(device, dtype)), *converted(arguments, dtype, device)


def assert_equals_loop(run, step, xs, state):
    torch.testing.assert_close(outcome(run, step, xs, state), outcome(partial(unrolled, step), step, xs, state))


@pytest.mark.parametrize("algorithm", ["simd", "loop"])
@pytest.mark.parametrize("name", ["CfC", "PlainLSTM"])
def test_batch_first(name, algorithm):
    (scan, xs, state), options = prepared(name), masks(5, 3)
    scan.batch_first, turned = True, partial(tree_map, lambda own: own.transpose(0, 1))
    with ostinato.algorithm(algorithm):
        ys, final = scan(turned(xs), state, lengths=options["lengths"].tolist(), resets=options["resets"].T)
    torch.testing.assert_close((turned(ys), final), reference(scan.step, xs, state, **options))


def test_it_adds_nothing_to_the_step_and_survives_copies():
    scan, xs, state = prepared("EntityLSTM")
    assert scan(xs, state)[1]["basin"] is state["basin"]
    assert list(scan.state_dict()) == [f"step.{name}" for name in scan.step.state_dict()]
    torch.save(scan, file := io.BytesIO())
    for other in (copy.deepcopy(scan), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_equals_loop(other, other.step, xs, state)


def test_a_state_that_starts_as_none_or_broadcasts():
    step = Inline(lambda self, x, h: (x if h is None else x + h / 2,) * 2)
    xs = torch.randn(4, 3, 2)
    for state in (None, torch.ones(1, 2)):
        torch.testing.assert_close(ostinato.Scan(step)(xs, state), unrolled(step, xs, state))


BAD_CALLS = {
    "xs must be a tensor": ([[1.0]], {}),
    "same axes of time and batch": ((torch.ones(4, 3, 2), torch.ones(5, 3, 2)), {}),
    "at least one step": (torch.ones(0, 3, 2), {}),
    "lengths must have shape": (torch.ones(4, 3, 2), {"lengths": [1, 2]}),
    "lengths must lie between": (torch.ones(4, 3, 2), {"lengths": [1, 2, 5]}),
    "resets must have shape": (torch.ones(4, 3, 2), {"resets": torch.ones(3, 4)}),
    "size of tensor a": (torch.ones(4, 3, 7), {}),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_names_its_cause(message):
    xs, options = BAD_CALLS[message]
    with pytest.raises((TypeError, RuntimeError), match=message):
        ostinato.Scan(Inline(lambda self, x, h: (h, x + h)))(xs, torch.ones(3, 2), **options)


def test_a_bad_step_names_its_cause():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        ostinato.Scan(lambda x, h: (x, h))
    with pytest.raises(TypeError, match="must return a pair"):
        ostinato.Scan(Inline(lambda self, x, h: x + h))(torch.ones(4, 2, 2), torch.ones(2, 2))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["SRU", "EntityLSTM", "ChoGRU", "PlainLSTM"])
def test_autocast(name, device):
    (exact, *precise), (scan, *arguments) = prepared(name, device=device), prepared(name, torch.float32, device)
    want, casting = outcome(partial(unrolled, exact.step), exact, *precise), torch.autocast(device, torch.bfloat16)
    loop = outcome(casting(partial(unrolled, scan.step)), scan, *arguments)
    assert casting(ostinato.explain)(scan, *arguments).algorithm != "loop"
    for own, other, true in zip(outcome(casting(scan), scan, *arguments), loop, want, strict=True):
        assert own.dtype == other.dtype or (name, device) == ("PlainLSTM", "cuda")
        assert is_accurate(relative_error(own, true), relative_error(other, true), torch.bfloat16, tf32=False)


@pytest.mark.parametrize("name", ["SRU", "ChoGRU"])
def test_second_derivatives(name, monkeypatch):
    monkeypatch.setattr("ostinato.scan.hoisting.LEAST_MULTIPLIES", 1)
    scan, xs, state = prepared(name)

    def penalty(run, xs, state):
        (gradient,) = torch.autograd.grad(run(xs, state)[0].square().sum(), xs, create_graph=True)
        return gradient

    got, want = (outcome(partial(penalty, run), scan, xs, state) for run in (scan, partial(unrolled, scan.step)))
    torch.testing.assert_close(got, want)


def test_a_retained_graph_and_batched_gradients():
    scan, xs, state = prepared("ChoGRU")
    ys, each = scan(xs, state)[0], torch.randn(2, 5, 3, 20, dtype=torch.float64)
    apart = [torch.autograd.grad(ys, xs, own, retain_graph=True)[0] for own in each]
    torch.testing.assert_close(torch.autograd.grad(ys, xs, each, is_grads_batched=True)[0], torch.stack(apart))


@pytest.mark.parametrize("name", ["LIF", "ChoGRU"])
def test_checkpointing_from_the_first_call(name):
    scan, xs, state = prepared(name)
    assert_equals_loop(partial(checkpoint, scan, use_reentrant=False), scan.step, xs, state)


def test_inference_mode():
    scan, xs, state = prepared("Sampler")
    with torch.inference_mode(), ostinato.algorithm("simd"):
        xs = tree_map(torch.clone, xs)
        torch.testing.assert_close(scan(xs, state), unrolled(scan.step, xs, state))


def test_compile_keeps_the_kernels(monkeypatch):
    scan, xs, state = prepared("ChoGRU")
    monkeypatch.setattr("ostinato.nn.scan.run_loop", lambda call: pytest.fail("it ran the loop"))
    assert_equals_loop(torch.compile(lambda xs, h: scan(xs * 1, h), backend="aot_eager"), scan.step, xs, state)


def test_transforms_and_export_follow_the_loop():
    scan, xs, state = prepared("ChoGRU")
    want = unrolled(scan.step, xs, state)
    torch.testing.assert_close(torch.export.export(scan, (xs.detach(), state.detach())).module()(xs, state), want)
    gradient = torch.func.grad(lambda xs: scan(xs, state)[0].sum())(xs.detach())
    torch.testing.assert_close(gradient, torch.autograd.grad(want[0].sum(), xs)[0])


def test_ddp(tmp_path):
    scan, xs, state = prepared("ChoGRU")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(scan)
        for _ in range(2):
            wrapped(xs, state)[0].sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    want = torch.autograd.grad(2 * unrolled(scan.step, xs, state)[0].sum(), list(scan.parameters()))
    torch.testing.assert_close([own.grad for own in scan.parameters()], list(want))


@pytest.mark.interpreter
def test_replays_of_a_layer_with_heads_follow_new_lengths():
    step, xs, state = example("HeadedSLSTM", 8, 11, 1)
    scan = ostinato.Scan(step)
    with torch.no_grad(), ostinato.algorithm("persistent"):
        for steps in (5, 5, 5, 5, 5, 6, 7, 8, 6, 7, 8):
            own = torch.randn_like(xs[:steps])
            torch.testing.assert_close(scan(own, state), unrolled(step, own, state))


@pytest.mark.gpu
def test_scalars_on_the_cpu_dropout_and_norms_beside_a_gpu():
    def step(self, x, h):
        return (self.drop(self.norm(self.cell(x, h)) * self.leak) + torch.tensor(0.25),) * 2

    layers = {"cell": torch.nn.GRUCell(8, 8), "norm": torch.nn.RMSNorm(8), "drop": torch.nn.Dropout(1e-9)}
    scan = ostinato.Scan(Inline(step, leak=torch.tensor(0.5), **layers)).cuda()
    with ostinato.algorithm("persistent"):
        assert_equals_loop(scan, scan.step, torch.randn(4, 3, 8, device="cuda"), torch.randn(3, 8, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["LIF", "EntityLSTM", "ChoGRU"])
def test_a_cuda_graph_reads_current_weights(name):
    (scan, xs, state), graph, stream = (
        prepared(name, torch.float32, "cuda"),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )

    def train(run):
        results = tree_leaves(run(xs, state))
        return [own.detach() for own in results], torch.autograd.grad(results[0].sum(), list(scan.parameters()))

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        train(scan)
        with torch.cuda.graph(graph, stream=stream):
            got = train(scan)
    for parameter in scan.parameters():
        parameter.data.mul_(0.5)
    graph.replay()
    torch.testing.assert_close(got, train(partial(unrolled, scan.step)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_first_call_of_a_process_may_be_without_gradients(mode):
    (scan, xs, state), _ = prepared("ChoGRU"), installed_clamps.cache_clear()
    with mode(), ostinato.algorithm("simd"):
        torch.testing.assert_close(scan(xs, state), unrolled(scan.step, xs, state))


@pytest.mark.parametrize("name", ["MinGRU", "ChoGRU"])
def test_the_outputs_may_be_changed_in_place(name):
    scan, xs, state = prepared(name)
    runs = scan, partial(unrolled, scan.step)
    torch.testing.assert_close(*(outcome(lambda *own, run=run: run(*own)[0].relu_(), scan, xs, state) for run in runs))


@pytest.mark.parametrize("algorithm", ["simd", "loop"])
def test_the_state_may_come_back_in_other_containers_and_an_output_may_be_none(algorithm):
    def step(self, x, state):
        (a, b), c = state["pair"], state["c"]
        return (None, a), {"c": c + a, "pair": [(a + x).tanh(), b * a]}

    xs, (a, b, c), lengths = torch.randn(4, 3, 2), torch.randn(3, 3, 2), torch.tensor([4, 4, 4])
    want = unrolled(lambda *own: (lambda y, state: (y[1], state))(*step(None, *own)), xs, {"pair": (a, b), "c": c})
    for options in ({}, {"lengths": lengths, "resets": torch.zeros(4, 3, dtype=torch.bool)}):
        with ostinato.algorithm(algorithm):
            (nothing, ys), state = ostinato.Scan(Inline(step))(xs, {"pair": (a, b), "c": c}, **options)
        assert nothing is None and list(state) == ["c", "pair"] and type(state["pair"]) is list
        torch.testing.assert_close((ys, state), want)


def test_a_step_that_depends_on_the_order_of_keys_runs_as_a_loop():
    def step(self, x, state):
        first, second = state.values()
        return first, {"b": first + x, "a": second * 2}

    xs, state = torch.randn(4, 3, 2), {"a": torch.randn(3, 2), "b": torch.randn(3, 2)}
    torch.testing.assert_close(ostinato.Scan(Inline(step))(xs, state), unrolled(Inline(step), xs, state))


def test_flops_count_as_in_the_loop():
    (scan, xs, state), counts = prepared("HeadedSLSTM"), []
    for run in (scan, partial(unrolled, scan.step)):
        with FlopCounterMode(display=False) as counter:
            run(xs, state)[0].sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0
