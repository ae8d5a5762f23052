"""Loading ahead of use."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ostinato.backends.triton.language import ptx
from ostinato.backends.triton.language.values import Values


@gluon.jit
def hold(loaded: Values) -> Values:
    """Carry loads to the next round of a loop. Unpacking 16-bit pairs any earlier would wait for them."""
    return [
        ptx.as_words(each) if each.dtype.primitive_bitwidth == 16 and each.shape[1] > 16 else each for each in loaded
    ]


@gluon.jit
def release(held: Values, DTYPE: gl.constexpr) -> Values:
    return [ptx.as_halves(each, DTYPE) if each.dtype.is_int() else each for each in held]
