"""A cost profile for an NVIDIA GPU that has not been timed: the H200's, scaled by the two cards' published rates."""

from copy import deepcopy
from dataclasses import replace

from ostinato.backends.cards import MIB, Rates
from ostinato.backends.triton.device import H200_COSTS, Device

# Multiply-adds of float16 into float32 that a processor's tensor cores do in a cycle. TF32 has half the rate.
TENSOR_RATES = {80: 1024, 86: 512, 87: 512, 89: 512, 90: 2048, 100: 4096, 103: 4096}
USUAL_TENSOR_RATE, GEFORCE_TENSOR_RATE = 512, 256  # GeForce cards sum into float32 at half the rate
MULTIPLIES_OF_A_FRAGMENT = 8 * 16 * 16 * 8  # in the mma scan's eight product warps
UNLIMITED_TENSOR_RATE = 1024  # from here on, a plain-Triton product is bound by something else


H200_RATES = Rates(1980, 4800, 60 * MIB)


def with_rates(device: Device, rates: Rates) -> Device:
    """Latencies, which no maker publishes, are taken to last as many cycles as on the H200."""
    tensor = GEFORCE_TENSOR_RATE if rates.is_geforce else TENSOR_RATES.get(int(device.arch), USUAL_TENSOR_RATE)
    clock, memory = rates.megahertz / H200_RATES.megahertz, rates.gigabytes_per_second / H200_RATES.gigabytes_per_second
    starved = max(1.0, UNLIMITED_TENSOR_RATE / tensor)
    costs = deepcopy(H200_COSTS)
    costs.gpu.cycles_per_microsecond *= clock
    costs.gpu.bytes_per_microsecond *= memory
    costs.mma.memory_bytes_per_cycle *= memory / clock
    costs.mma.fragment = max(costs.mma.fragment, MULTIPLIES_OF_A_FRAGMENT / tensor)
    costs.cublas.half *= clock * tensor / TENSOR_RATES[90]
    costs.cublas.tf32 *= clock * tensor / TENSOR_RATES[90]
    costs.cublas.exact *= clock / (2 if device.arch == 80 else 1)  # an A100 has half the float32 lanes
    for section in costs.persistent, costs.stepwise:  # these count microseconds
        vars(section).update({name: value / clock for name, value in vars(section).items()})
    costs.persistent.multiplied_byte *= starved
    for precision in "half", "tf32", "exact":
        vars(costs.gemm)[precision] *= starved / clock
    return replace(device, costs=costs, l2_bytes=rates.l2_bytes)
