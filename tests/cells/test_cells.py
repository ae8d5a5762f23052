import contextlib
import math
import pickle
import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ostinato.backends.triton.codegen import lower
from ostinato.cells import GRU, LSTM, RNN_RELU, RNN_TANH, Cell
from ostinato.cells.operations import UnsupportedOperation
from ostinato.cells.tracing import trace
from support.lowering import run_lowered, run_traced


def clipped_lstm(limit):
    def function(x, r, state):
        i, f, g, o = (a + b for a, b in zip(x, r, strict=True))
        c = (f.sigmoid() * state[1] + i.sigmoid() * g.tanh()).clamp(-limit, limit)
        return o.sigmoid() * c.tanh(), c

    return Cell("clipped", 4, 2, function)


def subtracting(x, r, state):
    return (torch.tanh(x[0] - r[0]) - state[0] / 3,)


def partly_merged(x, r, state):
    h, c = state
    peephole = torch.sigmoid((x[0] + 0.5 * c) + (1 + r[0]))
    read_twice = torch.tanh(x[1] + r[1]) * r[1]
    return peephole * read_twice + torch.add(x[2], r[2], alpha=2) * h, c


def stabilised(x, r, state):
    _, c, n, m = state
    i, f, z = (a + b for a, b in zip(x, r, strict=True))
    f = torch.log(torch.sigmoid(f)) + m
    m = torch.maximum(f, i).detach()
    i, f = torch.exp(i - m), torch.exp(f - m)
    c, n = f * c + i * z.tanh(), f * n.abs() + i
    return c / n, c, n, m


def assorted(x, r, state):
    a, b, h = x[0], r[0], state[0]
    masks = (
        torch.where((a > 0) & ~(b >= h) | (a == b), -a, 0.1)
        + (a != h).float() * (b < 0)
        + torch.where(b <= 0, 1, 0.5 * h)
    )
    roots = (1 + a**2).sqrt() + torch.rsqrt(2 + b * b) + (1 + h.abs()) ** -1.5 + 2 / (3 + a.sigmoid())
    bounds = torch.minimum(a, b) * torch.maximum(b, h) + h.clamp(min=a) + a.clamp_max(torch.tensor(0.25))
    return (masks + roots + bounds.relu_() + b.clamp(1e-50, math.inf),)


def linear(x, r, state):
    return (x[0] + r[0] + 0.5 * state[0],)


CELLS = [
    LSTM,
    GRU,
    RNN_TANH,
    RNN_RELU,
    clipped_lstm(0.5),
    Cell("subtracting", 1, 1, subtracting),
    Cell("partly_merged", 3, 2, partly_merged),
    Cell("stabilised", 3, 4, stabilised),
    Cell("assorted", 1, 1, assorted),
    Cell("linear", 1, 1, linear),
]
every_cell = pytest.mark.parametrize("cell", CELLS, ids=lambda cell: cell.name)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODES = ["portable", "accurate", "approx_tanh"] if DEVICE == "cuda" and not torch.version.hip else ["portable"]
WIDTH = 256


def example(cell):
    """Random arguments in slot form, and what the cell's own function and autograd make of them."""
    generator = torch.Generator().manual_seed(0)
    x, r, state, gradients = (
        tuple(torch.randn(WIDTH, generator=generator).double().requires_grad_() for _ in range(count))
        for count in (cell.gates, cell.gates, cell.states, cell.states)
    )
    new_state = cell.function(x, r, state)
    loss = sum((value * gradient).sum() for value, gradient in zip(new_state, gradients, strict=True))
    pre, sources = list(x), list(x)
    for k, slot in enumerate(trace(cell).recurrent_slots):
        if slot == k:
            pre[k] = x[k] + r[k]
        else:
            pre.append(r[k])
            sources.append(r[k])
    expected = torch.autograd.grad(loss, (*sources, *state), materialize_grads=True)
    return tuple(pre), state, gradients, torch.stack((*new_state, *expected)).detach()


