"""Differential fuzzing against float64, between guard bands.

FUZZ_SEED draws other configurations, and FUZZ_SAMPLE runs only that sample of each.
"""

import os
from collections import Counter

import pytest
import torch

from ostinato.backends.triton.families import ranked_plans
from support.cases import LOOP, Case
from support.forcing import Pick, compiled_part
from support.fuzz_trials import FuzzTrial, check_sample, check_with_first_that_fits, choices_for
from support.fuzzing import CPU_STRATA, GPU_STRATA, INTERPRETER_STRATA, Sample, configuration, numbered, problems_of
from support.standard import DEVICE
from support.variants import DEVICES, FAMILIES

SEED = os.environ.get("FUZZ_SEED", "0")


@pytest.fixture
def poisoned_buffers():
    """The guards fill fresh memory with NaN themselves, and no replay records that."""


def configurations(strata, *marks):
    return [pytest.param(index, stratum, id=f"{index}-{stratum}", marks=marks) for index, stratum in numbered(strata)]


@pytest.mark.parametrize(
    ("index", "stratum"),
    configurations(GPU_STRATA, pytest.mark.gpu, pytest.mark.wave("fuzz"))
    + configurations(INTERPRETER_STRATA, pytest.mark.interpreter)
    + configurations(CPU_STRATA),
)
def test_fuzz(index, stratum, failures, request, record_property, monkeypatch):
    if stratum.family == "simd" and index % 2:  # so that its workspace too lies between bands
        monkeypatch.setattr("ostinato.backends.simd.tensors.STACK_BYTES", 0)
    drawn = configuration(SEED, index, stratum, "cpu" if stratum.family == "simd" else DEVICE)
    choices, pooled = choices_for(drawn), 0
    numbers = [int(os.environ["FUZZ_SAMPLE"])] if "FUZZ_SAMPLE" in os.environ else range(stratum.samples)
    for number in numbers:
        sample = drawn.sample(number)
        with failures.of(f"FUZZ_SEED={SEED} FUZZ_SAMPLE={number} pytest '{request.node.nodeid}'\n{sample}"):
            pooled += check_with_first_that_fits(sample, choices)
    record_property("fuzzed", (len(numbers), pooled, len(failures.messages)))
    failures.report()


def test_an_h100_has_the_forced_plan_of_every_configuration():
    device, families = DEVICES["sm_90"], Counter()
    for index, stratum in numbered(GPU_STRATA):
        if stratum.family == "auto" or stratum.kind == "written":
            continue
        drawn = configuration(SEED, index, stratum, "cuda")
        pick = Pick(drawn.families, drawn.batches, drawn.steps, device, drawn.name)
        for layer in problems_of(drawn.case):
            kernels = set()
            for case in (drawn.sample(number).case for number in range(0, stratum.samples, 14)):
                problem = layer._replace(batch=case.batch, steps=case.steps)
                plan = next(plan for plan in ranked_plans(problem, device) if pick(problem, plan))
                kernels.add(compiled_part(plan))
            assert len(kernels) == 1
            assert plan.family == drawn.families[layer.backward]
            families[plan.family, layer.backward] += 1
    passes = {(variant.family, backward) for variant in FAMILIES for backward in (False, True)}
    assert min(families[each] for each in passes - {("hopper wide", True)}) >= 4
    assert sum(stratum.configurations * stratum.samples for stratum in GPU_STRATA) >= 2000


@pytest.mark.parametrize(
    ("case", "where", "factor"),
    [(Case(dtype=torch.float16, hidden_size=2), (0, 0), 1.5), (Case(batch=32), ..., 1 + 3e-5)],
    ids=["one wrong row of a narrow layer", "a small error in many values"],
)
def test_a_pool_does_not_hide(monkeypatch, case, where, factor):
    run, spoilt = FuzzTrial.run_guarded, []

    def run_with_one_mistake(trial, choice):
        results = run(trial, choice)
        if not spoilt:
            results["y"][where] *= factor
            spoilt.append(trial)
        return results

    monkeypatch.setattr(FuzzTrial, "run_guarded", run_with_one_mistake)
    with pytest.raises(AssertionError, match=r"y .* <- wrong"):
        check_sample(Sample(case), LOOP)
