"""`torch.nn.functional.linear` on a back end's own products."""

from typing import Any

import torch
from torch import Tensor

from ostinato.backends.gemm import INPUT_GRADIENT, INPUT_PRODUCT, WEIGHT_GRADIENT, Form, Gemm
from ostinato.backends.interface import Backend
from ostinato.compat.dynamo import untraced
from ostinato.compat.internals import autocast_off, is_backward_followed
from ostinato.engine.checks import addressable
from ostinato.engine.saving import forms_of, linked, pinned, readable


def _product(backend: Backend, left: Tensor, right: Tensor, form: Form) -> Tensor:
    out = left.new_empty(left.shape[form.transposes_left], right.shape[not form.transposes_right])
    backend.multiply([Gemm(out, (left,), (right,))], form, backend.precision(left.dtype, left.device))
    return out


def linear(backend: Backend, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Of matrices that are not empty."""
    y = _Linear.apply(backend, addressable(x), addressable(weight))
    return y if bias is None else y.add_(bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, weight: Tensor) -> Tensor:
        y = _product(backend, x, weight, INPUT_PRODUCT)
        ctx.save_for_backward(*pinned((x, weight)))
        ctx.backend, ctx.forms = backend, forms_of((y, x, weight))
        return y

    @staticmethod
    @untraced
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (_, wants_x, wants_weight) = readable(ctx.saved_tensors, ctx.forms[1:]), ctx.needs_input_grad
        with autocast_off():
            if torch.is_grad_enabled() or is_backward_followed():
                x, weight = linked(ctx, (x, weight)) if torch.is_grad_enabled() else (x, weight)
                return None, dy @ weight, dy.T @ x
            (dy,) = readable([dy], ctx.forms[:1])
            dx = _product(ctx.backend, dy, weight, INPUT_GRADIENT) if wants_x else None
            return None, dx, _product(ctx.backend, dy, x, WEIGHT_GRADIENT) if wants_weight else None
