"""The scripts in benchmarks/ run, at sizes that take no time."""

import re
from functools import partial

import pytest

import busy_cpu
import cell_classes
import cell_peers
import compilations
import first_call
import growth
import host_time
import jobs
import masks
import recomputation
import scan_race
from job_models import JOBS
from ostinato.cli.bench.peers import installed_peers
from ostinato.cli.bench.workloads import Workload
from turns import in_turns

TINY = [Workload(cell="tanh", input=3, hidden=4, batch=2, steps=2)]
SCRIPTS = {
    "masks": (lambda: masks.main(TINY), 12),
    "growth": (lambda: growth.main(TINY), 6),
    "recomputation": (lambda: recomputation.main(TINY, 0), 9),
    "busy_cpu": (lambda: busy_cpu.main([("tiny", *TINY)], 0), 4),
    "cell_classes": (lambda: cell_classes.main(hidden=4, batch=2), 12),
    "cell_peers": (lambda: cell_peers.main([(4, 2)]), 3 * (3 + len(installed_peers()))),
    "first_call": (lambda: first_call.main(["A training call"]), 2),
    "host_time": (lambda: host_time.main(scale=16, count=2), 16),
    "jobs": (lambda: jobs.main(list(JOBS.keys() - {"tacotron2"}), ["eager"], scale=16), 15),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_fills_its_table(name, capsys, monkeypatch):
    monkeypatch.setattr("ostinato.engine.run.run_native", lambda *arguments: pytest.fail("it timed PyTorch as ours"))
    main, count = SCRIPTS[name]
    main()
    rows = capsys.readouterr().out.splitlines()[2:]
    assert len([figure for row in rows for figure in re.findall(r"[\d.]+", row.split("|", 2)[2])]) == count


def test_scans_race_side_by_side_and_a_failure_costs_one_row(capsys):
    jobs = [partial(scan_race.race, name, (4, 2, 2), 2) for name in ("LIF", "misspelt")]
    results = in_turns(jobs, is_parallel=True)
    cells, gains = next(results)
    assert cells[0] == "LIF" and cells[1] != "loop" and len(gains) == 2
    with pytest.raises(SystemExit, match="1 of 2"):
        next(results)
    assert "KeyError: 'misspelt'" in capsys.readouterr().err


def test_each_column_times_the_call_that_it_names(monkeypatch):
    def positions(workload, lengths=None):
        return [workload.positions if lengths is None else int(lengths.sum())]

    for script in (masks, growth):
        monkeypatch.setattr(script, "milliseconds", positions)
    workload = Workload(batch=3, steps=10)  # ragged, its lengths are 10, 6 and 2
    assert masks.row(workload)[1:] == ["1.00", "0.60", "0.30", "1.00", "1.00", "0.60"]
    assert growth.row(workload)[1:] == ["10.00"] * 3


def test_wide_calls_of_any_length_compile_few_kernels():
    """On a pretended H200. tests/gpu counts real compilations."""

    def draw(generator, largest):
        return generator.randint(1024 if largest == compilations.MAX_BATCH else 1, largest)

    assert 3 <= compilations.count(Workload(input=8, hidden=16, layers=2), draw, seed=0) <= 12
