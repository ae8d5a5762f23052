"""Random steps against their loops. `OSTINATO_FUZZ_STEPS=first:stop` chooses other seeds."""

import os
import random
from unittest.mock import Mock

import pytest
import torch

import ostinato
from ostinato.scan import compiler
from ostinato.scan.graph import Obstacle
from ostinato.scan.stepping import Stepping
from support.random_steps import RandomStep
from support.scans import check, masks

SEEDS = range(*map(int, os.environ.get("OSTINATO_FUZZ_STEPS", "0:24").split(":")))


def check_seed(seed, **settings):
    step, pick = RandomStep(seed), random.Random(seed).choice
    steps, batch = pick((1, 2, 5)), pick((1, 2, 4, 6, 11))
    options = {
        name: mask for name, mask in masks(steps, batch, settings.get("device", "cpu")).items() if pick((0, 0, 1))
    }
    options |= {"reverse": pick((False, True)), "used": pick((None, None, [0], [2]))}
    try:
        check(step, *step.example(steps, batch), **options, **settings)
    except ostinato.UnsupportedError as error:
        if "too many pieces" not in str(error):  # a stated limit, which shuffled columns can reach
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize("seed", SEEDS)
def test_on_the_cpu(seed):
    check_seed(seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_as_a_loop_of_the_cycle_alone(seed, monkeypatch):
    monkeypatch.setattr(compiler, "_on_kernels", Mock(side_effect=Obstacle("refused")))
    monkeypatch.setattr(Stepping, "pays", lambda *arguments: True)
    check_seed(seed, algorithm=None)


@pytest.mark.interpreter
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of lanes that are masked
@pytest.mark.parametrize("seed", SEEDS[::4])
def test_in_the_interpreter(seed):
    check_seed(seed, dtype=torch.float32, algorithm="persistent")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", SEEDS)
def test_on_the_gpu(seed):
    check_seed(seed, dtype=torch.float32, device="cuda", algorithm="persistent")
