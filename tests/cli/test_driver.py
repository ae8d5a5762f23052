"""`ostinato rnn`, `rnn_seq` and `replay`."""

import argparse
import json
import math
import os
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ostinato
from ostinato import phases
from ostinato.cli import main
from ostinato.cli.driver import execution, memory
from ostinato.cli.driver.data import Data
from ostinato.cli.driver.flags import COMMANDS, Job, add_flags, job_of
from ostinato.cli.driver.replay import read_entries
from ostinato.cli.driver.verification import LABELS, compare, relative_l2, rms_range
from support.public_commands import PUBLIC_COMMANDS

VERIFIES = "Verifies on CPU and GPU"
LOG = Path(__file__).parent / "data" / "miopen.log"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder, and returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run_line(line):
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run_line


def parse(line):
    command, *arguments = shlex.split(line)
    parser = argparse.ArgumentParser()
    add_flags(parser, command)
    return job_of(parser.parse_args(arguments))


@st.composite
def command_lines(draw):
    """A valid line, and how many results it compares."""

    def number(low, high):
        return draw(st.integers(low, high))

    command, cell = draw(st.sampled_from(list(COMMANDS))), draw(st.sampled_from(["lstm", "gru", "tanh", "relu"]))
    steps, batch, hidden, skips, infers = number(1, 6), number(1, 5), number(4, 12), number(0, 1), number(0, 3) == 3
    selected = number(0, 1 if infers else 7)
    flags = {"-m --mode": cell, "-k --seq_len": steps, "-H --hid_h": hidden, "-p --inputmode": skips}
    flags |= {"-c --fwdtype": int(infers), "-F --forw": selected, "-l --num_layer": number(1, 3)}
    flags |= {"-r --bidirection": number(0, 1), "-b --bias": number(0, 1), "-a --rnnalgo": number(0, 2)}
    flags |= {"-U --use_dropout": number(0, 2), "-P --dropout": draw(st.sampled_from([0.3, 0.5, 0, 1]))}
    flags |= {"-L --seed_low": number(-1, 2**32 - 1), "-M --seed_high": number(-1, 2**32 - 1)}
    flags |= {"-t --time": number(0, 1), "-w --wall": number(0, 3), "-i --iter": number(1, 2)}
    width = hidden if skips else number(2, 9)
    if "seq" in command:
        layout, lengths = number(1, 3), draw(st.lists(st.integers(0, steps), max_size=batch))
        lengths = sorted(lengths, reverse=True) * any(lengths) if layout == 1 else lengths
        flags |= {"-n --batch_size": batch, "-W --in_vec": width, "-I --io_layout": layout}
        flags["-K --seq_len_array"] = draw(st.sampled_from(", ")).join(map(str, lengths))
    else:
        batches = [batch, *sorted(draw(st.lists(st.integers(0, batch), max_size=steps + 1)), reverse=True)]
        flags |= {"-n --batchsize": ",".join(map(str, batches)), "-W --in_h": width, "-q --use_padding": number(0, 1)}
    words = [word for names, value in flags.items() for word in (names.split()[number(0, 1)], str(value))]
    bits, states = selected or (1 if infers else 7), 1 + (cell == "lstm")
    return shlex.join([command, *words]), ((bits & 1) + (bits >> 1 & 1)) * (1 + states) + (bits >> 2)


