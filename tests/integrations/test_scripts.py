"""The examples that show the tooling, run as a user runs them."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.children import run_python
from support.models import DEVICE

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, *arguments, launcher=()):
    command = [*launcher, str(EXAMPLES / name), *arguments]
    child = run_python(f"import os, sys; os.execv(sys.executable, [sys.executable, *{command!r}])")
    assert child.returncode == 0, child.stdout + child.stderr
    return child.stdout


def test_ppo_learns_to_recall_and_resets_equal_the_step_loop():
    text = run_example("recurrent_ppo.py", "--hidden=32", "--length=32", "--updates=35")
    assert int(re.findall(r"(\d+)% of cues", text)[-1]) > 80
    assert float(re.search(r"differ by (\S+)", text)[1]) < (2e-2 if DEVICE == "cuda" else 1e-4)


def test_streaming_in_chunks_equals_the_whole_sequence():
    assert "native" not in run_example("streaming.py", "--hidden=16", "--frames=50")


def test_torchrun_trains_with_fsdp():
    launcher = ("-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={1 if DEVICE == 'cuda' else 2}")
    losses = re.findall(r"loss (\S+)", run_example("distributed_training.py", "--fsdp", launcher=launcher))
    assert float(losses[-1]) < 0.1


@pytest.mark.skipif(not find_spec("transformers"), reason="pip install transformers")
def test_encodec_keeps_its_output():
    assert float(re.search(r"inference.* (\d\.\de.\d+)", run_example("third_party.py", "--models=EnCodec"))[1]) < 5e-3
