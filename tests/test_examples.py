"""The examples, run as scripts, and the Python in the README and the docs."""

import re
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import ostinato
from ostinato.nn.shortcuts import run_shortcut
from support.scans import example

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
PAGES = {
    page.name: "\n".join(blocks)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
needs_silero = pytest.mark.skipif(not find_spec("silero_vad"), reason="pip install --no-deps silero-vad")


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        status = 0
        try:
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("page", [page for page in PAGES if page != "README.md"])
def test_the_python_in_the_docs_runs(page):
    with torch._dynamo.config.patch(allow_rnn=False):  # a page may set it
        exec(PAGES[page], {})


def test_the_python_in_the_readme_runs():
    """It is written for a reader who has data and a step."""
    step, xs, state = example("MinGRU", steps=5, batch=2)
    names = {"x": torch.randn(5, 2, 80), "lengths": [3, 5], "step": step, "xs": xs, "state": state}
    with ostinato.disable():  # which also undoes the page's `enable`
        exec(PAGES["README.md"], names)
    assert not names["y"][3:, 0].any()
    assert names["ys"].shape[:2] == (5, 2)


def test_char_lstm_learns_the_same_curve_as_torch(run_example):
    status, text = run_example("char_lstm.py", "--hidden", "32", "--batch", "8", "--length", "12", "--steps", "40")
    losses = torch.tensor([float(loss) for loss in re.findall(r"\b\d\.\d{4}\b", text)]).view(10, 2)
    assert status == 0
    assert (losses[-1] < losses[0] - 1).all()
    torch.testing.assert_close(losses[:, 0], losses[:, 1], rtol=0, atol=2e-3)
    assert "native" not in re.search("Algorithm: .*", text)[0]


def test_the_spiking_network_learns_the_same_curve_as_its_loop(run_example):
    status, text = run_example("spiking_network.py", "--hidden=32", "--length=20", "--updates=60")
    losses = torch.tensor([float(loss) for loss in re.findall(r"\b\d\.\d{4}\b", text)]).view(6, 2)
    assert status == 0 and re.search("^(simd|persistent): the step is compiled", text, re.MULTILINE)
    assert (losses[-1] < losses[0] - 0.8).all()
    torch.testing.assert_close(losses[:2, 0], losses[:2, 1], rtol=0, atol=2e-3)  # later, one spike parts them


def test_cell_speed_has_a_line_for_each_cell(run_example):
    status, text = run_example("cell_speed.py", "--hidden=8", "--batch=2", "--steps=4", "--device=cpu")
    assert text.count("the LSTM's time") == 14 and text.count("faster than its loop") == 12
    assert status == ("MISSED" in text)


@needs_silero
def test_silero_weights_give_pytorchs_outputs(run_example):
    status, text = run_example("silero_vad.py")
    assert status == 0, text
    # Both speech and silence, or the trained gates were not exercised.
    assert 400 < int(re.search(r"hears speech in (\d+)", text)[1]) < 1500


@needs_silero
def test_silero_exits_1_on_a_wrong_output(run_example, monkeypatch):
    class Skewed(ostinato.LSTM):
        def forward(self, input):
            y, state = super().forward(input)
            return y * 1.01, state

    monkeypatch.setattr(ostinato, "LSTM", Skewed)
    status, text = run_example("silero_vad.py")
    assert status == 1
    assert "BREAKS" in text


@pytest.mark.parametrize(("name", "argument"), [("char_lstm.py", "--steps=0"), ("silero_vad.py", "absent.jit")])
def test_bad_argument_is_named(run_example, name, argument):
    status, text = run_example(name, argument)
    assert status == 2
    assert argument.split("=")[0] in text.splitlines()[-1]


@needs_silero
def test_silero_runs_unchanged_on_the_kernels(run_example, monkeypatch):
    ran = []

    def watched(*given):
        ran.append(run_shortcut(*given))
        return ran[-1]

    monkeypatch.setattr("ostinato.takeover.kernels.run_shortcut", watched)
    status, text = run_example("unchanged_programs.py", "--programs", "silero_vad")
    wanted, got = map(float, re.search(r"results (\S+) and (\S+)", text).groups())
    assert (status, got) == (0, pytest.approx(wanted, abs=2e-5))
    assert sum(results is not None for results in ran) > 900


@pytest.mark.skipif(not find_spec("sb3_contrib"), reason="pip install sb3-contrib")
def test_sb3_learns_the_same_curve_with_resets(run_example):
    status, text = run_example("sb3_resets.py", "--updates", "2")
    curves = re.findall("episode lengths (.*)", text)
    assert status == 0 and curves == [curves[0]] * 3
