"""A call's kernels are compiled together."""

import sys
import threading
import time

import pytest
import torch

import ostinato
from ostinato import phases
from ostinato.backends import ahead
from ostinato.engine.choice import Choice, chosen
from support.children import run_python


def offer(*jobs):
    ahead.offered_rehearsal.set(lambda: [ahead.current_collector()(job) for job in jobs])


def test_jobs_run_at_the_same_time_and_once():
    meeting, met = threading.Barrier(3, timeout=20), []
    offer(*[lambda: met.append(meeting.wait())] * 3)
    assert (ahead.compile_ahead(), ahead.compile_ahead(), sorted(met)) == (True, False, [0, 1, 2])


def test_only_the_first_long_compile_is_announced(caplog, monkeypatch):
    ahead._announce.cache_clear()
    for patience, count in ((20, 0), (0, 1), (0, 1)):
        monkeypatch.setattr(ahead, "SILENT_SECONDS", patience)
        offer(lambda: time.sleep(0.05), lambda: 1 / 0)
        ahead.compile_ahead()
        assert caplog.text.count("compiling GPU kernels") == count


def foresee(layers, loss):
    """On a pretended H200 with an empty cache."""
    from facts import pretended

    loaded = []
    backend = pretended(lambda kernel, arguments: loaded.append(kernel) or (ahead.compile_ahead() and None))
    module = ostinato.LSTM(128, 256, layers, dropout=0.3 * (layers > 1), bidirectional=True)
    with chosen(Choice(backend=backend)):
        y, (h, c) = module(torch.randn(60, 32, 128), lengths=range(32))
    {"output": y, "h": h, "all": y.sum() + h.sum() + c.sum()}[loss].sum().backward()
    assert sorted(map(id, loaded)) == sorted(map(id, backend.device.driver.prepared))
    assert [kernel.function.__name__ for kernel in loaded].count("mma_scan") == 2


def test_the_rehearsal_foresees_every_kernel_whatever_the_loss_uses():
    pytest.importorskip("triton")
    cases = "[(1, 'output'), (1, 'h'), (2, 'h'), (2, 'all')]"
    child = run_python(f"import runpy\nfor case in {cases}: runpy.run_path({__file__!r})['foresee'](*case)")
    assert child.returncode == 0, child.stderr


def rehearse_products():
    """On a pretended H200."""
    from facts import pretended

    with chosen(Choice(backend=pretended(lambda kernel, arguments: None))):
        module, x = ostinato.LSTM(64, 4096, device="meta").half(), torch.empty(50, 256, 64, device="meta").half()
        assert ostinato.explain(module, x).backward[0].method == "library"
        ragged = ostinato.explain(ostinato.GRU(32, 384), torch.empty(100, 2048, 32), lengths=[50, 100] * 1024)
        assert any(getattr(plan, "waves", 1) > 1 for plan in (*ragged.forward, *ragged.backward))  # which sorts
        assert not {"torch._dynamo", "sympy"} & sys.modules.keys()

        def needed(size, **options):
            return phases.bytes_needed(phases.Description("gru", size, size), 200, 64, training=True, **options)

        copy_of_x = 200 * 64 * 1000 * 4
        assert needed(1000, lengths=[200] * 64).backward_weights > needed(1000).backward_weights + 0.9 * copy_of_x
        assert needed(1001).forward > needed(1000).forward + 0.9 * copy_of_x  # padded for cuBLAS


def test_a_rehearsal_makes_no_product_but_bytes_needed_count_its_copies():
    pytest.importorskip("triton")
    child = run_python(f"import runpy; runpy.run_path({__file__!r})['rehearse_products']()")
    assert child.returncode == 0, child.stderr
