"""What the exchanges that poll global memory share."""

import triton.language as tl

MAX_POLLS = tl.constexpr(1 << 26)  # tens of seconds; only a broken launch waits that long
