"""Users' cells and the layer options on every kernel family."""

import pytest

from ostinato.engine.choice import Choice
from support.user_cells import SHIPPED, CellCase, CellTrial, kernel_cases

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("variant", "case"), list(kernel_cases("cuda")), ids=str)
def test_kernels(variant, case):
    CellTrial(case).check(variant.choice)


@pytest.mark.parametrize("cell", SHIPPED)
def test_a_replayed_call(cell):
    trial = CellTrial(CellCase(cell, 128, batch=32, bidirectional=True, all_states=True, device="cuda"))
    for _ in range(5):
        trial.run(Choice())
    trial.check(Choice())
