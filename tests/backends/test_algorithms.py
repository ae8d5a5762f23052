"""The loop, and the plain-Triton kernels in the interpreter, against the oracle."""

from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ostinato.backends.triton.backend import TritonBackend
from ostinato.backends.triton.device import Device
from ostinato.engine.choice import Choice
from support import variants
from support.cases import CELLS, GRADIENTS, LAYOUTS, LOOP, Case, Trial, check
from support.design import Design
from support.standard import DEVICE

CPU_PRECISIONS = ("exact", "float16", "bfloat16", "float64")  # a CPU has no TF32
KERNELS = [pytest.param(name, marks=pytest.mark.interpreter) for name in ("persistent", "stepwise")]


def covering_cases(precisions, **sizes):
    design = Design()
    for precision in precisions:
        for cell, proj_size in [*((cell, 0) for cell in CELLS), ("lstm", 19)]:
            options = design.options([precision, cell, proj_size], precision, cell=[cell])
            yield Case(**options, **sizes, proj_size=proj_size)


def tiled(algorithm, rows):
    """Force tiles small enough that both the units and the batch need several."""

    def accepts(problem, plan):
        return plan.method != "library" and all(tile.rows <= rows and tile.units <= 16 for tile in plan.tiles)

    return Choice(algorithm, False, accepts)


@pytest.mark.parametrize("case", list(covering_cases(CPU_PRECISIONS * 2, hidden_size=23, batch=5, steps=7)), ids=str)
@pytest.mark.parametrize("trains", [True, False], ids=["training", "inference"])
def test_loop(case, trains):
    check(replace(case, trains=trains), LOOP)


def tiled_cases():
    """The interpreter is slow, so four scans in float32 or float16 get only a first, a middle and a last step."""
    for case in covering_cases(CPU_PRECISIONS[:3], input_size=7, hidden_size=21, batch=19, steps=4):
        is_slow = case.layers > 1 and case.bidirectional and case.dtype != torch.bfloat16
        yield replace(case, steps=3) if is_slow else case


@pytest.mark.parametrize("algorithm", KERNELS)
@pytest.mark.parametrize("case", list(tiled_cases()), ids=str)
def test_kernels_on_several_blocks_and_tiles(case, algorithm):
    check(case, tiled(algorithm, 16))


@pytest.mark.parametrize("algorithm", KERNELS)
@pytest.mark.parametrize("cell", CELLS)
def test_kernels_in_inference(cell, algorithm):
    check(Case(cell, hidden_size=21, steps=3, layers=2, layout="both", trains=False), tiled(algorithm, 16))


@pytest.mark.interpreter
def test_a_persistent_team_takes_several_tiles_in_turn():
    trial, choice = Trial(Case("gru", hidden_size=21, batch=101, steps=3, layout="both")), tiled("persistent", 32)
    choice = choice._replace(backend=TritonBackend(Device.of("interpreter", "cpu", 4, 227 * 1024)))
    trial.check(choice)
    assert trial.explain(choice).forward[0].teams == 2


def test_each_exchange_between_persistent_blocks():
    """On a GPU there are enough steps for blocks that do not wait to drift apart."""
    case = Case("gru", hidden_size=75, batch=11, steps=4 if DEVICE == "cpu" else 200, device=DEVICE)
    exchanges = {False: "polled", True: "counted"}
    check(case, Choice("persistent", True, lambda problem, plan: plan.exchange == exchanges[problem.backward]))


@pytest.mark.interpreter
@pytest.mark.parametrize("rows", [64, 128])
def test_large_stepwise_tiles_with_the_input_product_fused(rows):
    trial = Trial(Case(input_size=37, hidden_size=45, batch=131, steps=2, bidirectional=True, layout="both"))
    choice = Choice("stepwise", False, variants.rows(rows))
    trial.check(choice)
    assert trial.explain(choice).forward[0].fuses_input


@pytest.mark.interpreter
@pytest.mark.parametrize(
    "case",
    [
        Case("gru", hidden_size=75, batch=19, steps=4, bidirectional=True, layout="both"),
        Case(hidden_size=16, proj_size=8, steps=3, layers=2, layout="packed", initial_states=False),
        Case(hidden_size=13, proj_size=5, steps=1),
    ],
    ids=str,
)
def test_stepwise_with_library_products(case):
    check(case, Choice("stepwise", False, variants.library))


@st.composite
def random_cases(draw, dtypes, largest):
    cell, hidden_size, layers = draw(st.sampled_from(CELLS)), draw(st.integers(1, largest)), draw(st.integers(1, 2))
    flags = ("bidirectional", "bias", "batch_first", "initial_states", "trains")
    return Case(
        cell,
        draw(st.sampled_from(dtypes)),
        input_size=draw(st.integers(1, largest)),
        hidden_size=hidden_size,
        proj_size=draw(st.integers(0, hidden_size - 1)) if cell == "lstm" else 0,
        batch=draw(st.integers(1, largest)),
        steps=draw(st.integers(1, 4)),
        layers=layers,
        dropout=draw(st.sampled_from([0.0, 0.4])) if layers > 1 else 0.0,
        layout=draw(st.sampled_from(LAYOUTS)),
        gradients=draw(st.sampled_from(GRADIENTS)),
        seed=draw(st.integers(0, 2**16)),
        **{flag: draw(st.booleans()) for flag in flags},
    )


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@examples(150)
@given(random_cases([torch.float64], largest=9))
def test_any_call_on_the_loop(case):
    check(case, LOOP)


@pytest.mark.parametrize("algorithm", KERNELS)
@examples(20)
@given(case=random_cases([torch.float32], largest=20))
def test_any_call_on_the_kernels(algorithm, case):
    check(case, Choice(algorithm))
