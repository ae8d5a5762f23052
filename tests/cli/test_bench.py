"""`ostinato bench`, on shapes small enough for a CPU."""

import json
import math
import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch

import ostinato
from ostinato.cli import main
from ostinato.cli.bench import (
    Workload,
    build_contenders,
    check,
    check_accuracy,
    command,
    draw_inputs,
    draw_sweep,
    load_workloads,
    peak_memory,
    peers,
    precision,
    time_eager,
    time_replayed,
)
from ostinato.cli.bench.check import TensorError
from ostinato.cli.bench.contenders import build_module
from ostinato.cli.bench.floor import Ceilings, Floor, floor_of
from ostinato.cli.bench.loading import load_results
from ostinato.cli.bench.results import PHASES, Race, Results, Row, Setup

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = Workload(input=5, hidden=8, batch=7, steps=10)
SMALL_FLAGS = ["--input", "5", "--hidden", "8", "--batch", "7", "--steps", "10"]


@pytest.fixture(autouse=True)
def without_peers(request, monkeypatch):
    """Exporting for them takes seconds a row."""
    if "peers" not in request.node.name:
        monkeypatch.setitem(command.race.__globals__, "time_peers", lambda *arguments: {})


def bench(*arguments):
    return main(["bench", "--seconds", "0.001", *map(str, arguments)])