@settings(max_examples=120, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(command_lines())
def test_every_valid_line_verifies(run, drawn):
    line, comparisons = drawn
    status, output, errors = run(line)
    assert (status, output.count(VERIFIES), errors) == (0, comparisons, ""), output


def test_a_large_batch_with_dropout_is_verified_in_parts(run):
    assert run("rnn_seq -n 259 -k 2 -K 1,2,0,2 -I 3 -W 3 -H 4 -l 2 -U 1 -P 0.5 -m lstm")[0] == 0


def test_public_lines_parse_and_the_smallest_verifies(run):
    jobs = [parse(line) for line in PUBLIC_COMMANDS]
    assert [job.phases for job in jobs[:3]] == [("forward",), ("data",), ("forward", "data", "weights")]
    assert jobs[6].lengths().tolist() == [10, 9, 6, 3]
    assert run(PUBLIC_COMMANDS[7])[1].count(VERIFIES) == 7


def test_defaults_and_lists():
    job = parse("rnn_seq")
    assert (job.description, job.batch, job.steps) == (phases.Description("tanh", 32, 32, bias=False), 4, 10)
    assert (job.layout, job.wall_clock, job.verifies, job.training) == ("packed", 1, True, True)
    assert (parse("rnn").steps, parse("rnn").wall_clock) == (1, 0)
    assert parse("rnn_seq -K '7 5'").lengths().tolist() == [7, 5, 5, 5]
    assert parse("rnn -n 3,2 -k 4").lengths().tolist() == [4, 4, 1]
    assert parse("rnn -n 3,2,9 -k 2").lengths().tolist() == [2, 2, 1]
    assert (parse("rnn -L 3 -M 2").seed, parse("rnn -L -3").seed) == (2 * 2**32 + 3, 0)
    assert [parse(f"rnn -P 0.5 -U {used}").description.dropout for used in (0, 1)] == [0, 0.5]


def test_the_data_takes_gates_out_of_their_linear_range():
    data = Data(parse("rnn_seq -m lstm -H 64 -W 256"))
    assert (data.x @ data.weights["weight_ih_l0"].T).std() > 1


def test_the_metric():
    assert rms_range(torch.tensor([1.0, -4.0]), torch.tensor([1.0, -2.0]).double()) == pytest.approx(math.sqrt(2) / 4)
    assert rms_range(torch.zeros(2), torch.zeros(2).double()) == 0
    assert rms_range(torch.tensor([torch.nan]), torch.ones(1).double()) == math.inf


def plant_error(monkeypatch, name, size):
    call = "backward_weights" if name == "dw" else "backward_data" if name.startswith("d") else "forward"
    honest = getattr(phases, call)

    def faulty(*arguments, **options):
        results = honest(*arguments, **options)
        (results["weight_hh_l0"] if name == "dw" else getattr(results, name)).view(-1)[1] += size
        return results

    monkeypatch.setattr(phases, call, faulty)


@pytest.mark.parametrize(("command", "size"), [("rnn_seq", 1e-2), ("rnn_seqfp16", math.nan), ("rnnbfp16", 100)])
@pytest.mark.parametrize("name", LABELS)
def test_a_planted_error_fails_its_comparison_alone(run, monkeypatch, name, command, size):
    plant_error(monkeypatch, name, size)
    status, output, _ = run(f"{command} -m lstm -k 3 -n 2 -W 4 -H 4")
    assert (status, output.count(VERIFIES), output.count("FAILED")) == (1, 6, 1)
    assert f"\n{LABELS[name][1]} FAILED: " in output


@pytest.mark.parametrize("zeroed", ["weight_hh_l0", "bias_ih_l0"])
def test_a_gradient_of_zeros_fails_where_miopens_metric_passes_it(run, monkeypatch, zeroed):
    honest = phases.backward_weights
    monkeypatch.setattr(phases, "backward_weights", lambda given: (dw := honest(given)) | {zeroed: 0 * dw[zeroed]})
    status, output, _ = run("rnn_seqfp16 -m lstm -b 1 -F 4 -w 0")
    error, reason = output.splitlines()[-1].removeprefix("Backward RNN Weights FAILED: ").split(" ", 1)
    assert (status, reason) == (1, f"({zeroed}: relative L2 error 1 > 0.25)")
    assert float(error) < 5e-2


@pytest.mark.parametrize(("dropout", "passes"), [(0.5, False), (0.9, True)])
def test_an_output_of_zeros_is_a_gross_error_unless_dropout_amplifies_rounding(dropout, passes):
    want = torch.eye(1000, 1).double()
    (comparison,) = compare(parse(f"rnnfp16 -U 1 -P {dropout}"), {"dx": 0 * want.half()}, {"dx": want})
    assert (comparison.error < 5e-2, comparison.passes) == (True, passes)


def test_underflow_is_no_gross_error():
    assert relative_l2(torch.zeros(9).half(), torch.full((9,), 1e-8).double()) < 1e-3
    assert relative_l2(torch.zeros(9).bfloat16(), torch.full((9,), 1e-8).double()) == pytest.approx(1)


def test_ragged_packed_data_costs_its_rows():
    job = parse("rnn_seq -n 1000000 -k 2000 -K 2000,1 -H 1 -W 1 -V 0")
    data = Data(job)
    assert len(data.x) == len(data.output_gradients[0]) == 1001999
    assert parse(f"rnn -n 2,1,0 -k {10**12}").lengths().tolist() == [2, 1]


def test_a_vast_batch_is_refused_before_its_lengths_are_built(run, monkeypatch):
    monkeypatch.setattr(memory, "host_bytes", lambda: 2**34)
    monkeypatch.setattr(memory, "free_bytes", lambda gpu: 2**30)
    monkeypatch.delattr(Job, "lengths")
    assert run("rnn_seq -n 200000000 -k 2 -H 1 -W 1 -V 0 -c 1 --rnnalgo 1")[0] == 2


def test_the_command_is_echoed_before_it_runs(run, monkeypatch):
    monkeypatch.setattr(execution, "Data", lambda job: sys.exit(9))
    assert run("rnn -H 4") == (9, "ostinato rnn -H 4\n", "")


def test_a_closed_pipe_ends_the_run_quietly(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(["rnn"]) == 141


def test_only_the_chosen_phases_are_timed_and_verified(run):
    lines = run("rnn_seq -F 4 -t 1 -w 1 -a 1")[1].splitlines()
    assert lines[0] == "ostinato rnn_seq -F 4 -t 1 -w 1 -a 1"
    assert lines[1].startswith("Ran on ") and lines[1].endswith(": loop")
    assert [line.split(":")[0] for line in lines[2:]] == [
        "Backward Weights RNN time results",
        "GPU Kernel Time Elapsed",
        "Wall-clock Time Elapsed",
        f"Backward RNN Weights {VERIFIES}",
    ]
    assert len(run("rnn -V 0")[1].splitlines()) == 2


def test_the_tf32_switch_is_restored(run):
    before = torch.backends.cudnn.rnn.fp32_precision
    run("rnn")
    assert torch.backends.cudnn.rnn.fp32_precision == before


def test_dumps_reproduce_the_run_in_pytorch(run):
    assert run("rnn_seq -m lstm -n 3 -k 4 -K 2,4,1 -I 3 -W 5 -H 3 -l 2 -r 1 -b 1 -o 1")[0] == 0
    sizes = {
        "in": 7 * 5 * 4,
        "wei": 504 * 4,
        "fwd_out_cpu": 7 * 6 * 8,
        "bwd_din_cpu": 7 * 5 * 8,
        "bwd_dwei_cpu": 504 * 8,
    }
    assert {path.name: path.stat().st_size for path in Path().iterdir()} == {
        f"dump_{k}.bin": n for k, n in sizes.items()
    }
    module = torch.nn.LSTM(5, 3, 2, bidirectional=True)
    ostinato.load_flat(module, torch.from_numpy(np.fromfile("dump_wei.bin", np.float32)), "miopen")
    x = torch.from_numpy(np.fromfile("dump_in.bin", np.float32)).view(7, 5)
    initial = Data(parse("rnn_seq -m lstm -n 3 -k 4 -W 5 -H 3 -l 2 -r 1 -b 1")).initial
    packed = torch.nn.utils.rnn.PackedSequence(x, torch.tensor([3, 2, 1, 1]))
    y, _ = module(packed, tuple(state[:, [1, 0, 2]] for state in initial))
    np.testing.assert_allclose(y.data.detach().flatten(), np.fromfile("dump_fwd_out_cpu.bin"), atol=1e-6)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("rnn_seq --hid 3", "--hid"),
        ("rnn -K 3", "-K"),
        ("rnn_seq -H", "-H"),
        ("rnn_seq -H many", "-H"),
        ("rnn_seq -l 0", "-l"),
        ("rnn_seq -m LSTM", "-m"),
        *((f"rnn_seq {flag} 8", flag) for flag in ("-b", "-r", "-p", "-a", "-I", "-c", "-F", "-w")),
        ("rnn_seq -c 1 -F 2", "-F is 2"),
        ("rnn_seq -p 1 -W 3", "-p 1"),
        ("rnn_seq -U 1 -P 1.5", "-P"),
        ("rnn_seq -P nan", "-P"),
        ("rnn_seq -L 4294967296", "-L"),
        ("rnn_seq -K 1,1,1,1,1", "-K lists 5"),
        ("rnn_seq -K 11", "-k is 10"),
        ("rnn_seq -K 1,2", "never rise"),
        ("rnn_seq -K 1,-2", "'-2'"),
        ("rnn_seq -K 0", "only empty"),
        ("rnn -n 2,3 -k 2", "never rise"),
        ("rnn -n 0", "-n"),
        *((f"rnn_seq {flag} {10**12} -V 0", "memory") for flag in ("-n", "-k", "-W", "-H", "-l")),
        (f"rnn -k {10**400}", "memory"),
        ("replay missing.log", "cannot read missing.log"),
        (f"replay {shlex.quote(str(LOG.parents[2] / 'conftest.py'))}", "no RNN commands"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_exits_2_with_one_line(run, line, named):
    status, output, errors = run(line)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert named in errors


def test_memory_for_verification_alone_is_refused_with_advice(run, monkeypatch):
    monkeypatch.setattr(memory, "host_bytes", lambda: 2**20)
    line = "rnn_seq -m lstm -l 8 -k 16 -c 1"
    assert "-V 0" in run(line)[2]
    assert run(line + " -V 0")[0] == 0


def rows_of(table):
    rows = [[cell.strip() for cell in line.split("│")[1:-1]] for line in table.splitlines()]
    return [row for row in rows if row]


@pytest.mark.parametrize(("start", "end"), [(b"", b"\n"), (b"\xef\xbb\xbf", b"\r\n"), (b"\xff\x00 ", b"\x1b[0m \n")])
def test_replay(run, start, end):
    Path("log").write_bytes(b"".join(start + line + end for line in LOG.read_bytes().splitlines()))
    status, output, errors = run("replay log")
    rows = rows_of(output)
    assert (status, errors) == (0, "")
    assert [(row[0].split()[0], row[1]) for row in rows] == [("rnn", "2"), ("rnn", "1"), ("rnn_seqfp16", "1")]
    assert [[bool(time) for time in row[2:5]] for row in rows] == np.eye(3, dtype=bool).tolist()
    assert all(row[6].startswith("verified") for row in rows)


LOGGED = "rnn -n 3,2 -W 5 -H 6 -m lstm -k 3 -F 1 -t 1 -w 1"
RECORD = f"MIOpen(HIP): Command [LogCmdRNN] ./bin/MIOpenDriver {LOGGED}"


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("python train.py --model rnn --epochs 10 --lr 0.1", 0),
        ("python train.py --model rnn --dropout 0.2 --seq_len 35", 0),
        ("rnn --epochs 10 --lr 0.1", 0),
        ("./char_rnn -n 3 -l 2", 0),
        (f"\x1b[36m(Worker pid=12)\x1b[0m {RECORD}\x1b[32m [repeated 3x across cluster]\x1b[0m", 1),
        (json.dumps({"log": f"{RECORD}\n", "stream": "stderr"}), 1),
        (json.dumps({"message": LOGGED, "arguments": 3}), 1),
        (f"`{RECORD}` took 3 s", 1),
        (f"{RECORD}MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv -n 8", 1),
        *((f"{start}{LOGGED}", 1) for start in ("1/10 [00:01<00:09]", "Epoch 1...", "loss=0.25", "Training")),
        *((first + second, 2) for first in (RECORD, LOGGED) for second in (RECORD, LOGGED)),
    ],
)
def test_replay_finds_commands_among_other_text(line, count):
    found = [(entry.text, entry.lines, entry.refusal) for entry in read_entries([line], [])]
    assert found == [(LOGGED, count, "")] * bool(count)


@pytest.mark.parametrize("command", [RECORD, LOGGED])
@pytest.mark.parametrize(("mistake", "named"), [("-Z 1", "-Z"), ("-H 4x", "4x"), ("-H", "-H"), ("stray -H 4", "stray")])
def test_replay_refuses_a_mistake_among_other_text(command, mistake, named):
    (entry,) = read_entries([f"Epoch 1...{command} {mistake} [repeated 3x]"], [])
    assert named in entry.refusal


def test_replay_merges_spellings_of_the_lengths():
    lines = ["rnn -n 3 -k 3", "rnn -k 3 -n 3,3,3", "rnn_seq -n 3 -k 3 -K '3 3'", "rnn -n 3,3,2 -k 3"]
    assert [entry.lines for entry in read_entries(lines, [])] == [3, 1]


def test_replay_leaves_a_command_room_in_a_narrow_terminal(run, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    Path("log").write_text(LOGGED)
    assert LOGGED[:30] in run("replay log")[1]


def test_replay_goes_on_after_a_refusal_and_writes_nothing(run):
    lines = ["rnn -H 4; touch x", "rnn -H $(touch x)", "rnn -h", "rnn -K '1", f"rnn -H {10**9}", "rnn -H 4 -o 1"]
    Path("log").write_text("".join(f"./bin/MIOpenDriver {line}\n" for line in [*lines, "rnn -o 1 --hid_h 4"]))
    status, output, _ = run("replay log -V 0")
    results = [(row[1], row[6].split(":")[0]) for row in rows_of(output)]
    assert (status, results) == (2, [("1", "refused")] * 5 + [("2", "not verified")])
    assert [path.name for path in Path().iterdir()] == ["log"]


def test_replay_exits_1_for_a_failed_comparison(run, monkeypatch):
    plant_error(monkeypatch, "dhx", 1.0)
    status, output, _ = run(f"replay {shlex.quote(str(LOG))}")
    assert (status, [row[6].split()[:2] for row in rows_of(output)][1]) == (1, ["FAILED:", "dhx"])
