"""Common NVIDIA GPUs as their makers' data sheets describe them, to plan, compile and emulate without one."""

from typing import NamedTuple

EMULATION_VARIABLE = "OSTINATO_AS_GPU"
MIB = 2**20


class Rates(NamedTuple):
    megahertz: float
    gigabytes_per_second: float
    l2_bytes: int
    is_geforce: bool = False


class Card(NamedTuple):
    arch: int
    processors: int
    shared_bytes: int  # the most that one block may use
    rates: Rates


CARDS = {
    "a100": Card(80, 108, 163 * 1024, Rates(1410, 1555, 40 * MIB)),
    "rtx3090": Card(86, 82, 99 * 1024, Rates(1695, 936, 6 * MIB, is_geforce=True)),
    "rtx4090": Card(89, 128, 99 * 1024, Rates(2520, 1008, 72 * MIB, is_geforce=True)),
    "l4": Card(89, 58, 99 * 1024, Rates(2040, 300, 48 * MIB)),
    "b200": Card(100, 148, 227 * 1024, Rates(1965, 8000, 126 * MIB)),
    "rtx5090": Card(120, 170, 99 * 1024, Rates(2407, 1792, 96 * MIB, is_geforce=True)),
}
