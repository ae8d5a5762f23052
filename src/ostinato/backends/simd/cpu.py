"""A CPU as a value: what code is built for, and what plans are made from."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import torch

LINE_BYTES = 64
L2_SIZE = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")


@dataclass(frozen=True)
class Cpu:
    triple: str
    name: str  # as LLVM has it
    features: str
    vector_bytes: int
    l2_bytes: int = 2**20  # of one core

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def has_masks(self) -> bool:
        """Whether a masked load or store costs no more than a plain one."""
        return self.vector_bytes == 64

    @property
    def has_float16(self) -> bool:
        return not self.is_x86 or "+f16c" in self.features

    @property
    def multiplies_bfloat16(self) -> bool:
        return "+avx512bf16" in self.features or "+bf16" in self.features

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and vectors of sums that fill the registers, beside a row of weights and one factor."""
        return {16: (6, 2), 32: (4, 3), 64: (6, 4)}[self.vector_bytes] if self.is_x86 else (6, 4)

    def lanes(self, dtype: torch.dtype) -> int:
        return self.vector_bytes // computed_in(dtype).itemsize

    def narrowed(self, vector_bytes: int) -> "Cpu":
        """With the instructions of an older x86."""
        if vector_bytes >= self.vector_bytes:
            return self
        name, features = ("x86-64-v3", "+f16c") if vector_bytes == 32 else ("x86-64", "")
        return replace(self, name=name, features=features, vector_bytes=vector_bytes)


def computed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


@cache
def this_cpu() -> Cpu:
    """With vectors as wide as PyTorch's, which `ATEN_CPU_CAPABILITY` can narrow."""
    llvm.initialize_native_target()
    features = llvm.get_host_cpu_features()
    widest = 64 if features.get("avx512bw") else 32 if features.get("avx2") else 16
    cpu = Cpu(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten(), widest)
    if L2_SIZE.exists():
        cpu = replace(cpu, l2_bytes=int(L2_SIZE.read_text(encoding="ascii").strip("K\n")) * 1024)
    return cpu.narrowed({"AVX512": 64, "AVX2": 32}.get(torch.backends.cpu.get_cpu_capability(), 16))
