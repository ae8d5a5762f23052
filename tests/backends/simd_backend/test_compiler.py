"""Code for other CPUs, and the cache on disk."""

import re
import zipfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import ostinato
from ostinato import cells
from ostinato.backends.simd import backend, compiler, cycle
from ostinato.backends.simd.backward import write_backward
from ostinato.backends.simd.cpu import Cpu, this_cpu
from ostinato.backends.simd.dropout import write_dropout
from ostinato.backends.simd.forward import write_forward
from ostinato.backends.simd.gemm import write_gemm
from ostinato.backends.simd.launcher import config_of
from ostinato.backends.simd.products import write_product
from ostinato.cells.freezing import freeze, thaw
from ostinato.spec.layer import Layer
from ostinato.spec.step import Step
from support.children import run_python
from support.scans import example

NEON = Cpu("aarch64-unknown-linux-gnu", "generic", "+neon", 16)
AVX2 = Cpu("x86_64-unknown-linux-gnu", "x86-64-v3", "", 32)
AVX512 = replace(AVX2, name="x86-64-v4", vector_bytes=64)


def assembly(*kernel):
    module, machine = compiler.optimised(*kernel)
    return machine.emit_assembly(module)


def assert_compiles_for_neon(write, dtype, *constants):
    text = assembly(write, NEON, dtype, *constants)
    assert re.search(r"v\d+\.(4s|2d)", text)
    assert not re.search(r"\bbl\s+__", text)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_every_kernel_compiles_for_neon_and_needs_no_helper_library(dtype):
    layer = Layer(
        Step.usual(thaw(freeze(cells.gate_norm_lstm, 8)) if dtype == torch.float32 else cells.GRU, 8),
        8,
        1,
        dtype,
        "exact",
    )
    scans = [
        (write, config_of(layer, write is write_backward, True, False)) for write in (write_forward, write_backward)
    ]
    for write, *constants in [*scans, (write_product,), (write_gemm,), (write_dropout,)]:
        assert_compiles_for_neon(write, dtype, *constants)


def test_the_scan_of_a_step_compiles_for_neon(monkeypatch):
    monkeypatch.setattr(backend, "simd_cycle", spy := Mock(wraps=backend.simd_cycle))
    step, xs, state = example("NormLSTM")
    ostinato.explain(ostinato.Scan(step), xs, state)
    forward, backward = (own.args[0] for own in spy.call_args_list[-2:])
    for own in (forward, backward):
        assert_compiles_for_neon(cycle.write_cycle, own.dtype, cycle.config_of(own))


@pytest.mark.parametrize(
    ("cpu", "instruction"), [(NEON, "fmla"), (AVX2, "vfmadd"), (AVX512, "vfmadd")], ids=["NEON", "AVX2", "AVX-512"]
)
def test_the_largest_tile_stays_in_registers(cpu, instruction):
    rows, vectors = cpu.tile
    tile = (
        assembly(write_product, cpu, torch.float32).partition(f"\ntile_{rows}x{vectors}:")[2].partition(".Lfunc_end")[0]
    )
    (inner,) = (block for block in tile.split("\n.LBB") if instruction in block)
    inner = re.split(r"\n\s+(?:j\w+|b\.\w+|cbnz)\s", inner)[0]
    assert inner.count(instruction) == rows * vectors
    assert not re.search(r"mm\d+, -?\d*\(%rsp\)|q\d+, \[sp", inner)


@pytest.fixture
def compile_in(monkeypatch):
    def compile_in(folder):
        monkeypatch.setenv("OSTINATO_CACHE_DIR", str(folder))
        return compiler.compiled.__wrapped__(write_dropout, this_cpu(), torch.float32)

    return compile_in


def test_cached_code_is_loaded_and_damaged_code_is_not(compile_in, tmp_path, monkeypatch):
    compile_in(tmp_path)
    (path,) = tmp_path.iterdir()
    sound = path.read_bytes()
    for damaged in (b"", sound[:-9], sound[:200] + bytes(50) + sound[250:]):
        path.write_bytes(damaged)
        compile_in(tmp_path)
        assert path.read_bytes() == sound
    monkeypatch.setattr(compiler, "optimised", lambda *kernel: pytest.fail("it was compiled again"))
    assert compile_in(tmp_path)


def test_a_cache_that_cannot_be_written_costs_only_time(compile_in, tmp_path):
    (tmp_path / "file").touch()
    assert compile_in(tmp_path / "file" / "cache")


def test_without_llvmlite_pytorchs_operator_runs_after_one_warning():
    child = run_python(
        "import sys; sys.modules['llvmlite'] = None\n"
        "import torch, ostinato\n"
        "module, x = ostinato.GRU(3, 4), torch.randn(5, 2, 3)\n"
        "print(module(x)[0].shape[2], module(x, lengths=[1, 5])[0].shape[2], ostinato.explain(module, x).algorithm)"
    )
    assert child.stdout == "4 4 native\n", child.stderr
    assert child.stderr.count("UserWarning") == 1
    assert "llvmlite" in child.stderr


@pytest.mark.parametrize(("has_source", "algorithm"), [(True, "simd"), (False, "native")])
def test_an_archived_package_runs(has_source, algorithm, tmp_path):
    """The source names the cached code, and a frozen application has none."""
    package, archive = Path(ostinato.__file__).parent, tmp_path / "ostinato.zip"
    with zipfile.PyZipFile(archive, "w") as file:
        for path in package.rglob("*.py") if has_source else ():
            file.write(path, path.relative_to(package.parent))
        if not has_source:
            file.writepy(package)
    child = run_python(
        f"import sys; sys.path.insert(0, {str(archive)!r})\n"
        "import torch, ostinato\n"
        "module, x = ostinato.GRU(3, 4), torch.randn(5, 2, 3)\n"
        "print('.zip' in ostinato.__file__, module(x)[0].shape[2], ostinato.explain(module, x).algorithm)"
    )
    assert child.stdout == f"True 4 {algorithm}\n", child.stderr
