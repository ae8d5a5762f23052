"""Reductions across the units. A scan supplies one as `Stage.reduce`, and gives the step its `across`."""

import triton
import triton.language as tl

from ostinato.backends.triton.language import Value, Values


@triton.jit
def real_units(sequence: Value, units: Value, STAGE: tl.constexpr) -> Value:
    """A mask in the shape of the cell's tensors. It is the first element of every `across`."""
    return units + 0 * sequence < STAGE.width


@triton.jit
def reduce_in_block(
    values: Values, VARIED: tl.constexpr, across: Values, ROUND: tl.constexpr, STAGE: tl.constexpr
) -> Values:
    """The sum of each value, and then the variances of the first VARIED, where a tensor holds all the units."""
    is_real = across[0]
    results = [tl.sum(tl.where(is_real, value, 0.0), 1, keep_dims=True) for value in values]
    for index in tl.static_range(VARIED):
        deviation = tl.where(is_real, values[index] - results[index] * (1 / STAGE.width), 0.0)
        results += (tl.sum(deviation * deviation, 1, keep_dims=True) * (1 / STAGE.width),)
    return [result.broadcast_to(is_real.shape) for result in results]


@triton.jit
def peak_in_block(value: Value, across: Values) -> Value:
    """A NaN counts as infinity."""
    ranked = tl.where(across[0], tl.where(value == value, value, float("inf")), float("-inf"))
    return tl.max(ranked, 1, keep_dims=True).broadcast_to(across[0].shape)
