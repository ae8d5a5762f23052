"""`ostinato.Recurrent`, the shipped cells, and the options that every cell has."""

import copy
import math
import pickle
import re
import sys

import pytest
import torch
from torch.nn import functional

import ostinato
from ostinato import cells
from ostinato.backends.problem import Problem
from ostinato.backends.triton.codegen import lower
from ostinato.backends.triton.families import ranked_plans
from ostinato.cells import UnsupportedOperation
from ostinato.cells.freezing import freeze, thaw
from ostinato.cells.tracing import trace
from ostinato.engine.choice import Choice
from support import variants
from support.cases import LOOP
from support.children import run_python
from support.lowering import run_lowered, run_traced
from support.user_cells import DEFINITIONS, CellCase, CellTrial, minimal_gated

OPTIONS = [
    {"initial_states": False, "bias": False},
    {"layout": "both", "num_layers": 2, "bidirectional": True, "all_states": True, "batch_first": True},
    {"layout": "both", "reverse": True, "heads": 3, "recurrent_dropout": 0.4, "zoneout": 0.3},
    {
        "layout": "packed",
        "bidirectional": True,
        "num_layers": 2,
        "recurrent_dropout": 0.4,
        "zoneout": 0.3,
        "all_states": True,
    },
    {"layout": "packed", "reverse": True, "recurrent_dropout": 0.4, "zoneout": 0.3, "trains": False},
]
EVERY_OPTION = OPTIONS[2] | {"all_states": True}
X = torch.linspace(-2, 2, 24).view(3, 2, 4)


def layer_of(expression):
    @ostinato.cell(gates=1, states=1)
    def odd(x, r, state):
        return (expression(x[0] + r[0]),)

    torch.manual_seed(0)
    return ostinato.Recurrent(odd, 4, 4)


@pytest.mark.parametrize("options", OPTIONS, ids=range(len(OPTIONS)))
@pytest.mark.parametrize("cell", DEFINITIONS)
def test_loop(cell, options):
    CellTrial(CellCase(cell, dtype=torch.float64, **options)).check(LOOP)


