"""Teams of blocks in the scan of stages, and chunks of time in that of lanes."""

import itertools

import pytest
import torch
from torch import nn

import ostinato
from facts import pretended
from ostinato.backends.triton.cycle import launcher, plan
from ostinato.engine.choice import Choice, chosen
from support.random_steps import RandomStep
from support.scans import Inline, check, example, masks
from support.variants import DEVICES as TARGETS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of the interpreter's masked lanes

DEVICES = [pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def lay_out(monkeypatch):
    launcher.cycle_scan.cache_clear()
    yield lambda layout: monkeypatch.setattr(plan, "layouts", lambda *arguments: [layout])
    launcher.cycle_scan.cache_clear()


@pytest.fixture
def in_teams(lay_out):
    lay_out(plan.Layout(rows=8, units=16, team=3))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "waits"), [("ChoGRU", 2), ("Sampler", 3)])
def test_blocks_wait_only_where_they_read_each_others_results(in_teams, name, waits, device):
    explanation = check(*example(name, 36, 2, 9), torch.float32, device, "persistent")
    assert f"forward: triton stages: 2 x 3 blocks of 8 rows, {waits} waits a step" in str(explanation)


@pytest.mark.interpreter
def test_a_missing_wait_shows(in_teams, monkeypatch):
    """The interpreter runs each block from one wait to the next, so the tests above can fail."""
    monkeypatch.setattr(plan, "waits_of", lambda cycle, stages, *sizes: ("team", *["block"] * (len(stages) - 1)))
    with pytest.raises(AssertionError):
        check(*example("ChoGRU", 36, 2, 1), torch.float32, algorithm="persistent")


@pytest.mark.parametrize("device", DEVICES)
def test_groups_and_reductions_in_teams(in_teams, device):
    steps = (RandomStep(seed) for seed in itertools.count())
    step = next(own for own in steps if sum("across" in function.__qualname__ for function, _ in own.lines) > 1)
    check(step, *step.example(3, 2), torch.float32, device, "persistent")


@pytest.mark.parametrize("device", DEVICES)
def test_rows_that_are_no_power_of_two_with_fetched_weights(lay_out, device):
    lay_out(plan.Layout(rows=25, units=0, team=1, fetches=True))
    explanation = check(*example("Sampler", 40, 2, 27), torch.float32, device, "persistent")
    assert "forward: triton stages: 2 x 1 blocks of 25 rows, fetching weights" in str(explanation)


@pytest.mark.parametrize("device", DEVICES)
def test_spare_blocks_reduce_while_the_others_fetch(lay_out, device, monkeypatch):
    def step(self, x, h):
        return (self.norm(self.second(self.norm(self.first(h) + x).tanh())),) * 2

    lay_out(plan.Layout(rows=8, units=16, team=3, fetches=True, spares=2))
    monkeypatch.setattr(plan, "RESIDENT_BYTES", 16 * 48 * 8)
    layers = {"first": nn.Linear(36, 36), "second": nn.Linear(36, 36), "norm": nn.LayerNorm(36)}
    arguments = torch.randn(2, 9, 36), torch.randn(9, 36)
    explanation = check(Inline(step, **layers), *arguments, torch.float32, device, "persistent")
    assert "2 x 5 blocks of 8 rows, 4 waits a step, fetching weights" in str(explanation)


@pytest.mark.parametrize(("target", "waits"), [("sm_90", True), ("gfx942", False)])
def test_no_block_waits_for_another_on_amd(target, waits):
    step, xs, state = example("ChoGRU", 256, 2, 32)
    with chosen(Choice(backend=pretended(lambda *arguments: None, TARGETS[target]))):
        explanation = str(ostinato.explain(ostinato.Scan(step), xs, state))
    assert "triton stages" in explanation and ("waits a step" in explanation) == waits


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "affine_passes"), [("MinGRU", 2), ("LRU", 2), ("SRU", 1)])
def test_chunks_of_time_run_at_once_where_they_are_affine(name, affine_passes, device, monkeypatch):
    steps, lengths = 10 if device == "cpu" else 700, []
    monkeypatch.setattr(plan, "LEAST_CHUNKED_STEPS", 1)
    monkeypatch.setattr(plan, "LEAST_CHUNKS", 2)
    monkeypatch.setattr(launcher, "chunk_length", lambda *own: lengths.append(plan.chunk_length(*own)) or lengths[-1])
    options = {"reverse": True, **masks(steps, 2, device)} if name == "MinGRU" else {}
    check(*example(name, 5, steps, 2), torch.float32, device, "persistent", **options)
    assert sum(length < steps / 2 for length in lengths[:2]) == affine_passes