@every_cell
def test_traced_cell_matches_autograd(cell):
    *arguments, expected = example(cell)
    torch.testing.assert_close(run_traced(trace(cell), *arguments), expected, rtol=1e-12, atol=1e-13)


@every_cell
def test_autograd_through_the_traced_step_matches(cell):
    pre, state, gradients, expected = example(cell)
    loss = sum((value * each).sum() for value, each in zip(trace(cell).step(pre, state), gradients, strict=True))
    found = torch.autograd.grad(loss, (*pre, *state), materialize_grads=True)
    torch.testing.assert_close(torch.stack(found), expected[cell.states :], rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("cell", [LSTM, GRU], ids=lambda cell: cell.name)
def test_the_derivative_is_differentiable(cell):
    groups = [torch.stack(group)[:, :2].detach().requires_grad_() for group in example(cell)[:3]]
    assert torch.autograd.gradcheck(lambda *groups: run_traced(trace(cell), *map(tuple, groups)), groups)


@every_cell
def test_traced_cell_keeps_the_dtype(cell):
    pre, state, gradients = (tuple(each.bfloat16() for each in group) for group in example(cell)[:3])
    assert run_traced(trace(cell), pre, state, gradients).dtype == torch.bfloat16


@every_cell
@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "approx_tanh"])
def test_lowered_cell_matches_autograd(cell, mode):
    *arguments, expected = example(cell)
    torch.testing.assert_close(run_lowered(cell, *arguments, mode), expected, rtol=1e-5, atol=3e-6)


def test_a_quotient_by_a_root_keeps_its_numerator():
    """It is lowered to a product with the reciprocal root."""
    cell = Cell("scaled", 1, 1, lambda x, r, state: (state[0] / (2 + (x[0] + r[0]) ** 2).sqrt(),))
    *arguments, expected = example(cell)
    torch.testing.assert_close(run_lowered(cell, *arguments), expected, rtol=1e-5, atol=3e-6)


def test_slots():
    layouts = {cell.name: (trace(cell).slots, trace(cell).recurrent_slots, trace(cell).reads_output) for cell in CELLS}
    assert layouts["lstm"] == (4, (0, 1, 2, 3), False)
    assert layouts["gru"] == (4, (0, 1, 3), True)
    assert layouts["relu"] == (1, (0,), False)
    assert layouts["subtracting"] == (2, (1,), True)
    assert layouts["partly_merged"] == (5, (0, 3, 4), True)


def test_little_is_left_for_after_the_gradient_arrives():
    assert sorted(node.operation for node in trace(LSTM).pullback.body if node.operands) == ["add"] + 6 * ["mul"]
    assert [node.operation for node in trace(GRU).pullback.body] == 5 * ["mul"]


def test_a_structural_zero_is_a_float():
    pre, state, gradients, _ = example(LSTM)
    _, (into_h, _) = trace(LSTM).pullback(trace(LSTM).slopes(pre, state), gradients)
    assert type(into_h) is float and into_h == 0


