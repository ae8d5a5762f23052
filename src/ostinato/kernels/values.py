"""What jit functions pass around. Triton evaluates their annotations, and accepts only its own classes there.

A tuple that mixes tuples with single values must end with a single value: Triton 3.6 otherwise loses its type.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Value: TypeAlias = tl.tensor  # also a pointer or a scalar
Values: TypeAlias = tl.tuple
Fields: TypeAlias = tl.tuple  # a named tuple from the host, such as `Arguments`

INTERPRETING = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def store_rounded(address: Value, values: Value, mask: Value) -> None:
    """Store float32 values in the address's type. The interpreter by itself would truncate them to bfloat16."""
    if INTERPRETING and address.dtype.element_ty == tl.bfloat16:
        rounded = ((values.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
        values = tl.where(values == values, rounded, values)
    tl.store(address, values, mask)


@triton.jit
def pairwise_sum(terms: Values) -> Value:
    if len(terms) == 1:
        total = terms[0]
    else:
        total = pairwise_sum(terms[: len(terms) // 2]) + pairwise_sum(terms[len(terms) // 2 :])
    return total
