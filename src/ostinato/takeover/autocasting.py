"""The dtype of PyTorch's results under autocast. It depends on the release and on the library that would run."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ostinato.compat.internals import pytorchs_own
from ostinato.spec.network import Network


def autocast_dtype(operator: Any, network: Network, x: Tensor, state: Tensor, weight: Tensor) -> torch.dtype | None:
    """None unless all the results have one 16-bit dtype."""
    switches = torch.get_autocast_dtype(x.device.type), torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled
    dtypes = x.dtype, state.dtype, weight.dtype
    shape = network.cell.gates, network.cell.states, bool(network.proj_size), x.dim() == 2
    return _tried(operator, x.device, dtypes, *shape, torch.is_grad_enabled(), switches)


@cache
def _tried(
    operator: Any,
    where: torch.device,
    dtypes: tuple[torch.dtype, ...],
    gates: int,
    states: int,
    projects: bool,
    is_packed: bool,
    *settings: object,
) -> torch.dtype | None:
    """On a tiny layer."""
    hidden, width = 8, 4 if projects else 8
    x = torch.zeros((3, 8) if is_packed else (2, 2, 8), dtype=dtypes[0], device=where)
    hx = [torch.zeros(1, 2, size, dtype=dtypes[1], device=where) for size in (width, hidden)[:states]]
    shapes = [(gates * hidden, 8), (gates * hidden, width), *[(width, hidden)] * projects]
    # In one buffer, or cuDNN warns.
    flat = torch.zeros(sum(rows * columns for rows, columns in shapes), dtype=dtypes[2], device=where)
    weights = [*map(Tensor.view, flat.split([rows * columns for rows, columns in shapes]), shapes)]
    options = hx if states > 1 else hx[0], weights, False, 1, 0.0, False, False
    arguments = (x, torch.tensor([2, 1], device="cpu"), *options) if is_packed else (x, *options, False)
    try:
        found = {result.dtype for result in pytorchs_own(operator, *arguments)}
    except RuntimeError:  # so will the real call
        return None
    return dtype if len(found) == 1 and (dtype := found.pop()).itemsize == 2 else None
