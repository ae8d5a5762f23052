"""The scan of a user's step, on each kind of CPU."""

import pytest
import torch

import ostinato
from ostinato.engine.choice import chosen
from support.cpus import simd
from support.scans import Inline, outcome, reference


def check_beside_a_wider_state(x_dtype, state_dtype, choice):
    torch.manual_seed(0)
    step = Inline(lambda self, x, h: (h := torch.tanh(x * h + x), h))
    xs, state = torch.randn(5, 3, 20).to(x_dtype).requires_grad_(), torch.randn(3, 20, dtype=state_dtype)
    with chosen(choice):
        found = outcome(ostinato.Scan(step), step, xs, state)
    wanted = outcome(lambda *own: reference(step, *own), step, xs, state)
    torch.testing.assert_close(found[:2], wanted[:2])
    torch.testing.assert_close(found[2], wanted[2], rtol=0, atol=8 * torch.finfo(x_dtype).eps)  # the loop rounds twice


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_float64_state_takes_16_bit_inputs(dtype):
    check_beside_a_wider_state(dtype, torch.float64, simd(dtype=dtype))


def test_float16_inputs_need_no_instruction_that_converts_them():
    check_beside_a_wider_state(torch.float16, torch.float32, simd(128))
