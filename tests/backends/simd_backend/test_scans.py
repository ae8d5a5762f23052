"""The CPU kernels on every kind of cell, on values at the edges, and beside memory that may not be touched."""

import ctypes
import mmap
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import ostinato
from ostinato.engine.choice import Choice
from support.cases import NATIVE, Case, Trial, assert_identical
from support.children import run_python
from support.cpus import VECTOR_BITS, largest_team, simd
from support.scalings import SCALINGS, scaled
from support.slices import check_slices
from support.user_cells import DEFINITIONS, CellCase, CellTrial

EVERY_OPTION = {"layout": "both", "reverse": True, "zoneout": 0.3, "recurrent_dropout": 0.3, "all_states": True}
CELL_CASES = [CellCase(name, 37, layout="both", bidirectional=True) for name in DEFINITIONS if name.islower()] + [
    CellCase("peephole_lstm", 53, batch=30, **EVERY_OPTION),
    CellCase("layer_norm_lstm", 70, dtype=torch.float64, layout="packed", heads=2, num_layers=2),
    CellCase("LSTM", 53, proj_size=21, layout="both", reverse=True, all_states=True),
    CellCase("GRU", 40, trains=False, initial_states=False, **EVERY_OPTION),
]


@pytest.mark.parametrize(("index", "case"), list(enumerate(CELL_CASES)), ids=str)
def test_cells_and_options(index, case):
    CellTrial(case).check(simd(VECTOR_BITS[index % 3], accepts=largest_team))


# Rows that nearly fill their vectors, for matrices that are used once.
PACKED_ROWS = [
    Case("gru", input_size=101, hidden_size=131, batch=15, steps=1, bidirectional=True),
    Case(input_size=97, hidden_size=270, proj_size=259, batch=79, steps=1, layers=2),
    Case(input_size=99, hidden_size=67, batch=5, steps=3, dtype=torch.float64),
]


@pytest.mark.parametrize("bits", VECTOR_BITS)
@pytest.mark.parametrize("case", PACKED_ROWS, ids=str)
def test_few_rows_are_packed_in_place_of_the_weights(case, bits):
    Trial(case).check(simd(bits, accepts=lambda problem, plan: plan.groups == 1 and largest_team(problem, plan)))


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("name", SCALINGS)
def test_every_scaling(name, cell):
    case = Case(cell, input_size=21, hidden_size=37, batch=43, steps=6, layers=2, bidirectional=True)
    check_slices(scaled(Trial(case), name), simd())


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 3e38])
@pytest.mark.parametrize("site", ["x", "dy"])
def test_a_wild_value_stays_in_its_sequence_and_shows_where_pytorchs_does(site, value):
    clean, spoilt = (Trial(Case(hidden_size=37, batch=7)) for _ in range(2))
    getattr(spoilt, site)[2, 3, 1] = value
    spoilt.bind()
    wanted, found, others = clean.run(simd()), spoilt.run(simd()), torch.arange(7) != 3
    for name in ("y", "hy", "cy", "dx", "dhx", "dcx"):
        assert torch.equal(found[name][:, others], wanted[name][:, others])
    theirs = spoilt.run(NATIVE)
    assert [name for name in found if not torch.equal(found[name].isnan(), theirs[name].isnan())] == []


def test_denormals_are_zero_in_the_kernels_and_nowhere_else():
    """Arithmetic on them takes some cores a hundred times as long."""
    module, tiny = ostinato.RNN(1, 1, nonlinearity="relu", bias=False), torch.full((1, 1, 1), 1e-40)
    torch.nn.init.ones_(module.weight_ih_l0)
    with torch.no_grad():
        assert module(tiny)[0].item() == (0 if simd().backend.cpu.is_x86 else tiny.item())
    assert (tiny * 2).item() > 0


def test_a_long_sequences_gradients_keep_their_small_terms():
    Trial(Case("gru", input_size=3, hidden_size=5, batch=2, steps=6000)).check(simd())


def test_packed_time_follows_the_rows_and_not_steps_times_batch():
    """Every step of every sequence would be ten billion."""
    sizes = torch.ones(10**5, dtype=torch.int64).index_fill(0, torch.tensor(0), 10**5)
    x, module = torch.randn(int(sizes.sum()), 2), ostinato.GRU(2, 3)
    with torch.no_grad():
        y = module(torch.nn.utils.rnn.PackedSequence(x, sizes))[0].data
        torch.testing.assert_close(y[10**5 :], module(torch.cat([x[:1], x[10**5 :]]))[0][1:])


def before_a_forbidden_page(tensor):
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())


def run_beside_forbidden_pages():
    for bits in VECTOR_BITS:
        cases = Case(input_size=7, hidden_size=19, proj_size=5, layers=2), Case(hidden_size=35, steps=1, batch=1)
        for case in (*(replace(own, layout="both") for own in cases), PACKED_ROWS[0]):
            trial = Trial(case)
            wanted = trial.run(choice := simd(bits, accepts=largest_team))
            trial.bind()
            for tensor in (
                *trial.leaves.values(),
                *trial.cotangents.values(),
                *trial.module.parameters(),
                *trial.options.values(),
            ):
                tensor.data = before_a_forbidden_page(tensor)
            assert_identical(trial.run(choice), wanted)


def test_nothing_is_read_past_a_tensors_end():
    code = f"import runpy; runpy.run_path({str(Path(__file__))!r})['run_beside_forbidden_pages']()"
    child = run_python(code)
    assert child.returncode == 0, child.stderr[-2000:]


@pytest.mark.parametrize("offset", [0, 100])
def test_a_weight_whose_memory_was_freed_is_refused(offset):
    module, x = ostinato.LSTM(3, 4), torch.randn(2, 1, 3)
    module.bias_hh_l0.data = torch.randn(offset + 16)[offset:]
    with torch.no_grad():
        for _ in range(8):
            module(x)
        module.bias_hh_l0.untyped_storage().resize_(0)
        with pytest.raises(ostinato.UnsupportedError, match="no memory"):
            module(x)


@pytest.mark.parametrize(
    ("case", "is_native"),
    [
        (Case(input_size=256, hidden_size=256, batch=32), True),
        (Case(input_size=256, hidden_size=256, batch=32, layout="lengths"), False),
        (Case(input_size=64, hidden_size=256, batch=1, steps=100), False),
        (Case("gru", input_size=512, hidden_size=512, batch=32), True),
        (Case("gru", hidden_size=32, batch=32), False),
        (Case(hidden_size=256, batch=16, steps=1), False),
    ],
    ids=str,
)
def test_large_bfloat16_products_go_to_pytorch_where_the_cpu_has_their_instructions(case, is_native):
    is_native &= simd().backend.cpu.multiplies_bfloat16
    trial = Trial(replace(case, dtype=torch.bfloat16))
    assert trial.explain(Choice()).algorithm == ("native" if is_native else "simd")
    assert trial.explain(Choice("simd")).algorithm == "simd"
