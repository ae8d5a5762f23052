"""`ostinato run`, from a shell."""

import os
import re
import subprocess
import sys

import pytest

CALLS = """
import torch
lstm, cell, state = torch.nn.LSTM(3, 4, 2), torch.nn.GRUCell(3, 4), None
for steps in (5, 9):
    lstm(torch.zeros(steps, 2, 3))
with torch.no_grad():
    for _ in range(40):
        cell(torch.zeros(6, 3))
        _, state = lstm(torch.zeros(1, 2, 3), state)
"""


def run(folder, *words, launcher=(), **variables):
    # The test's own `sitecustomize` comes before any that Python was installed with, as Debian's is.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder / "site"), *sys.path]), **variables}
    command = [sys.executable, *launcher, "-m", "ostinato", "run", *words]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120, check=False
    )


def test_a_script_keeps_its_arguments_status_and_start(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('site')")
    (tmp_path / "my script.py").write_text(
        f"import sys\nprint(__name__, sys.argv, 'torch' in sys.modules)\n{CALLS}\nsys.exit(7)"
    )
    child = run(tmp_path, "--report", "my script.py", "--report", "--=x", "--", "-m", "-h")
    assert child.returncode == 7, child.stderr
    assert child.stdout.endswith("site\nsite\n__main__ ['my script.py', '--report', '--=x', '--', '-m', '-h'] False\n")
    rows = [[cell.strip() for cell in line.split("│")[2:-2]] for line in child.stderr.splitlines() if "│" in line]
    assert rows == [
        ["gru cell 3>4, float32", "inference", "6", "1", "40", "simd"],
        ["lstm 3>4, 2 layers, float32", "inference", "2", "1", "40", "simd"],
        ["lstm 3>4, 2 layers, float32", "training", "2", "5-9", "2", "simd"],
    ]
    assert re.findall(r"Row (\d).*\n?.*(Scan|resets)", child.stderr) == [("1", "Scan"), ("2", "resets")]


def test_a_module_that_imports_ostinato_first_and_then_fails(tmp_path):
    (tmp_path / "job.py").write_text(f"import ostinato\n{CALLS}\nraise KeyError('late')")
    child = run(tmp_path, "--report", "-m", "job", "--flag")
    assert child.returncode == 1
    assert re.search(r"KeyError: 'late'.*lstm 3>4", child.stderr, re.DOTALL)


def test_each_rank_of_torchrun_reports(tmp_path):
    (tmp_path / "job.py").write_text(CALLS)
    launcher = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    child = run(tmp_path, "--report", "job.py", launcher=launcher)
    assert child.returncode == 0, child.stderr
    assert sorted(re.findall(r"RNN calls of rank (\d)\s", child.stderr)) == ["0", "1"]


def test_a_spawned_child_is_sped_up_too(tmp_path):
    (tmp_path / "job.py").write_text(
        "import multiprocessing\n"
        "if __name__ == '__main__':\n"
        f"    multiprocessing.get_context('spawn').Process(target=exec, args=({CALLS!r}, {{}})).start()\n"
    )
    assert "simd" in run(tmp_path, "--report", "job.py").stderr


@pytest.mark.parametrize(("words", "cause"), [((), "needs a script"), (("absent.py",), "absent.py.*No such file")])
def test_mistakes_are_named(tmp_path, words, cause):
    child = run(tmp_path, *words)
    assert (child.returncode, bool(re.search(cause, child.stderr))) == (2, True)


@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")
def test_the_program_keeps_its_processors_and_unbuffered_output(tmp_path):
    (tmp_path / "job.py").write_text("import os, sys\nprint(os.sched_getaffinity(0), sys.stdout.write_through)")
    child = run(tmp_path, "job.py", launcher=("-u",), OMP_PROC_BIND="true", PYTHONUNBUFFERED="")
    assert child.stdout == f"{os.sched_getaffinity(0)} True\n", child.stderr
