"""The classes of scaled float16 rows, and the test for results that underflow may have spoilt."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.standard import DEVICE, facts_of


def scaled(matrix):
    from ostinato.backends.triton.wide.factors import scaled_rows

    return [tensor.cpu() for tensor in scaled_rows(matrix.to(DEVICE), facts_of(DEVICE))]


@pytest.mark.parametrize(
    ("least", "sign"), [(2.0**-22, 0), (2.0**-25, 1), (0.0, 1), (1e-42, 1), (2.0**-28, 1), (2.0**-29, -1)]
)
def test_a_rows_class_follows_its_least_weight(least, sign):
    matrix = torch.ones(3, 131) * torch.tensor([[1.0], [-1.0], [0.0]])
    matrix[1, 130] = least
    assert scaled(matrix)[2].sign().tolist() == [0, sign, 0]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 2**31), st.integers(0, 50), st.sampled_from([0.0, 0.02, 0.9]), st.booleans())
def test_a_result_that_is_not_in_doubt_is_as_good_as_tf32s(seed, spread, sparsity, compensates):
    torch.manual_seed(seed)
    factors = 2.0 ** torch.randint(-spread, spread + 1, (75,))
    weights = torch.randn(40, 75) * (torch.rand(40, 75) >= sparsity) / (factors if compensates else 1)
    (x, x_scales, x_thresholds, exact_x), (w, w_scales, thresholds, _) = (
        scaled(torch.randn(30, 75) * factors),
        scaled(weights),
    )
    results = x.double() @ w.double().T * x_scales[:, None] * w_scales
    is_at_risk = (thresholds < 0) | ((thresholds > 0) & (x_thresholds[:, None] < 0))
    is_trusted = ~is_at_risk | (results.abs() > thresholds.abs().double() * x_scales[:, None])
    errors = (results - exact_x.double() @ weights.double().T).abs()
    assert (errors <= 2.0**-9 * (exact_x.double().abs() @ weights.double().abs().T))[is_trusted].all()
    assert is_trusted.all() or spread > 8
