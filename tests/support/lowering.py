"""One step of a cell and its derivative, as traced and as lowered to Triton."""

import math

import torch
import triton
import triton.language as tl

from ostinato.backends.triton.codegen import lower
from support.standard import DEVICE


def run_traced(traced, pre, state, gradients):
    pre_gradients, state_gradients = traced.pullback(traced.slopes(pre, state), gradients)
    results = (*traced.step(pre, state), *pre_gradients, *state_gradients)
    return torch.stack([torch.zeros_like(pre[0]) + result for result in results])


@triton.jit
def apply_cell(arguments, results, CELL: tl.constexpr, MATH: tl.constexpr, WIDTH: tl.constexpr):
    units = tl.arange(0, WIDTH)
    pre, state, gradients = (), (), ()
    for k in tl.static_range(tl.constexpr(CELL.slots)):
        pre += (tl.load(arguments + k * WIDTH + units),)
    for k in tl.static_range(tl.constexpr(CELL.states)):
        state += (tl.load(arguments + (CELL.slots + k) * WIDTH + units),)
        gradients += (tl.load(arguments + (CELL.slots + CELL.states + k) * WIDTH + units),)
    pre_gradients, state_gradients = CELL.pullback(CELL.slopes(pre, state, (), MATH), gradients)
    values = CELL.step(pre, state, MATH) + pre_gradients + state_gradients
    for k in tl.static_range(tl.constexpr(CELL.slots + 2 * CELL.states)):
        tl.store(results + k * WIDTH + units, values[k])


def run_lowered(cell, pre, state, gradients, mode="portable"):
    arguments = torch.stack((*pre, *state, *gradients)).detach().to(DEVICE, torch.float32)
    results = torch.full_like(arguments, math.nan)
    apply_cell[(1,)](arguments, results, lower(cell), mode, len(pre[0]))
    return results.to("cpu", torch.float64)