@pytest.mark.parametrize(
    "flags",
    [
        "--layers 2 --bidirectional --proj 3 --extra exact",
        "--cell gru --bidirectional --extra packed",
        "--extra lengths",
        "--cell tanh --extra resets",
        "--cell relu --dtype bfloat16",
        "--steps 1 --layers 2",
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_shape_is_checked_and_timed(flags, tmp_path, capsys):
    assert bench(*SMALL_FLAGS, *flags.split(), "--json", tmp_path / "run.json") == 0, capsys.readouterr().out
    (row,) = load_results(tmp_path / "run.json").rows
    parameters = dict(build_module(torch.nn, row.workload, torch.empty(0)).named_parameters())
    assert {"y", "hy", "dx", *(f"d{name}" for name in parameters)} <= row.errors["training"].keys()
    assert ("dcx" in row.errors["training"]) == (row.workload.steps == 1)
    assert row.errors["inference"]["y"].ours > 0
    for phase in PHASES:
        assert "native" not in row.races[phase].plan
        assert row.races[phase].ours.keys() == (
            {"eager_ms", "replayed_ms", "peak_mb"} if DEVICE == "cuda" else {"eager_ms", "peak_mb"}
        )


@pytest.mark.parametrize("extra", ["", "packed", "resets"])
@pytest.mark.parametrize("planted", [None, "weight_hh_l0", "last row"])
def test_checking_a_few_rows_finds_exactly_the_planted_error(extra, planted, monkeypatch):
    workload = replace(SMALL, extra=extra)
    monkeypatch.setattr(check, "CHECKED_VALUES", 3 * workload.steps * workload.hidden)
    inputs = draw_inputs(workload, DEVICE)
    module = build_contenders(workload, inputs)[0].module

    def skew_last_row(module, arguments, output):
        y, (h, c) = output
        return y, (h, torch.cat([c[:, :-1], c[:, -1:] * 1.1], dim=1))

    if planted == "weight_hh_l0":
        module.weight_hh_l0.register_hook(lambda gradient: gradient * 1.01)
    if planted == "last row":
        module.register_forward_hook(skew_last_row)
    with precision(workload):
        row = Row(workload, check_accuracy(workload, module, inputs))
    expected = {None: [], "weight_hh_l0": ["training dweight_hh_l0"], "last row": ["inference cy", "training cy"]}
    assert list(row.inaccurate) == expected[planted]


def test_failing_rows_are_reported_and_the_others_still_run(monkeypatch, tmp_path, capsys):
    class Raising(ostinato.GRU):
        def forward(self, *arguments):
            raise RuntimeError("planted [fault]")

    class Skewed(ostinato.RNN):
        def forward(self, *arguments):
            y, h = super().forward(*arguments)
            return y * 1.01, h

    monkeypatch.setattr(ostinato, "GRU", Raising)
    monkeypatch.setattr(ostinato, "RNN", Skewed)
    table = {cell: replace(SMALL, name=cell, cell=cell) for cell in ("gru", "tanh", "lstm")}
    monkeypatch.setattr(command, "load_workloads", lambda for_cpu: table)
    assert bench(*table, "--json", tmp_path / "run.json") == 1
    text = capsys.readouterr().out
    assert "raised RuntimeError: planted [fault]" in text
    assert "INACCURATE" in text
    assert "left out of the means: gru, tanh" in text
    assert [row.passed for row in load_results(tmp_path / "run.json").rows] == [False, False, True]


@pytest.mark.parametrize("flags", ["--steps 1", "--cell gru --bidirectional --extra packed"])
def test_a_cpu_also_races_its_peers(flags, tmp_path, capsys, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.delitem(peers.PEERS, "OpenVINO")
    files = ["--json", tmp_path / "run.json", "--markdown", tmp_path / "run.md", "--plot", tmp_path / "run.svg"]
    assert bench("--cpu", *SMALL_FLAGS, *flags.split(), *files) == 0
    race = load_results(tmp_path / "run.json").rows[0].races["inference"]
    assert (
        race.gains["fastest_peer"] == min(race.peers["ONNX Runtime"], race.baseline["eager_ms"]) / race.ours["eager_ms"]
    )
    assert "over the fastest peer" in capsys.readouterr().out
    assert "| ONNX Runtime |" in (tmp_path / "run.md").read_text()


def test_a_row_that_is_left_to_pytorch_stands_apart(capsys):
    assert bench("--cpu", "--cell", "tanh", "--steps", "1", "--hidden", "8") == 0
    assert "1 PyTorch-operator row" in capsys.readouterr().out


def test_peak_memory_on_a_cpu_counts_what_is_held_at_once():
    assert peak_memory(lambda: [torch.zeros(10**6).sum() for _ in range(3)], "cpu") == pytest.approx(4, rel=0.01)


def gpu_results():
    def row(name, steps, gain):
        ours = {"replayed_ms": 1.0, "eager_ms": 2.0, "peak_mb": 10.0}
        race = Race("a | plan", ours, {metric: value * gain for metric, value in ours.items()}, Floor(0.25, "steps"))
        errors = {"y": TensorError(2e-4, 3e-4, True)}
        return Row(Workload(name, steps=steps), dict.fromkeys(PHASES, errors), dict.fromkeys(PHASES, race))

    setup = Setup("a GPU", "torch", "cuDNN", "auto", False, 0, 0.1, Ceilings(800, 4))
    return Results(setup, [row("first", 9, 2), row("single", 1, 0.5), row("second", 9, 8)])


@pytest.fixture
def saved(tmp_path):
    gpu_results().save(tmp_path / "run.json")
    return tmp_path / "run.json"


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        bench(*arguments)
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_saved_results_give_means_table_and_chart(tmp_path):
    results = gpu_results()
    saved, table, chart = tmp_path / "run.json", tmp_path / "run.md", tmp_path / "run.svg"
    results.save(saved)
    assert load_results(saved) == results
    means = json.loads(saved.read_text())["mean_gains"]
    assert means["multi-step"]["training"]["replayed_ms"] == pytest.approx(4)
    assert means["one-step"]["inference"]["eager_ms"] == pytest.approx(0.5)

    assert bench("--from", saved, "--markdown", table, "--plot", chart) == 0
    assert "| training | replayed | 4.00x | 2.00x first |" in table.read_text()
    figures = r"| 1.00 | 8.00 | 8.00x | 2.00 | 16.0 | 8.00x | 10.0 | 80.0 | 4.0x | 0.250 (steps) | 2.0e-04 | 3.0e-04 |"
    assert rf"| second {figures} a \| plan |" in table.read_text()
    assert all(label in chart.read_text() for label in ("2 multi-step rows", "single", "replayed", "eagerly"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("no-such-row", "no-such-row"),
        ("--no-such-flag", "--no-such-flag"),
        ("--hidden 0", "--hidden"),
        ("--seconds nan", "--seconds"),
        ("--seconds abc", "'abc' is not a positive number"),
        ("--seed -1", "--seed"),
        ("--algorithm native", "--algorithm"),
        ("--cell gru --proj 4", "proj"),
        ("--hidden 8 --proj 8", "proj"),
        ("encodec --batch 2", "--batch"),
        ("--json no/such/folder.json", "--json"),
        ("--plot chart.txt", "--plot"),
        ("--from absent.json", "absent.json"),
        ("--from absent.json encodec", "--from"),
    ],
)
def test_a_mistake_exits_2_with_one_line(arguments, cause, capsys):
    assert cause in refusal(capsys, *arguments.split())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_saved_results_may_have_a_byte_order_mark(saved, encoding):
    saved.write_text(saved.read_text(), encoding)
    assert load_results(saved) == gpu_results()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"{", b"\x89PNG", "decode"),
        (b'"seconds": 0.1', b'"seconds": "n/a"', "setup.seconds must be of type float, got 'n/a'"),
        (b'"name": "first"', b'"name": null', "rows[0].workload.name"),
        (b'"steps": 9,', b"", "steps is missing"),
        (b'"eager_ms": 2.0', b'"eager_ms": 0', "eager_ms 0"),
        (b'"ms": 0.25', b'"ms": NaN', "floor nan"),
        (b'"peak_mb"', b'"peak"', "peak_mb"),
        (b'"training"', b'"other"', "rows[0].errors"),
    ],
)
def test_damaged_results_are_refused_in_a_short_line(saved, old, new, cause, capsys):
    saved.write_bytes(saved.read_bytes().replace(old, new, 1))
    line = refusal(capsys, "--from", saved)
    assert cause in line
    assert len(line) < 200 + len(str(saved))


