"""Memory grows linearly, very long calls run, and calls past the limits are refused."""

from dataclasses import replace

import pytest
import torch

import ostinato
from ostinato.backends import blas
from ostinato.engine.choice import Choice
from ostinato.spec.sequences import MAX_ROWS
from support.cases import Trial
from support.standard import BY_NAME, DEVICE, facts_of, on_cpu, standard_case
from support.variants import FAMILIES

SCRATCH_BYTES = 2**21  # a larger batch may get a plan with other padding, and staging space inside PyTorch's sum


def peak_bytes(case, choice):
    """That a warmed-up call asks for, before the allocator rounds them."""
    trial = Trial(case)
    trial.run(choice)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    trial.run(choice)
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


@pytest.mark.gpu
@pytest.mark.parametrize("variant", FAMILIES, ids=str)
def test_ten_times_the_steps_or_the_batch_take_at_most_ten_times_the_memory(variant, monkeypatch):
    """Apart from cuBLAS's workspace, which has one size for all long sums."""
    monkeypatch.setattr(blas, "FULL_WORKSPACE_BYTES", blas.SMALL_WORKSPACE_BYTES)
    # With TF32, odd sizes get padded copies from some size on. The wide scan needs TF32, and its calls make none.
    case = standard_case(variant, variant.nearest_precision("exact"), steps=40)
    base = peak_bytes(case, variant.choice)
    for larger in (replace(case, steps=10 * case.steps), replace(case, batch=10 * case.batch)):
        assert base < peak_bytes(larger, variant.choice) <= 10 * base + SCRATCH_BYTES


@pytest.mark.gpu
@pytest.mark.wave("medium")
@pytest.mark.parametrize(
    ("name", "layers"), [("warp", 1), ("mma_cluster_16_units", 2), ("triton_persistent", 1)], ids=str
)
def test_a_million_steps_of_inference(name, layers, steps=1_000_000):
    """Freshly initialised cells forget within 200 steps, so the oracle needs to run only those."""
    variant = BY_NAME[name]
    choice = Choice() if variant.has_roles else variant.choice  # only an automatic choice overlaps the layers
    trial = Trial(standard_case(variant, "exact", batch=1, steps=200, layers=layers, trains=False))
    x = torch.cat([torch.randn(steps - 200, 1, variant.input_size, device=DEVICE), trial.x])
    trial.arguments = x, None
    results = trial.run(choice)
    assert results["y"].isfinite().all()
    trial.bind()
    trial.verify(on_cpu({name: results[name] for name in ("hy", "cy")}), choice)
    assert torch.equal(results["y"][-1], results["hy"][-1])


@pytest.mark.parametrize("shape", [(MAX_ROWS + 1, 1), (2**16, 2**15), (1, 2**40)], ids=str)
def test_too_many_rows_are_refused_before_any_is_touched(shape):
    """The input is one value with strides of zero, which no machine has the memory to copy."""
    x = torch.zeros((), device=DEVICE).expand(*shape, 4096)
    with pytest.raises(ValueError, match=f"the limit is {MAX_ROWS}"):
        ostinato.GRU(4096, 2, device=DEVICE)(x)


@pytest.mark.gpu
def test_weights_that_cannot_stay_on_the_chip_are_refused_without_compiling(monkeypatch):
    from ostinato.backends.triton.runtime.launch import Kernel

    module, x = ostinato.LSTM(8, 4096, device=DEVICE), torch.zeros(2, 3, 8, device=DEVICE)
    facts_of(DEVICE)  # its probe is not part of the call
    monkeypatch.setattr(Kernel, "compile", lambda *arguments: pytest.fail("a kernel was compiled"))
    with ostinato.algorithm("persistent"), pytest.raises(ostinato.UnsupportedError, match="do not fit on the chip"):
        module(x)
