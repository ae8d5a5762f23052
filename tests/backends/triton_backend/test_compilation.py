"""Every kernel family compiles for every GPU that it serves. This needs no GPU."""

import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor

import pytest

from support.cases import CELLS, PRECISIONS
from support.design import KERNEL_PRECISIONS
from support.user_cells import kernel_cases
from support.variants import DEVICES, FAMILIES, VARIANTS, families_on

pytestmark = pytest.mark.compiles

OPTIONS = [
    {"layout": "both", "bidirectional": True},
    {"layout": "packed", "initial_states": False},
    {"bias": False, "gradients": "output"},
]

STEPS = [  # with the hidden size, steps and batch, and how many scans they launch
    ("sm_90", "LIF", (64, 8, 16), 2),  # lanes
    ("sm_90", "MinGRU", (64, 512, 2), 4),  # chunks of time
    ("sm_90", "ChoGRU", (256, 8, 16), 2),  # stages in teams
    ("gfx942", "ChoGRU", (256, 8, 16), 2),
    ("sm_90", "WorldModel", (512, 2, 16), 2),  # fetched weights
    ("sm_90", "HeadedSLSTM", (64, 8, 16), 2),  # a layer with heads
]


def targets_and_cases():
    """Every variant for sm_90 and each of their families for the rest, with cells, precisions and options in turn."""
    pairs = [("sm_90", variant) for variant in VARIANTS]
    pairs += [(name, each) for name in DEVICES if name != "sm_90" for each in families_on(DEVICES[name])]
    for turn, (target, variant) in enumerate(pairs):
        cell = "lstm" if variant.proj_size else CELLS[(turn + turn // 4) % 4]
        options = PRECISIONS[variant.nearest_precision(KERNEL_PRECISIONS[turn % 4])] | OPTIONS[turn % 3]
        dropout = {"layers": 2, "dropout": 0.3} if variant is FAMILIES[0] else {}
        yield target, variant, variant.case(cell=cell, **options, **dropout)


def compile_in_child(target, index, *arguments):
    from support.compiling import compile_call

    try:
        return compile_call(target, VARIANTS[index], *arguments)
    except Exception:
        raise RuntimeError(traceback.format_exc()) from None  # Triton's own errors do not survive pickling


@pytest.fixture(scope="module")
def compiler():
    """A process in which Triton's interpreter is off."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.delenv("TRITON_INTERPRET", raising=False)
            pool.submit(int).result()
        yield pool


@pytest.mark.parametrize(("target", "variant", "case"), list(targets_and_cases()), ids=str)
def test_forward_and_backward_compile(compiler, target, variant, case):
    kernels = compiler.submit(compile_in_child, target, VARIANTS.index(variant), case).result()
    names = [name for name, _, _ in kernels]
    assert sum(name.endswith("_scan") for name in names) >= 2
    assert any("pack" in name for name in names) == (variant.has_roles and variant.family != "hopper wide")
    assert ("drop_elements" in names) == (case.dropout > 0)
    for name, binary_bytes, shared_bytes in kernels:
        assert binary_bytes > 0
        assert shared_bytes <= DEVICES[target].shared_bytes, name


def test_all_recomputed_pieces_share_their_kernels(compiler):
    case = FAMILIES[0].case(layers=2, dropout=0.3, steps=24, initial_states=False, gradients="output")
    kernels = compiler.submit(compile_in_child, "sm_90", VARIANTS.index(FAMILIES[0]), case, 8).result()
    names = [name for name, _, _ in kernels]
    whole = compiler.submit(compile_in_child, "sm_90", VARIANTS.index(FAMILIES[0]), case).result()
    assert names.count("drop_elements") == 1
    assert len(whole) < len(names) <= len(whole) + 2  # each layer's scan for inference


# A reduction in a cluster and in a warp, and every option at once. The GPU suite has the others.
@pytest.mark.parametrize(("variant", "case"), [list(kernel_cases("cpu"))[index] for index in (0, 5, 7)], ids=str)
def test_cells_and_options_compile(compiler, variant, case):
    kernels = compiler.submit(compile_in_child, "sm_90", VARIANTS.index(variant), case).result()
    assert sum(name.endswith("_scan") for name, _, _ in kernels) == 2
    assert max(shared_bytes for _, _, shared_bytes in kernels) <= DEVICES["sm_90"].shared_bytes


def compile_step_in_child(*arguments):
    from support.compiling import compile_step

    try:
        return compile_step(*arguments)
    except Exception:
        raise RuntimeError(traceback.format_exc()) from None


@pytest.mark.parametrize(("target", "name", "sizes", "scans"), STEPS, ids=str)
def test_a_users_step_compiles(compiler, target, name, sizes, scans):
    kernels = compiler.submit(compile_step_in_child, target, name, sizes).result()
    assert sum(name.endswith("_scan") for name, _, _ in kernels) == scans
    assert max(shared_bytes for _, _, shared_bytes in kernels) <= DEVICES[target].shared_bytes


def test_a_wide_scan_with_a_block_barrier_in_a_turn_is_refused():
    from ostinato.backends.triton.wide.launcher import has_barrier_in_turn

    lines = ["bar.sync 0;", "bar.sync %r1, 256;", "wgmma.mma_async", "wgmma.mma_async", "bar.arrive %r2, 256;", ""]
    found = [has_barrier_in_turn(" ".join([*lines[:at], "barrier.sync 0;", *lines[at:]])) for at in range(6)]
    assert found == [False, False, True, True, True, False]
