"""The scripts in benchmarks/ run, at sizes that take no time."""

import re

import pytest

import cell_classes
import compilations
import first_call
import growth
import masks
from ostinato.cli.bench.workloads import Workload

TINY = [Workload(cell="tanh", input=3, hidden=4, batch=2, steps=2)]
SCRIPTS = {
    "masks": (lambda: masks.main(TINY), 12),
    "growth": (lambda: growth.main(TINY), 4),
    "cell_classes": (lambda: cell_classes.main(hidden=4, batch=2), 12),
    "first_call": (first_call.main, 4),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_fills_its_table(name, capsys):
    main, count = SCRIPTS[name]
    main()
    rows = capsys.readouterr().out.splitlines()[2:]
    assert len([figure for row in rows for figure in re.findall(r"[\d.]+", row.split("|", 2)[2])]) == count


def test_wide_calls_of_any_length_compile_few_kernels():
    """On a pretended H200. tests/gpu counts real compilations."""

    def draw(generator, largest):
        return generator.randint(1024 if largest == compilations.MAX_BATCH else 1, largest)

    assert 3 <= compilations.count(Workload(input=8, hidden=16, layers=2), draw, seed=0) <= 12