@pytest.mark.parametrize("heads", [1, 3])
def test_histories_and_heads_with_a_projection(heads):
    CellTrial(CellCase("LSTM", dtype=torch.float64, proj_size=6, heads=heads, **OPTIONS[1])).check(LOOP)


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("choice", "case"),
    [
        (Choice("persistent"), CellCase("minimal_gated", steps=4, **EVERY_OPTION)),
        (Choice("persistent"), CellCase("lopsided", steps=3, layout="packed", bidirectional=True)),
        (Choice("stepwise"), CellCase("slstm", steps=2, initial_states=False)),
        (Choice("stepwise"), CellCase("LSTM", steps=3, proj_size=5, reverse=True, all_states=True, layout="both")),
        (Choice("stepwise"), CellCase("GRU", steps=3, zoneout=0.3, trains=False)),
        (Choice("stepwise", False, variants.library), CellCase("layer_norm_lstm", 75, batch=5, steps=3, layout="both")),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_kernels(choice, case):
    CellTrial(case).check(choice)


def test_a_users_lstm_runs_the_built_in_code():
    assert lower(thaw(freeze(cells.LSTM, 256))).digest == lower(cells.LSTM).digest


def test_a_layer_norm_takes_one_round_of_reductions():
    traced = trace(thaw(freeze(cells.layer_norm_lstm, 256)))
    assert [len(program.rounds) for program in (traced.step, traced.slopes, traced.pullback)] == [2, 2, 2]


@pytest.mark.parametrize("hidden_size", [20, 64, 512, 4096])
def test_only_plans_that_can_reduce_are_offered(hidden_size):
    plans = ranked_plans(Problem(4, 2, 64, hidden_size, 0, 1, "half", True, 32, 512, 10, 8), variants.DEVICES["sm_90"])
    assert "mma grid" not in {plan.family for plan in plans}
    assert {plan.blocks for plan in plans if plan.family.startswith("triton")} == {1}


def test_slstm_survives_extreme_input_gates():
    layer = ostinato.Recurrent(cells.slstm, 4, 4)
    with torch.no_grad():
        layer.bias_ih_l0[:4] = torch.tensor([-500, -90, 90, 500])
    y, _ = layer(X)
    assert all(own.isfinite().all() for own in (y, *torch.autograd.grad(y.sum(), list(layer.parameters()))))


def test_slstm_is_smooth_where_its_stabiliser_changes_sides():
    x, r = torch.tensor([[0.0], [99], [1], [1]], dtype=torch.float64), torch.zeros(4, 1, dtype=torch.float64)
    x[0] = functional.logsigmoid(x[1])
    h = torch.zeros(1, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda x: cells.slstm(x, r, (h, h + 3, h + 1, h))[0], x.requires_grad_())


def without_gradient(x):
    with torch.no_grad():
        scale = x.sigmoid().mul_(2)
    return x * scale


def accumulated(x):
    total = torch.zeros_like(x)
    total += x
    total *= torch.ones(x.shape, dtype=x.dtype).copy_(x).tanh_()
    return total + x.clone().zero_() + x.clone().fill_(2)


ACTIVATIONS = (
    "softplus logsigmoid elu celu selu gelu silu mish leaky_relu hardtanh relu6 hardsigmoid hardswish softsign"
    " softshrink hardshrink tanhshrink"
)
EXPRESSIONS = {name: getattr(functional, name) for name in ACTIVATIONS.split()} | {
    "tanh gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "parameters": lambda x: functional.softplus(x, 2, 3) + functional.celu(x, 0.5) + functional.threshold(x, 1, 2),
    "small": lambda x: (torch.expm1(x * 1e-9) + torch.log1p(x * 1e-9)) * 1e9,
    "powers": lambda x: (1 + x.square()) ** 0.3 + 1.1**x + (x / 9).exp2() + (31 + x).log2() + (31 + x).log10(),
    "fused": lambda x: torch.lerp(x, x.tanh(), 0.3).addcmul(x, x.sigmoid(), value=2).addcdiv(x, 1 + x * x),
    "softplus at its threshold": lambda x: functional.softplus(x, 1, 2),
    "clamp": lambda x: x.clamp(-1, 2) + 3 * x.clamp(min=0) + 5 * x.clamp(max=1) + x.clone().clamp_(3, 3),
    "one-sided clamps": lambda x: x.clamp_min(0) + 3 * x.clamp_max(1) + 5 * x.clone().clamp_max_(2),
    "clamp by constant tensors": lambda x: x.clamp(torch.tensor(-1.0), torch.tensor(2.0)) + x.clamp_max(x.new_ones(())),
    "clamp by variables": lambda x: x.clamp(min=2 - x) + x.clamp_max(3 * x) + torch.ones_like(x).clamp_min(x),
    "extremes": lambda x: torch.maximum(x, 2 - x) + torch.minimum(x, torch.zeros_like(x)) + x.abs() + x.relu(),
    "masks": lambda x: torch.where((x > 1) ^ (x > -1) | x.isnan(), x, -x),
    "isinf": lambda x: torch.where(torch.where(x > 0, -math.inf, x).isinf(), x, 2 * x),
    "no_grad": without_gradient,
    "in place": accumulated,
    "prelu": lambda x: functional.prelu(x, x.new_full((1,), 0.2)),
    "shrink at the bound": lambda x: functional.softshrink(x, 1) + functional.hardshrink(x, 2),
    "powers of zero": lambda x: (x / 9).abs() ** 1.5 + (x / 9).abs() ** 2.3,
    "integers": lambda x: x * (2 * (x > 0) - 1) + x * torch.where(x > 1, 2, 3) + (x < 0).int(),
    "arithmetic on masks": lambda x: x * ((x > 0) * (x < 3) + (x > 1)) + x * torch.where(x > 0, x > 2, x < -2),
    "rounded constants": lambda x: x * torch.tensor(2.7).long() + (torch.tensor(6) & 3) + torch.full_like(x > 0, 0.5),
    "tensors as constants": lambda x: x * torch.tensor([0.5]) + torch.tensor(0.25).item() + torch.full((), 2.0),
}
POINTS = torch.tensor([-30, -7, -3, -2, -1, -0.4, -1e-3, 0, 1e-3, 0.4, 1, 2, 3, 6, 19, 30], dtype=torch.float64)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy reports the overflows that saturate.
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_operations_match_pytorch_at_kinks_too(name):
    cell, x = thaw(layer_of(EXPRESSIONS[name])._cell), POINTS.clone().requires_grad_()
    y = EXPRESSIONS[name](x)
    expected = torch.stack([y, *torch.autograd.grad(y.sum(), x), torch.zeros_like(x)]).detach()
    arguments = (POINTS,), (POINTS,), (torch.ones_like(x),)
    # PyTorch's hardsigmoid has its slope in float32.
    torch.testing.assert_close(run_traced(trace(cell), *arguments), expected, rtol=1e-7, atol=1e-12)
    torch.testing.assert_close(run_lowered(cell, *arguments), expected, rtol=1e-5, atol=3e-6)


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: x * x.sum(-1, keepdim=True) / x.shape[-1],
        lambda x: x * x.var(1, keepdim=True) + x.mean(-1, keepdim=True).sum(-1, keepdim=True),
        lambda x: functional.rms_norm(x, (4,), eps=1e-3),
        lambda x: functional.layer_norm(x + 1e3, (4,)),
        lambda x: x + (x - x.detach()).std(-1, keepdim=True),
    ],
)
def test_reductions_match_pytorch(expression):
    layer, x = layer_of(expression).double(), X[:1].double().requires_grad_()
    want = expression(functional.linear(x[0], layer.weight_ih_l0, layer.bias_ih_l0 + layer.bias_hh_l0))
    got = layer(x)[0][0]
    torch.testing.assert_close(*((own, *torch.autograd.grad(own, x, X[1].double())) for own in (got, want)))


