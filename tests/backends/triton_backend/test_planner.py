"""Properties of the plans, for made-up devices."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ostinato
from facts import device_of, pretended
from ostinato.backends.problem import Problem
from ostinato.backends.triton.backend import TritonBackend
from ostinato.backends.triton.families import ranked_plans
from ostinato.backends.triton.mma.geometry import TILE_ROWS
from ostinato.backends.triton.mma.plan import MmaPlan
from ostinato.backends.triton.persistent.plan import PersistentPlan
from ostinato.backends.triton.stepwise.plan import StepwisePlan
from ostinato.backends.triton.warp.plan import WarpPlan
from ostinato.backends.triton.wide import plan as wide
from ostinato.backends.triton.wide.plan import WidePlan
from ostinato.engine.choice import Choice, chosen
from support.design import OPTIONS, kernel_cases
from support.forcing import compiled_part
from support.variants import DEVICES, FAMILIES

H100 = DEVICES["sm_90"]
SMALL_HOPPER = replace(H100, processors=14, resident_clusters=(14, 7, 4, 3, 2, 2, 1, 1) + (0,) * 8)
GATES_AND_STATES = {"lstm": (4, 2), "gru": (3, 1), "tanh": (1, 1), "relu": (1, 1)}


def up_to(largest):
    """Small values as often as large ones."""
    return st.integers(1, largest.bit_length()).flatmap(lambda bits: st.integers(2**bits // 2, min(2**bits, largest)))


@st.composite
def problems(draw):
    cell, hidden_size = draw(st.sampled_from(list(GATES_AND_STATES))), draw(up_to(5000))
    return Problem(
        *GATES_AND_STATES[cell],
        input_size=draw(up_to(2000)),
        hidden_size=hidden_size,
        proj_size=draw(st.just(0) | st.integers(0, hidden_size - 1)) if cell == "lstm" else 0,
        directions=draw(st.integers(1, 2)),
        precision=draw(st.sampled_from(["half", "tf32", "exact"])),
        backward=draw(st.booleans()),
        batch=draw(up_to(100_000)),
        steps=draw(up_to(70_000)),
    )


def check_portable(plan, problem, device):
    for tile, shape in zip(plan.tiles, problem.stages, strict=True):
        assert (tile.blocks - 1) * tile.units < shape.width <= tile.blocks * tile.units
    assert 0 <= (plan.teams - 1) * plan.tiles[0].rows < problem.batch
    if plan.algorithm == "stepwise":
        assert plan.teams * plan.tiles[0].rows >= problem.batch
    else:
        assert plan.teams * problem.directions * sum(tile.blocks for tile in plan.tiles) <= device.processors


def check_mma(plan, problem, device):
    team, team_rows = plan.team, plan.tiles * plan.tile_rows
    assert (plan.teams - 1) * team_rows < problem.batch <= plan.teams * team_rows
    assert plan.tile_rows <= TILE_ROWS
    assert plan.teams < 2**16  # the second axis of a grid
    for stage, shape in zip(team.stages, problem.stages, strict=True):
        assert stage.blocks * stage.units >= shape.width
        assert stage.blocks % team.cluster == 0
        assert stage.shared_bytes(plan.tiles) <= 1024 * team.shared_kilobytes
    assert 1024 * team.shared_kilobytes <= device.shared_bytes
    assert device.moves_registers or {own.registers for own in team.stages} == {(128, 128, 128)}
    resident_blocks = device.resident_clusters[team.cluster - 1] * team.cluster
    assert team.blocks * (plan.teams * plan.directions_at_once if team.is_global else 1) <= resident_blocks


def check_warp(plan, problem, device):
    assert problem.hidden_size <= plan.lanes <= 32
    assert (plan.warps - 1) * 32 < problem.batch * plan.lanes <= plan.warps * 32


def check_wide(plan, problem, device):
    assert not problem.backward
    assert (plan.blocks - 1) * wide.CHUNK < problem.hidden_size <= plan.blocks * wide.CHUNK
    assert 0 < problem.batch - (plan.teams - 1) * plan.tiles * plan.tile_rows <= plan.tiles * plan.tile_rows
    assert plan.tile_rows <= wide.TILE_ROWS
    assert plan.waiting_blocks(problem.directions) <= device.processors


CHECKS = {
    WidePlan: check_wide,
    PersistentPlan: check_portable,
    StepwisePlan: check_portable,
    MmaPlan: check_mma,
    WarpPlan: check_warp,
}


@settings(max_examples=400, derandomize=True, deadline=None)
@given(problems(), st.sampled_from([H100, SMALL_HOPPER, device_of("l4"), device_of("rtx5090"), *DEVICES.values()]))
def test_every_plan_covers_the_problem_and_fits_the_device(problem, device):
    plans = ranked_plans(problem, device)
    assert any(plan.algorithm == "stepwise" for plan in plans)
    assert [plan.microseconds for plan in plans] == sorted(plan.microseconds for plan in plans)
    for plan in plans:
        CHECKS[type(plan)](plan, problem, device)
        assert plan.microseconds > 0
        assert not (problem.backward and plan.fuses_input)
        assert device.arch == 90 or not plan.family.startswith("hopper")
        assert device.platform == "cuda" or plan.family.startswith("triton")
        assert plan.family in {variant.family for variant in FAMILIES}, "a family that no test forces"


@pytest.mark.parametrize("device", ["sm_80", "sm_90"])
@pytest.mark.parametrize("hidden_size", [64, 256, 1024])
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_batch_sizes_share_a_few_compiled_shapes(device, hidden_size, backward):
    shapes = set()
    for batch in range(1, 1301):
        problem = Problem(4, 2, hidden_size, hidden_size, 0, 1, "tf32", backward, batch, 100)
        plan = ranked_plans(problem, DEVICES[device])[0]
        shapes.add(plan.team if isinstance(plan, MmaPlan) else compiled_part(plan))
    assert len(shapes) <= 8


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_the_character_model_gets_the_tuned_path(backward):
    assert ranked_plans(Problem(4, 2, 256, 256, 0, 1, "tf32", backward, 64, 256), H100)[0].family == "mma cluster"


@pytest.mark.parametrize(("batch", "is_wide"), [(256, False), (4000, True)])
def test_only_a_wide_batch_gets_the_wide_scan(batch, is_wide):
    forward = Problem(4, 2, 400, 400, 0, 1, "tf32", False, batch, 128)
    assert (ranked_plans(forward, H100)[0].family == "hopper wide") == is_wide


def test_only_inference_gives_up_speed_to_avoid_storing_large_input_products():
    def fuses_input(steps, saves):
        return ranked_plans(Problem(3, 1, 256, 256, 0, 1, "tf32", False, 192, steps, saves=saves), H100)[0].fuses_input

    assert [fuses_input(steps, saves=False) for steps in (128, 8192)] == [False, True]
    assert [fuses_input(steps, saves=True) for steps in (128, 8192)] == [False, False]


def test_every_case_of_the_gpu_suite_has_a_plan_on_an_h100():
    for variant, case in kernel_cases("cuda"):
        precision = "half" if case.dtype.itemsize == 2 else "tf32" if case.tf32 else "exact"
        directions, batch = 1 + case.bidirectional, 1 if case.layout == "unbatched" else case.batch
        for input_size in (case.input_size, directions * (case.proj_size or case.hidden_size))[: case.layers]:
            for backward in {False, case.trains}:
                sizes = (*GATES_AND_STATES[case.cell], input_size, case.hidden_size, case.proj_size, directions)
                problem = Problem(*sizes, precision, backward, batch, case.steps)
                assert any(variant.accepts(problem, plan) for plan in ranked_plans(problem, H100)), f"{variant} {case}"


def test_the_gpu_suite_trains_every_family_with_every_option():
    for family in (variant.family for variant in FAMILIES):
        cases = [case for variant, case in kernel_cases("cuda") if variant.family == family and case.trains]
        for name, values in OPTIONS.items():
            seen = {(case.layers, case.dropout) if name == "depth" else getattr(case, name) for case in cases}
            assert seen == set(values), (family, name)


def test_no_exchange_on_amd_rests_on_a_volatile_load():
    def exchanges(device):
        plans = ranked_plans(Problem(4, 2, 64, 128, 0, 1, "tf32", False, 8, 64), DEVICES[device])
        return {getattr(plan, "exchange", "none") for plan in plans}

    assert "polled" in exchanges("sm_80")
    assert exchanges("gfx942") == {"none", "counted"}


def route_on(target, hidden, batch, steps, algorithm):
    with chosen(Choice(algorithm, backend=pretended(lambda *arguments: None, DEVICES[target]))), torch.no_grad():
        module = ostinato.LSTM(64, hidden, device="meta", dtype=torch.float16)
        return ostinato.explain(module, torch.empty(steps, batch, 64, device="meta", dtype=torch.float16))


def test_an_untried_gpu_leaves_small_gains_to_pytorch():
    def reason(target, hidden, batch):
        network = ostinato.LSTM(64, hidden, device="meta")._network()
        return TritonBackend(DEVICES[target]).yields_to_native(network, torch.float16, 100, batch, True, False)

    assert "gain is small" in reason("sm_80", 4096, 256)
    assert reason("sm_80", 128, 32) == reason("sm_90", 4096, 256) == ""


def test_a_stack_goes_the_same_way_with_gradients_and_without():
    """Under `enable` PyTorch draws its own dropout masks, and a reentrant checkpoint runs a call both ways."""
    backend, found = TritonBackend(DEVICES["sm_80"]), set()
    for hidden in (256, 512, 768, 1024, 2048):
        network = ostinato.LSTM(64, hidden, 2, device="meta")._network()
        for batch in (8, 32, 64, 128, 512):
            reasons = (
                backend.yields_to_native(network, torch.float16, 100, batch, own, False) for own in (False, True)
            )
            found.add(tuple(map(bool, reasons)))
    assert found == {(False, False), (True, True)}


def test_on_amd_only_a_forced_algorithm_lets_blocks_wait_for_each_other():
    automatic, forced = (route_on("gfx942", 512, 16, 100, name).forward[0] for name in ("auto", "persistent"))
    assert automatic.waiting_blocks(1) == 1 < forced.waiting_blocks(1)
