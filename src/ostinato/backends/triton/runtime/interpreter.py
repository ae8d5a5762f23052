"""Where Triton's interpreter differs from a GPU."""

import triton
import triton.language as tl

from ostinato.backends.triton.language import Value

INTERPRETING = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def store_rounded(address: Value, values: Value, mask: Value, STREAMS: tl.constexpr = False) -> None:
    """Store float32 values in the address's type. The interpreter by itself would truncate them to bfloat16.

    What STREAMS is the first to leave the caches.
    """
    if INTERPRETING and address.dtype.element_ty == tl.bfloat16:
        rounded = ((values.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
        values = tl.where(values == values, rounded, values)
    tl.store(address, values, mask, cache_modifier=".cs" if STREAMS else "")


def _interpreted_bound(value: Value) -> int:
    return int(value.handle.data.item())


@triton.jit
def _compiled_bound(value: Value) -> Value:
    return value


# For `range`. Triton 3.6's interpreter cannot make an index of a value with NumPy 2.4, and `while` is not pipelined.
loop_bound = _interpreted_bound if INTERPRETING else _compiled_bound