def test_no_output_replaces_another_file_of_the_run(saved, capsys):
    link, fresh = saved.with_name("link.md"), saved.with_name("fresh")
    link.hardlink_to(saved)
    assert "same file" in refusal(capsys, "--from", saved, "--markdown", link)
    assert "same file" in refusal(capsys, "--json", fresh, "--markdown", os.path.relpath(fresh))
    assert load_results(saved) == gpu_results()


@pytest.mark.parametrize("flag", ["--json", "--markdown", "--plot"])
def test_a_failed_write_is_one_line(flag, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "race", lambda *arguments: gpu_results().rows[0])
    (tmp_path / "out.svg").symlink_to(tmp_path / "absent" / "out.svg")
    assert f"{flag} cannot write" in refusal(capsys, *SMALL_FLAGS, flag, tmp_path / "out.svg")


def test_a_chart_of_nothing_is_explained(saved, capsys):
    Results(gpu_results().setup, [Row(SMALL, exception="fault")]).save(saved)
    assert bench("--from", saved, "--plot", saved.with_suffix(".svg")) == 1
    assert "no row passed" in capsys.readouterr().err


def test_text_stays_text(saved, capsys):
    results, name = gpu_results(), "$\\x$ \x1b[31m\n*a*"
    results.setup = replace(results.setup, device=name, baseline=name)
    first = replace(results.rows[0], workload=Workload(name))
    results.rows = [first, Row(Workload(name), exception="<class 'X'> in __init__ of my_cell\x1b")]
    results.save(saved)
    table, chart = saved.with_suffix(".md"), saved.with_suffix(".svg")
    assert bench("--from", saved, "--markdown", table, "--plot", chart) == 1
    assert "\x1b" not in capsys.readouterr().out + table.read_text() + chart.read_text()
    assert r"| \$\\x\$ ?\[31m \*a\* |" in table.read_text()
    assert r"\<class 'X'> in \_\_init\_\_ of my_cell" in table.read_text()
    assert r">$\x$ ?[31m *a*<" in chart.read_text()


