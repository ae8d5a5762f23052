"""These tests run on the GPU where there is one, and on the CPU otherwise."""

import pytest
import torch

import ostinato
from ostinato.engine.schedule import Candidates, schedule_for
from ostinato.nn.call_cache import CALLS
from support.models import OURS


@pytest.fixture(autouse=True)
def poisoned_buffers():
    """Off: compilers recognise PyTorch's allocators by identity."""


@pytest.fixture(autouse=True)
def our_algorithm(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # torch.export reads this older switch
    torch.manual_seed(0)
    with ostinato.algorithm(OURS):
        yield


@pytest.fixture
def scans(monkeypatch):
    """(algorithm, pass, batch) for each pass over a layer. Only the first few calls of one size are seen."""
    schedule_for.cache_clear()
    CALLS.clear()
    seen, run = [], Candidates.run

    def spy(self, like, *arguments):
        if not like.is_meta:  # a rehearsal, before a compilation
            seen.append((self.best().algorithm, "backward" if self.problem.backward else "forward", self.problem.batch))
        return run(self, like, *arguments)

    monkeypatch.setattr(Candidates, "run", spy)
    return seen