def test_a_cell_may_be_deeper_than_pythons_stack():
    def expression(x):
        for _ in range(2 * sys.getrecursionlimit()):
            x = x.tanh()
        return x if x.requires_grad else -x

    cell, x = thaw(layer_of(expression)._cell), POINTS.clone().requires_grad_()
    y = expression(x)
    expected = torch.stack([y, *torch.autograd.grad(y.sum(), x), torch.zeros_like(x)]).detach()
    torch.testing.assert_close(run_traced(trace(cell), (POINTS,), (POINTS,), (torch.ones_like(x),)), expected)
    assert lower(cell).slots == 1


def test_a_vector_may_be_given_a_batch_axis():
    def function(x, r, state, slope):
        return (functional.prelu(x[0], slope) + slope[None] * r[0] + slope.view(1, -1),)

    layer = ostinato.Recurrent(ostinato.cell(gates=1, states=1, vectors=["slope"])(function), 4, 4)
    torch.nn.init.normal_(layer.slope_l0)
    x = functional.linear(X[0], layer.weight_ih_l0, layer.bias_ih_l0)
    torch.testing.assert_close(layer(X[:1])[0][0], *function([x], [layer.bias_hh_l0], (), layer.slope_l0))


@pytest.mark.parametrize(
    ("dtype", "computed"), [(None, torch.float32), (torch.bfloat16, torch.float32), (torch.float64, torch.float64)]
)
def test_finfo_describes_the_dtype_that_the_cell_computes_in(dtype, computed):
    cell = ostinato.cell(gates=1, states=1)(lambda x, r, state: (state[0] + torch.finfo(x[0].dtype).tiny,))
    y, _ = ostinato.Recurrent(cell, 4, 4, dtype=dtype)(X[:1].to(dtype))
    assert y.eq(torch.finfo(computed).tiny).all()


def test_a_cell_may_call_compiled_code():
    compiled = torch.compile(lambda x: x * x.sigmoid(), backend="eager")
    torch.testing.assert_close(layer_of(compiled)(X), layer_of(functional.silu)(X))


