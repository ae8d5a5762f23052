"""Plans for the cards that users own, and running them on another."""

from types import SimpleNamespace

import pytest
import torch

from facts import H200, device_of
from ostinato.backends.cards import CARDS
from ostinato.backends.problem import Problem
from ostinato.backends.triton.device import H200_COSTS
from ostinato.backends.triton.families import ranked_plans
from ostinato.backends.triton.runtime.emulation import emulated
from ostinato.cli import main
from ostinato.errors import DoesNotFitError
from support.children import run_python


def best(device, hidden, batch, backward=False):
    return ranked_plans(Problem(4, 2, 64, hidden, 0, 1, "tf32", backward, batch, 200), device)[0]


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", CARDS)
def test_every_card_gets_the_tuned_scan(name, backward):
    assert best(device_of(name), 256, 32, backward).family == ("mma cluster" if CARDS[name].arch >= 90 else "mma grid")


def test_a_cards_rates_reach_its_predictions_and_no_other_cards():
    before = vars(H200_COSTS.mma).copy()
    l4, rtx4090, a100 = (device_of(name).costs for name in ("l4", "rtx4090", "a100"))
    assert [own.mma.fragment for own in (a100, l4, rtx4090)] == [16, 32, 64]
    assert l4.gpu.bytes_per_microsecond < rtx4090.gpu.bytes_per_microsecond < a100.gpu.bytes_per_microsecond
    assert vars(H200_COSTS.mma) == before


def test_weights_that_overflow_l2_are_read_at_the_memorys_rate():
    weight_gigabytes = 4 * 2048 * 2048 * 4 / 1e9
    least = 200 * weight_gigabytes / CARDS["rtx3090"].rates.gigabytes_per_second * 1e6
    assert best(device_of("rtx3090"), 2048, 1).microseconds > least


@pytest.mark.parametrize("name", CARDS)
def test_an_emulated_card_has_no_more_than_either(name):
    card, device = CARDS[name], emulated(CARDS[name], H200)
    assert min(card.processors, H200.processors) - 8 < device.processors <= min(card.processors, H200.processors)
    assert device.shared_bytes == card.shared_bytes
    assert (device.arch, device.has_clusters, device.has_wgmma) == (min(card.arch, 90), card.arch >= 90, False)


def test_an_emulated_card_loads_its_own_ptx_within_its_own_shared_memory():
    def loadable(name, shared):
        device = emulated(CARDS[name], H200)
        compiled = SimpleNamespace(metadata=SimpleNamespace(shared=shared), asm={"ptx": "text"}, kernel=b"binary")
        return device.driver.loadable(SimpleNamespace(compile=lambda arguments: compiled, device=device), ()).kernel

    assert (loadable("a100", 100 * 1024), loadable("rtx5090", 0)) == (b"text", b"binary")
    with pytest.raises(DoesNotFitError, match="shared memory"):
        loadable("rtx4090", 100 * 1024)


def test_emulation_needs_a_gpu(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--cpu", "--as-gpu", "a100"])
    assert "--as-gpu needs an NVIDIA GPU" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="needs an NVIDIA GPU")
def test_the_bench_runs_as_another_card():
    flags = "bench --as-gpu a100 --hidden 200 --batch 9 --steps 30 --seconds 0.001"
    child = run_python(f"import sys, ostinato.cli; sys.exit(ostinato.cli.main({flags.split()}))", timeout=200)
    assert child.returncode == 0, child.stdout + child.stderr
    assert "emulating a100" in child.stdout and "mma grid" in child.stdout
