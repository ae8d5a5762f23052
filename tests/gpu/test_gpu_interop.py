"""The options, the three phases, the cuDNN layout and the driver on a GPU."""

import gc

import pytest
import torch

import ostinato
from ostinato import phases
from ostinato.cli import main
from ostinato.engine.choice import Choice
from support.cases import Case, Trial, assert_identical, build_module
from support.phases import through_phases
from support.public_commands import PUBLIC_COMMANDS, PUBLIC_COMPARISONS

pytestmark = pytest.mark.gpu

ODD = {"input_size": 21, "hidden_size": 75, "batch": 19, "steps": 9, "device": "cuda"}
SKIP = ODD | {"input_size": 75, "skip_input": True}
CLIP = {"cell_clip": (-0.3, 0.5)}
DEEP = {"layers": 2, "bidirectional": True}


@pytest.mark.skipif(not torch.version.cuda, reason="needs cuDNN")
@pytest.mark.parametrize(
    "case",
    [
        *(Case(cell, **ODD, **DEEP) for cell in ("lstm", "gru", "tanh")),
        Case(**ODD, layers=3, dtype=torch.float16),
        Case(**ODD, **DEEP, proj_size=37),
        Case(**ODD, **DEEP, proj_size=37, bias=False),
        Case("gru", **ODD, **DEEP, bias=False),
    ],
    ids=str,
)
def test_cudnn_layout_is_the_buffer_that_pytorch_flattens(case):
    theirs, ours = build_module(case, torch.nn), build_module(case)
    theirs.flatten_parameters()
    assert len({weight.untyped_storage().data_ptr() for weight in theirs.parameters()}) == 1
    buffer = theirs.weight_hh_l0.detach().new_zeros(0).set_(theirs.weight_hh_l0.untyped_storage())
    offsets = sorted((weight.storage_offset(), name, weight.numel()) for name, weight in theirs.named_parameters())
    flat = ostinato.to_flat(theirs, "cudnn")
    assert torch.equal(flat, buffer), f"ours has {len(flat)}, cuDNN's {len(buffer)}; (offset, name, size): {offsets}"
    ostinato.load_flat(ours, buffer, "cudnn")
    assert_identical(ours.state_dict(), theirs.state_dict())


# Clipping is tested without TF32: a c that rounds across a bound flips a whole slope, by luck.
@pytest.mark.parametrize(
    ("case", "choice"),
    [
        (Case(**SKIP, bidirectional=True, layout="lengths", dtype=torch.float16), Choice()),
        (Case("gru", **SKIP, bias="recurrent", batch_first=True, tf32=True), Choice()),
        (Case("gru", **SKIP | {"input_size": 13, "hidden_size": 13}, bias="input", trains=False), Choice()),
        (Case(**ODD, **CLIP, bias="input"), Choice()),
        (Case(**SKIP, **CLIP, clamp_nan=True, layers=2, dropout=0.3), Choice("persistent", portable=True)),
        (Case("tanh", **SKIP, bias="recurrent", dtype=torch.bfloat16), Choice("stepwise")),
    ],
    ids=lambda value: str(value) if isinstance(value, Case) else value.name,
)
def test_options_on_the_kernels_by_autograd_and_by_phases(case, choice):
    trial = Trial(case)
    trial.check(choice)
    trial.verify(through_phases(trial, choice), choice)
    assert trial.explain(choice).algorithm in ("persistent", "stepwise")
    if case.clamp_nan:
        trial.initial[1][0, 1, 3] = torch.nan
        trial.bind()
        assert trial.check(choice)["dcx"][0, 1, 3] == 0


def measured(call):
    """A call's result, the most bytes that it asked for at once, and those that it still holds."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = call()
    after = torch.cuda.memory_stats()
    return result, after["requested_bytes.all.peak"] - before, after["requested_bytes.all.current"] - before


def test_bytes_needed_match_the_allocator():
    case = Case(**SKIP | {"steps": 200}, bidirectional=True, layout="lengths", dtype=torch.float16)
    trial = Trial(case)
    description, weights = phases.Description.of(trial.module), dict(trial.module.named_parameters())
    options = {"lengths": trial.lengths, "training": True}
    allocations = torch.cuda.memory_stats()["allocated_bytes.all.allocated"]
    needed = phases.bytes_needed(description, case.steps, case.batch, dtype=case.dtype, device="cuda", **options)
    assert torch.cuda.memory_stats()["allocated_bytes.all.allocated"] - allocations < 2**16

    def measure():
        outputs, forward, held = measured(
            lambda: phases.forward(description, weights, trial.x, *trial.initial, **options)
        )
        gradients, data, left = measured(
            lambda: phases.backward_data(outputs.reserve, trial.dy, *trial.final_gradients)
        )
        _, last, _ = measured(lambda: phases.backward_weights(gradients.workspace))
        reserve = held - outputs.y.nbytes - 2 * outputs.hy.nbytes
        workspace = left - gradients.dx.nbytes - 2 * gradients.dhx.nbytes
        return forward, reserve, data, workspace, last, max(forward, held + data, held + left + last)

    measure()  # cuBLAS makes its workspace once
    gc.collect()
    # The slack is for the padding mask, and for scratch space inside PyTorch's sums.
    assert tuple(needed) == pytest.approx(measure(), rel=0.01, abs=2**16)


def test_packed_empty_rows_and_a_64_bit_seed_in_the_driver(capsys):
    line = "rnn_seq -m gru -n 19 -k 9 -K 9,9,7,4,4,1,0 -W 75 -H 75 -l 2 -b 1 -U 1 -P 0.3 -L 5 -M 4000000000 -w 3"
    assert main(line.split()) == 0, capsys.readouterr().out


@pytest.mark.parametrize("index", range(len(PUBLIC_COMMANDS)))
def test_public_command_lines(index, capsys):
    status = main([*PUBLIC_COMMANDS[index].split(), "-V", "1", "-i", "1"])
    output = capsys.readouterr().out
    print(output)
    assert (status, output.count("Verifies on CPU and GPU")) == (0, PUBLIC_COMPARISONS[index]), output
    assert f"Ran on {torch.cuda.get_device_name()}: " in output
    assert ": loop" not in output