def test_a_decorated_cell_can_be_pickled():
    assert pickle.loads(pickle.dumps(minimal_gated)) is minimal_gated


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sign())
    backward = staticmethod(lambda ctx, gradient: gradient)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (lambda x: x.cumsum(-1), "aten.cumsum"),
        (lambda x: functional.dropout(x), "dropout: aten.empty_like"),
        (lambda x: x if (x > 0) else -x, "__bool__"),
        (lambda x: x * x.tolist()[0][0], "tolist"),
        (lambda x: x - x.mean(0, keepdim=True), "aten.mean.*only across the units"),
        (lambda x: x - x.sum(), "aten.sum.*only across the units"),
        (lambda x: x + x.detach().mul_(2), "aten.mul_"),
        (lambda x, count=torch.zeros(()): x * count.add_(1), "aten.add_ writes"),  # noqa: B008
        (lambda x: torch.no_grad()(x.clamp_)(-1, 1), "aten.clamp_ under no_grad"),
        (lambda x: x * x.clone().detach_(), "detach_"),
        (lambda x: setattr(x, "data", x.tanh()) or x, "data = "),
        (lambda x: x.register_hook(torch.sign) if x.requires_grad else x, "register_hook"),
        (lambda x: x * x.long(), "long.*torch.int64"),
        (lambda x: x * ((x > 0).int() & 2), "bitwise_and.*torch.int32"),
        (lambda x: x * x.view(torch.int32), "view.dtype"),
        (lambda x: x.view(-1), "aten.view changes the shape"),
        (lambda x: StraightThrough.apply(x), "autograd.Function"),
        (lambda x: Reversal.apply(x), "autograd.Function"),
    ],
)
def test_a_refusal_names_the_operation_and_the_line(expression, message):
    with pytest.raises(UnsupportedOperation, match=f"'odd'.*{message}") as refusal:
        layer_of(expression)
    assert re.search(r'test_user_cells.py", line \d+\n.*lambda', str(refusal.value))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: layer_of(lambda x: x / len(x)), "batch size"),
        (lambda: layer_of(lambda x: x.sum(-1, keepdim=True)), r"\[batch, hidden\]"),
        (lambda: ostinato.Recurrent(minimal_gated.function, 4, 4), "ostinato.cell"),
        (lambda: ostinato.cell(gates=1, states=1, vectors=["bias_ih"])(abs), "bias_ih"),
        (lambda: ostinato.cell(gates=1, states=1, vectors="gain"), "string"),
        (lambda: ostinato.Recurrent(minimal_gated, 4, 4)(X, torch.zeros(1, 2, 4)), "tuple of 1"),
        (lambda: ostinato.Recurrent(minimal_gated, 4, 4, proj_size=2), "proj_size"),
        (lambda: ostinato.GRU(4, 4, heads=3), "heads"),
        (lambda: ostinato.GRU(4, 4, zoneout=1.5), "zoneout"),
        (lambda: ostinato.GRU(4, 4, reverse=True, bidirectional=True), "reverse"),
        (lambda: ostinato.LSTM(4, 4, proj_size=2, recurrent_dropout=0.1), "proj_size"),
        (lambda: ostinato.LSTM(4, 4, proj_size=3, heads=2), "divisor of proj_size"),
        (lambda: ostinato.explain(ostinato.GRU(4, 4), X, length=[1, 2]), r"GRU.forward\(\) .* 'length'"),
        (lambda: ostinato.explain(ostinato.GRUCell(4, 4), X[0], lengths=[1, 2]), r"GRUCell.forward\(\) .* 'lengths'"),
        (lambda: ostinato.to_flat(ostinato.GRU(4, 4, reverse=True), "cudnn"), "reverse"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_parameters():
    layer = ostinato.Recurrent(minimal_gated, 3, 8, bidirectional=True, heads=2, bias="input", dtype=torch.float64)
    shapes = {"weight_ih": (16, 3), "weight_hh": (16, 4), "bias_ih": (16,), "gain": (8,)}
    wanted = [(f"{kind}_l0{suffix}", shape) for suffix in ("", "_reverse") for kind, shape in shapes.items()]
    assert [(name, own.shape) for name, own in layer.state_dict().items()] == wanted
    assert layer.gain_l0.eq(1).all() and 0 < layer.weight_hh_l0.abs().max() <= 1 / math.sqrt(8)
    assert ostinato.Recurrent(cells.peephole_lstm, 3, 8).peephole_o_l0.eq(0).all()
    assert repr(layer) == "Recurrent(minimal_gated, 3, 8, bias=input, bidirectional=True, heads=2)"


def test_unbatched_and_empty_histories():
    layer = ostinato.GRU(4, 5, 2, bidirectional=True)
    torch.testing.assert_close(layer(X[:, 0], return_all_states=True)[1], layer(X, return_all_states=True)[1][:, :, 0])
    assert layer(X[:, :0], return_all_states=True)[1].shape == (3, 4, 0, 5)


def test_restore_skips_an_option_that_evaluation_does_not_use():
    with pytest.warns(ostinato.SkippedModuleWarning, match="recurrent_dropout"):
        ostinato.restore(ostinato.GRU(4, 4, recurrent_dropout=0.2).eval())


def test_one_function_with_a_changed_constant_is_another_cell():
    scale = 1.0
    cell = ostinato.cell(gates=1, states=1)(lambda x, r, state: (scale * (x[0] + r[0]),))
    first = ostinato.Recurrent(cell, 4, 4)
    scale = 2.0
    second = ostinato.Recurrent(cell, 4, 4)
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(second(X[:1])[0], 2 * first(X[:1])[0])
    assert lower(first._network().cell).digest != lower(second._network().cell).digest


def test_copies_and_a_new_process_need_no_function(tmp_path):
    layer = layer_of(lambda x: functional.layer_norm(0.3 * x, (4,)))
    y = layer(X)[0]
    assert all(torch.equal(other(X)[0], y) for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))))
    torch.save((layer, X, y), tmp_path / "saved")
    child = run_python(
        f"import torch; layer, x, y = torch.load({str(tmp_path / 'saved')!r}, weights_only=False)\n"
        "assert torch.equal(layer(x)[0], y)"
    )
    assert child.returncode == 0, child.stderr


