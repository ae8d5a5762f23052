"""The scan of a user's step, on each kind of CPU."""

import pytest
import torch

import ostinato
from ostinato.engine.choice import chosen
from support.cpus import VECTOR_BITS, simd
from support.scans import Inline, check, example, masks, outcome, reference


@pytest.mark.parametrize("bits", VECTOR_BITS[1:])
@pytest.mark.parametrize(("name", "hidden"), [("ChoGRU", 150), ("NormLSTM", 101)])
def test_a_team_with_narrower_vectors(name, hidden, bits):
    with chosen(simd(bits, 4)):
        explanation = check(*example(name, hidden, 8, 2), algorithm=None, **masks(8, 2))
    assert "forward: simd: 2 x 2 threads" in str(explanation)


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
    check_beside_a_wider_state(dtype, torch.float64, simd())


def test_float16_inputs_need_no_instruction_that_converts_them():
    check_beside_a_wider_state(torch.float16, torch.float32, simd(128))
