"""`ostinato check`."""

import os
import time

import pytest
import torch

import ostinato
from facts import pretended
from ostinato.backends.problem import Problem
from ostinato.cli import main
from ostinato.cli.bench.check import TensorError
from ostinato.cli.bench.contenders import build_module
from ostinato.cli.bench.results import Race, Row
from ostinato.cli.bench.workloads import DTYPES, Workload
from ostinato.cli.check import child, command
from ostinato.spec.layer import Layer
from support.standard import DEVICE


def test_this_machine_passes(capsys, monkeypatch):
    monkeypatch.setattr(command, "SHAPES", {DEVICE: command.SHAPES[DEVICE][:1]})
    assert main(["check", "--timeout=300"]) == 0
    text = capsys.readouterr().out
    for part in ("ostinato 0.", "torch 2.", "training: warp" if DEVICE == "cuda" else "training: simd", "PASSED"):
        assert part in text


def test_an_h200_would_run_each_of_its_families():
    backend, families = pretended(lambda *arguments: None), set()
    for shape in command.SHAPES["cuda"]:
        network = build_module(ostinato, shape, torch.empty(0, device="meta"))._network()
        kind = "half" if shape.dtype != "float32" else "tf32" if shape.tf32 else "exact"
        layer = Layer(network.step, shape.input, shape.directions, DTYPES[shape.dtype], kind)
        families.add(backend.plans(Problem.of(layer, False, shape.batch, shape.steps, False, False, False))[0].family)
    assert families == {"warp", "mma block", "mma cluster", "mma grid", "hopper wide", "triton stepwise"}


def misbehave(connection, device):
    connection.send(None)
    workload = connection.recv()
    if workload.name == "hangs":
        time.sleep(600)
    os._exit(9)


def test_a_hang_and_a_crash_each_cost_one_row(capsys, monkeypatch):
    monkeypatch.setattr(child, "serve", misbehave)
    monkeypatch.setattr(command, "SHAPES", {DEVICE: [Workload("hangs"), Workload("crashes")]})
    poll = child.Connection.poll
    answers = iter([120, 0.1, 120, 120])  # starting takes long on a busy machine
    monkeypatch.setattr(child.Connection, "poll", lambda self, seconds: poll(self, next(answers)))
    assert main(["check", "--timeout=7"]) == 1
    text = capsys.readouterr().out
    for part in ("no answer in 7 s", "ended with status 9", "FAILED: 2 of 2"):
        assert part in text


@pytest.mark.parametrize(
    ("plan", "milliseconds", "is_accurate", "status", "words"),
    [
        ("simd", 2.0, True, 0, "1 of 1 calls were slower"),
        ("simd", 0.5, False, 1, "WRONG inference y"),
        ("native", 1.0, True, 1, "no kernel runs here"),
    ],
)
def test_the_verdict(plan, milliseconds, is_accurate, status, words, capsys, monkeypatch):
    races = {"inference": Race(plan, {"eager_ms": milliseconds}, {"eager_ms": 1.0}, None)}
    row = Row(Workload(), {"inference": {"y": TensorError(0.1, 0.0, is_accurate)}}, races)
    monkeypatch.setattr(child.Child, "race", lambda self, workload: row)
    monkeypatch.setattr(command, "SHAPES", {DEVICE: [Workload()]})
    assert (main(["check"]), words in capsys.readouterr().out) == (status, True)