def test_module_entry_point_lists_a_regime(pytestconfig):
    arguments = [sys.executable, "-m", "ostinato", "bench", "--cpu", "--list", "wide"]
    listed = subprocess.run(arguments, capture_output=True, text=True, check=True, cwd=pytestconfig.rootpath / "src")
    assert [line.split()[0] for line in listed.stdout.splitlines()] == ["clair3", "mappo-update"]


def test_shipped_workloads():
    workloads = load_workloads()
    assert len(workloads) == 30 and sum(own.regime == "cliff" for own in workloads.values()) == 4
    assert (workloads["kokoro"].lengths[0], workloads["kokoro"].lengths[-1]) == (400, 80)
    for workload in workloads.values():
        module = build_module(torch.nn, workload, torch.empty(0, device="meta"))
        assert workload.matrix_elements == sum(weight.numel() for weight in module.parameters() if weight.ndim == 2)
        with precision(workload):
            assert (torch.backends.cudnn.rnn.fp32_precision == "tf32") == (workload.name != "pyannote")


def test_sweep_follows_its_seed_and_spans_its_ranges():
    assert draw_sweep(1, 20) == draw_sweep(1, 20) != draw_sweep(2, 20)
    shapes = draw_sweep(0, 1000).values()
    for size, low, high in ("hidden", 4, 3000), ("batch", 1, 5000), ("steps", 1, 20000), ("layers", 1, 4):
        values = [getattr(shape, size) for shape in shapes]
        assert min(values) == low
        assert high / 2 < max(values) <= high
    assert len({(shape.cell, shape.dtype, shape.bidirectional) for shape in shapes}) == 4 * 3 * 2
    assert max(shape.positions * shape.scans * shape.hidden for shape in shapes) < 2e8


@pytest.mark.parametrize(
    ("shape", "training", "ms", "bound"),
    [
        ({"input": 1000, "hidden": 1000, "batch": 1000}, False, 2 * 1e5 * 8e6 / 1e12, "arithmetic"),
        ({"input": 1000, "hidden": 1000, "batch": 1000}, True, 6 * 1e5 * 8e6 / 1e12, "arithmetic"),
        ({"input": 5, "hidden": 5, "batch": 10000}, False, 4 * (1e7 + 200) / 4e9, "bytes"),
        ({"batch": 1, "layers": 3}, False, 102 * 0.05e-3, "steps"),
        ({"batch": 1, "layers": 3, "bidirectional": True}, True, 600 * 0.05e-3, "steps"),
    ],
)
def test_floor(shape, training, ms, bound):
    floor = floor_of(Workload(steps=100, **shape), Ceilings(1000, 4, 0.05), training=training)
    assert (floor.ms, floor.bound) == (pytest.approx(ms), bound)


@pytest.mark.parametrize(
    ("durations", "seconds", "milliseconds"),
    [
        ([9.0, 0.03, 0.03, 0.03, 0.05, 0.02, 0.02, 0.5], 0.1, 20),
        ([0.033, 0.033, 0.09, 0.08, 0.033, 0.033, 0.033, 0.033], 0.02, 33),
        ([9.0, 2.0, 3.0, 1.0], 0.1, 2000),
    ],
    ids=["an outlier", "two calls that record", "a slow call"],
)
def test_eager_time_is_a_median_that_ignores_warm_up(durations, seconds, milliseconds, monkeypatch):
    remaining, clock = iter(durations), [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    assert time_eager(lambda: clock.insert(0, clock[0] + next(remaining)), seconds) == pytest.approx(milliseconds)


@pytest.mark.gpu
def test_a_call_that_cannot_be_captured_leaves_the_gpu_usable():
    x = torch.randn(10**6, device="cuda")
    with pytest.raises(RuntimeError, match="synchroniz"):
        time_replayed(lambda: x.sum().item())
    assert 0 < time_replayed(lambda: torch.randn_like(x), seconds=0.01) < math.inf
    assert 4 <= peak_memory(lambda: x + 1) < 6


def test_cliffs_have_a_mean_of_their_own():
    results = gpu_results()
    results.rows[0].workload = replace(results.rows[0].workload, regime="cliff")
    assert [len(results.groups()[name]) for name in ("multi-step", "cliff")] == [1, 1]
