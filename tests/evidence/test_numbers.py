"""The accuracy rule on hard numbers, in every kernel family."""

import functools
import inspect
import math
import textwrap
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from support import cases
from support.cases import NATIVE, Trial, build_module
from support.standard import BY_NAME, DEVICE, facts_of, on_cpu, standard_case
from support.variants import FAMILIES

pytestmark = pytest.mark.gpu

SCALES = (2.0**-67, 2.0**-33, 2.0**-8, 2.0**33, 2.0**67)  # from below 1e-20 to above 1e20
PARTS = ("input", "h", "c", "weight_ih", "weight_hh", "bias", "dy", "final gradients", "all that enters")


@pytest.fixture(autouse=True)
def any_baseline_counts(monkeypatch):
    """These calls are ill-conditioned on purpose. Their baseline is cuDNN, which shares no code with the kernels."""
    monkeypatch.setattr(cases, "CREDIBLE_BASELINE", math.inf)


def named(trial, prefix):
    return [weight for name, weight in trial.module.named_parameters() if name.startswith(prefix)]


def tensors_of(trial, part):
    given = {
        "input": [trial.x],
        "h": trial.initial[:1],
        "c": trial.initial[1:],
        "dy": [trial.dy],
        "final gradients": trial.final_gradients,
        "all that enters": [trial.x, *trial.initial, *named(trial, "bias")],
    }
    return given.get(part, named(trial, part))


def check_where_pytorch_is_finite(trial, choice):
    trial.bind()
    finite = [name for name, result in on_cpu(trial.run(NATIVE)).items() if result.isfinite().all()]
    results = on_cpu(trial.run(choice))
    trial.verify({name: results[name] for name in finite}, choice)


def styles(*names):
    """The first to need the TF32 kernels is also the first to start."""
    waves = {"tf32": "shared kernels"}
    return [pytest.param(name, marks=pytest.mark.wave(waves.get(name, "medium"))) for name in names]


@pytest.mark.parametrize("variant", FAMILIES, ids=str)
@pytest.mark.parametrize("style", styles("tf32", "exact", "relu", "exact relu"))
def test_one_thing_scaled_at_a_time(variant, style, failures):
    """The values are exact in TF32 and the scales are powers of two, so that no huge sum changes sign by luck.

    A state that a step has computed is not exact, so huge recurrent weights get one step.
    """
    for part in PARTS:
        for scale in SCALES:
            steps = 1 if part == "weight_hh" and scale > 1 else 5
            trial = Trial(standard_case(variant, style, steps=steps))
            if "relu" in style and not trial.case.tf32:
                trial._avoid_the_kink()
            with torch.no_grad():
                for tensor in (trial.x, *trial.initial, *trial.module.parameters()):
                    tensor.copy_(tensor.half())
                trial.initial[0].copy_(trial.initial[0].bfloat16())  # the tag of `mma grid` takes its last bit
                for tensor in (scaled := tensors_of(trial, part)):
                    tensor.mul_(scale)
            if scaled:
                with failures.of(f"{part} times {scale:.0e}"):
                    check_where_pytorch_is_finite(trial, variant.choice)
    failures.report()


@pytest.mark.parametrize("variant", FAMILIES, ids=str)
@pytest.mark.parametrize("style", ["tf32", "exact"])
def test_saturated_gates(variant, style, failures):
    """At 4 a gate's slope is small, at 20 it is lost in float32, and at 100 the exponential overflows.

    Half of the units are pushed each way, except at -20: with all of them shut, the results themselves are tiny.
    """
    for bias in (4, 20, -20, 100):
        for gates in ("i", "f", "g", "o", "ifo"):
            trial = Trial(standard_case(variant, style))
            with torch.no_grad():
                for gate, own in zip("ifgo", trial.module.bias_ih_l0.chunk(4), strict=True):
                    own += bias * (own.sign() if bias > 0 else 1) * (gate in gates)
            with failures.of(f"gates {gates} at {bias}"):
                check_where_pytorch_is_finite(trial, variant.choice)
    failures.report()


@pytest.mark.wave("long")
@pytest.mark.parametrize(
    ("hidden_size", "names"),
    [
        (27, ("warp", "mma_block_32_units", "triton_stepwise")),
        (137, ("mma_cluster_32_units", "mma_grid_in_clusters", "triton_persistent")),
    ],
    ids=["narrow", "wide"],
)
def test_forget_gates_near_one_over_50000_steps(hidden_size, names, failures, steps=50_000):
    """The families share a call, whose oracle takes many seconds."""
    trial = Trial(standard_case(BY_NAME[names[0]], "exact", hidden_size=hidden_size, batch=1, steps=steps))
    with torch.no_grad():
        # Memories of 50 to 60,000 steps. An input gate to match keeps c from saturating and the dynamics from chaos.
        input_bias, forget_bias, _, _ = trial.module.bias_ih_l0.chunk(4)
        forget_bias.copy_(torch.linspace(4, 11, hidden_size))
        input_bias.copy_(-forget_bias)
    trial.expected = functools.cache(trial.expected)
    for tf32 in (False, True):
        trial.case = replace(trial.case, tf32=tf32)
        for variant in (BY_NAME[name] for name in names if BY_NAME[name].runs_on(facts_of(DEVICE))):
            with failures.of(variant):
                trial.verify(on_cpu(trial.run(variant.choice)), variant.choice)
    failures.report()


def trained_on_text(case, updates=300, batch=32):
    """The weights of a `torch.nn` character model, and some embedded text."""
    torch.manual_seed(0)
    text = torch.tensor(list(inspect.getsource(textwrap).encode("ascii", "ignore")), device=case.device)
    layer, head = build_module(case, torch.nn), torch.nn.Linear(case.hidden_size, 128, device=case.device)
    table, losses = torch.randn(128, case.input_size, device=case.device), []
    weights, step = [*layer.parameters(), *head.parameters()], torch.arange(case.steps + 1, device=case.device)

    def excerpts(count):
        return text[step[:, None] + torch.randint(len(text) - len(step), (count,), device=case.device)]

    for _ in range(updates):
        characters = excerpts(batch)
        loss = functional.cross_entropy(head(layer(table[characters[:-1]])[0]).flatten(0, 1), characters[1:].flatten())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.data -= 0.01 * gradient.sign()  # torch.optim takes longer to import than this to train
        losses.append(loss.detach())
    assert losses[-1] < losses[0] / 2
    return layer.state_dict(), table[excerpts(case.batch)[:-1]]


@pytest.mark.parametrize("variant", FAMILIES, ids=str)
def test_trained_weights(variant, failures):
    weights, text = trained_on_text(standard_case(variant, "tf32", steps=32))
    for style in ("tf32", "exact"):
        trial = Trial(standard_case(variant, style, steps=32))
        trial.module.load_state_dict(weights)
        trial.x = text
        with failures.of(style):
            check_where_pytorch_is_finite(trial, variant.choice)
    failures.report()
