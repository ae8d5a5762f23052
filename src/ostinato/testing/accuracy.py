"""The accuracy rule: against float64, at most twice the baseline's error, or under the precision's own limit."""

import math

import torch
from numpy.typing import ArrayLike

BASELINE_FACTOR = 2.0


def relative_error(got: torch.Tensor, want: torch.Tensor | ArrayLike) -> float:
    """The L2 norm of `got - want` over that of `want`, in float64. Infinite for a NaN, or for missing an exact zero."""
    exact = torch.as_tensor(want, dtype=torch.float64, device=got.device).detach()
    if got.shape != exact.shape:
        raise ValueError(f"cannot compare shape {tuple(got.shape)} with {tuple(exact.shape)}")
    distance = torch.linalg.vector_norm(got.detach().double() - exact).item()
    size = torch.linalg.vector_norm(exact).item()
    if distance == 0:
        return 0.0
    return distance / size if size > 0 and math.isfinite(distance) else math.inf


def error_limit(dtype: torch.dtype, *, tf32: bool) -> float:
    """The error that is acceptable whatever the baseline's is. `tf32` says whether float32 products may use TF32."""
    limits = {torch.float64: 1e-12, torch.float32: 1e-3 if tf32 else 1e-5, torch.float16: 1e-3, torch.bfloat16: 1e-2}
    return limits[dtype]


def is_accurate(error: float, baseline_error: float, dtype: torch.dtype, *, tf32: bool) -> bool:
    """Whether one tensor's error meets the rule.

    The baseline is cuDNN on the same call, or the loop at the same precision where cuDNN cannot run it. A baseline
    that is not finite excuses nothing.
    """
    return error < error_limit(dtype, tf32=tf32) or error <= BASELINE_FACTOR * baseline_error < math.inf
