"""From a kernel's Python function to machine code in this process, through a cache on disk."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib import resources
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import torch
from llvmlite import ir

from ostinato.backends.simd.cpu import Cpu, computed_in
from ostinato.backends.simd.language import code, vector_of
from ostinato.backends.simd.memory import STORED
from ostinato.compat.forking import COMPILING_LOCK

ENTRY = "entry"
CHECKSUM_BYTES = sha256().digest_size

_engines: list[Any] = []  # they own the code


def _machine_for(cpu: Cpu) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(cpu.triple).create_target_machine(cpu.name, cpu.features, opt=2, jit=True)


def optimised(write: Callable[..., Any], cpu: Cpu, dtype: torch.dtype, *constants: Any) -> tuple[Any, Any]:
    """The module that `write(*constants)` fills, and the machine that can emit it. Any CPU will do."""
    code.module, code.cpu, code.dtype, code.lanes = ir.Module(), cpu, dtype, cpu.lanes(dtype)
    code.vector, machine = vector_of(STORED[computed_in(dtype)]), _machine_for(cpu)
    code.module.triple, code.module.data_layout = cpu.triple, str(machine.target_data)
    write(*constants)
    module = llvm.parse_assembly(str(code.module))
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module, machine


@cache
def compiled(write: Callable[..., Any], cpu: Cpu, dtype: torch.dtype, *constants: Any) -> int:
    """The address of the function named ENTRY. The constants' repr must say all that the code depends on."""
    facts = source_digest(), llvmlite.__version__, write.__name__, cpu, dtype, constants
    path = _cache_folder() / sha256(repr(facts).encode()).hexdigest()
    with COMPILING_LOCK:
        if (machine_code := _read(path)) is None:
            module, machine = optimised(write, cpu, dtype, *constants)
            _write(path, machine_code := machine.emit_object(module))
        _engines.append(engine := llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine_for(cpu)))
        engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        engine.finalize_object()
        return engine.get_function_address(ENTRY)


@cache
def source_digest() -> str:
    backends = resources.files("ostinato.backends")  # which may lie in an archive
    own = sorted((path for path in (backends / "simd").iterdir() if path.name.endswith(".py")), key=str)
    return sha256(b"".join(path.read_bytes() for path in (*own, backends / "masks.py"))).hexdigest()


def _cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ostinato")
    return Path(os.environ.get("OSTINATO_CACHE_DIR") or usual)


def _read(path: Path) -> bytes | None:
    """A damaged file would crash the process, so each starts with its checksum."""
    with suppress(OSError):
        stored = path.read_bytes()
        if sha256(machine_code := stored[CHECKSUM_BYTES:]).digest() == stored[:CHECKSUM_BYTES]:
            return machine_code
    return None


def _write(path: Path, machine_code: bytes) -> None:
    """Where that fails, the next process compiles again."""
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(sha256(machine_code).digest() + machine_code)
        os.replace(file.name, path)