@pytest.mark.parametrize("lowered", [False, True])
@pytest.mark.parametrize("activation", [torch.relu, lambda x: x.clamp(0, 1)], ids=["relu", "clamp"])
def test_masks_treat_edges_and_non_finite_values_as_pytorch_does(activation, lowered):
    cell = Cell("masked", 1, 1, lambda x, r, state: (activation(x[0] + r[0]),))
    pre = torch.tensor([-1, -1, 0, 1, 2, 0.5, math.nan, math.inf], dtype=torch.float64, requires_grad=True)
    gradient = torch.tensor([math.nan, math.inf, 3, 3, math.inf, 3, 3, 3], dtype=torch.float64)
    output = activation(pre)
    expected = torch.stack([output, *torch.autograd.grad(output, pre, gradient), torch.zeros_like(pre)])
    arguments = (pre,), (torch.zeros_like(pre),), (gradient,)
    found = run_lowered(cell, *arguments) if lowered else run_traced(trace(cell), *arguments)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def lowered_activation(activation, x, mode):
    cell = Cell("activation", 1, 1, lambda x, r, state: (activation(x[0] + r[0]),))
    return run_lowered(cell, (x,), (x,), (x,), mode)[0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy reports the overflows that saturate.
@pytest.mark.parametrize("mode", MODES)
def test_tanh_keeps_relative_accuracy_and_saturates(mode):
    x = torch.cat([torch.logspace(-30, 1.5, 512), torch.linspace(0.3, 1.5, 512)])
    x = torch.cat([x, -x])
    tolerance = 2**-11 if mode == "approx_tanh" else 3e-7
    torch.testing.assert_close(lowered_activation(torch.tanh, x, mode), x.double().tanh(), rtol=tolerance, atol=0)
    x = torch.tensor([0, 50, -50, 3e38, -3e38, math.inf, -math.inf, math.nan])
    torch.testing.assert_close(
        lowered_activation(torch.tanh, x, mode).float(), x.tanh(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("mode", MODES)
def test_a_closed_sigmoid_keeps_relative_accuracy(mode):
    x = torch.linspace(-80, 20, 1024)
    # Rounding the argument of exp2, near 115, alone costs 4e-6.
    torch.testing.assert_close(lowered_activation(torch.sigmoid, x, mode), x.double().sigmoid(), rtol=6e-6, atol=0)


def test_the_digest_follows_captured_constants():
    first, same, other = (lower(clipped_lstm(limit)) for limit in (1.0, 1.0, 2.0))
    assert repr(first) == repr(same) != repr(other)
    assert first.step.__name__ != other.step.__name__


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        lambda: torch.autograd.set_detect_anomaly(True),
        lambda: default_dtype(torch.bfloat16),
    ],
    ids=["no_grad", "inference_mode", "autocast", "meta", "anomaly", "default_dtype"],
)
def test_tracing_ignores_the_callers_modes(context):
    cell = clipped_lstm(0.3)
    rng_state = torch.get_rng_state()
    with context():
        anomaly_detection = torch.is_anomaly_enabled()
        trace(cell)
        assert torch.is_anomaly_enabled() == anomaly_detection
    assert torch.equal(torch.get_rng_state(), rng_state)
    test_traced_cell_matches_autograd(cell)


@contextlib.contextmanager
def default_dtype(dtype):
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


@pytest.mark.parametrize("reentrant", [False, True])
def test_tracing_inside_checkpointing_and_backward(reentrant):
    in_forward, in_backward = clipped_lstm(0.3), clipped_lstm(0.4)

    def tracing(cell, x):
        trace(cell)
        return x.sin()

    x = torch.ones(2, device=DEVICE, requires_grad=True)
    y = checkpoint(tracing, in_forward, x, use_reentrant=reentrant)
    y.register_hook(lambda gradient: tracing(in_backward, gradient))
    y.sum().backward()
    test_traced_cell_matches_autograd(in_forward)
    test_traced_cell_matches_autograd(in_backward)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (torch.lgamma, "aten.lgamma"),
        (torch.rand_like, "aten.rand_like"),
        (lambda x: x - x.mean(0, keepdim=True), "aten.mean"),
        (lambda x: x.half(), "torch.float16"),
        (lambda x: x**x, "aten.pow"),
        (lambda x, weight=torch.ones(3): x * weight, "outside the cell"),  # noqa: B008
    ],
)
def test_an_unsupported_operation_is_named(expression, message):
    with pytest.raises(UnsupportedOperation, match=f"'odd'.*{message}"):
        trace(Cell("odd", 1, 1, lambda x, r, state: (expression(x[0]),)))


def test_a_wrong_result_is_refused():
    with pytest.raises(ValueError, match="tuple of 2 tensors"):
        trace(Cell("short", 1, 2, linear))


def test_built_in_cells_survive_pickling():
    assert {pickle.loads(pickle.dumps(cell)) for cell in CELLS[:4]} == {LSTM, GRU, RNN_TANH, RNN_RELU}


def test_tracing_imports_nothing_slow():
    script = (
        "import sys; from ostinato.cells import LSTM, tracing; tracing.trace(LSTM); "
        "print(sorted({'triton', 'sympy', 'torch._dynamo'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