def test_second_derivatives():
    layer = CellCase("layer_norm_lstm", 3, 2, **EVERY_OPTION).build().double()

    def histories(x):
        torch.manual_seed(0)
        return layer(x, return_all_states=True)[1]

    assert torch.autograd.gradgradcheck(histories, X[:2, 0, :2].double().requires_grad_())


def test_gradients_for_each_sample():
    layer = CellCase("peephole_lstm", 4, 4, heads=2, reverse=True).build()

    def loss(weights, x):
        return torch.func.functional_call(layer, weights, x, {"return_all_states": True})[1][1].square().sum()

    weights = dict(layer.named_parameters())
    found = torch.vmap(torch.func.grad(loss), (None, 1))(weights, X)
    wanted = torch.autograd.grad(loss(weights, X[:, 1]), list(weights.values()))
    torch.testing.assert_close([gradient[1] for gradient in found.values()], list(wanted))


def test_an_infinite_slope_in_the_padding_does_not_reach_a_differentiable_gradient():
    root = ostinato.cell(gates=1, states=1)(lambda x, r, state: (x[0].abs().sqrt() + r[0],))
    layer, x, lengths = ostinato.Recurrent(root, 3, 4, bias=False), torch.randn(3, 2, 3), [3, 1]

    def gradients(create_graph):
        with ostinato.algorithm("loop"):
            y, _ = layer(x, lengths=lengths)
            return torch.autograd.grad(y.sum(), list(layer.parameters()), create_graph=create_graph)

    torch.testing.assert_close(gradients(True), gradients(False))


def test_a_differentiable_gradient_through_a_state_that_only_counts():
    @ostinato.cell(gates=1, states=2)
    def averaging(x, r, state):
        h, count = state[0], state[1] + 1
        return h + (torch.tanh(x[0] + r[0]) - h) / count, count

    x = torch.randn(4, 2, 3, requires_grad=True)
    y, (_, count) = ostinato.Recurrent(averaging, 3, 5)(x)
    differentiable = torch.autograd.grad((y * count).sum(), x, create_graph=True)
    torch.testing.assert_close(differentiable, torch.autograd.grad((y * count).sum(), x))
