"""Small products and sums that share a launch, on the GPU if there is one."""

import random

import pytest
import torch

from facts import H200
from ostinato.backends.gemm import INPUT_GRADIENT, INPUT_PRODUCT, WEIGHT_GRADIENT, ColumnSum, Gemm
from ostinato.backends.triton.gemm import launcher
from ostinato.backends.triton.gemm.plan import GroupPlan, group_plan
from ostinato.spec.sequences import Rows
from ostinato.testing.accuracy import relative_error
from support.standard import DEVICE, facts_of

FORMS = {"input product": INPUT_PRODUCT, "input gradient": INPUT_GRADIENT, "weight gradient": WEIGHT_GRADIENT}
DTYPES = {"half": torch.float16, "tf32": torch.float32, "exact": torch.float32}


def integers(height, width, dtype, margin):
    """Between columns of NaN. Their products are exact in every precision."""
    whole = torch.full((height, width + 2 * margin), torch.nan, dtype=dtype, device=DEVICE)
    return whole[:, margin : margin + width].copy_(torch.randint(-2, 3, (height, width)))


def draw_product(draw, form, terms, dtype, multiple):
    """And what `out` should hold afterwards."""
    height, width, depth = (multiple * draw.randint(1, largest // multiple) for largest in (80, 80, 150))
    runs = form != WEIGHT_GRADIENT and height > 8
    rows = Rows(1, height // 4, 3, height // 4 + 1) if runs and draw.random() < 0.5 else None
    left_shape, right_shape = (height, depth)[:: 1 - 2 * form[0]], (depth, width)[:: 1 - 2 * form[1]]
    lefts, rights = ([integers(*own, dtype, multiple) for _ in range(terms)] for own in (left_shape, right_shape))
    out = integers(height, width, dtype, multiple * (form != WEIGHT_GRADIENT))
    pairs = [(a.T if form[0] else a, b.T if form[1] else b) for a, b in zip(lefts, rights, strict=True)]
    want, whole = out.clone(), sum(left.double() @ right.double() for left, right in pairs)
    (rows.of(want) if rows else want).copy_(rows.of(whole.contiguous()) if rows else whole)
    return Gemm(out, tuple(lefts), tuple(rights), rows), want


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("multiple", [1, 8])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_group_gives_exact_results_and_writes_nothing_else(form, multiple, precision, monkeypatch):
    draw, dtype = random.Random(f"{form} {multiple} {precision}"), DTYPES[precision]
    torch.manual_seed(0)
    for uses_library, splits in [(True, 1), (False, 1), (False, 3)][: 2 + (form == WEIGHT_GRADIENT)]:
        forced = {"uses_library": uses_library, "splits": splits}
        monkeypatch.setattr(launcher, "group_plan", lambda *group, own=forced: group_plan(*group)._replace(**own))
        products, wanted = zip(
            *(draw_product(draw, form, 1 + (form == INPUT_GRADIENT), dtype, multiple) for _ in range(3)), strict=True
        )
        parts = [integers(count, draw.randint(1, 150), torch.float32, 4) for count in (1, 70, 1100)]
        column_sums = [
            ColumnSum(own.new_empty(own.shape[1], dtype=dtype), own) for own in parts if form == WEIGHT_GRADIENT
        ]
        launcher.multiply_all(products, form, precision, facts_of(DEVICE), column_sums)
        for product, want in zip(products, wanted, strict=True):
            assert torch.equal(product.out, want)
            assert product.out._base.isnan().sum() == product.out._base.numel() - want.numel()
        for out, own in column_sums:
            assert torch.equal(out.float(), own.sum(0))


def test_more_products_than_one_launch_takes():
    draw, count = random.Random(0), launcher.MAX_JOBS + 1
    products, wanted = zip(*(draw_product(draw, INPUT_PRODUCT, 1, torch.float32, 8) for _ in range(count)), strict=True)
    column_sums = [ColumnSum(torch.empty(5, device=DEVICE), integers(3, 5, torch.float32, 0)) for _ in range(2 * count)]
    launcher.multiply_all(products, INPUT_PRODUCT, "exact", facts_of(DEVICE), column_sums)
    assert all(torch.equal(out, parts.sum(0)) for out, parts in column_sums)
    assert all(torch.equal(product.out, want) for product, want in zip(products, wanted, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "depth", "limit"), [("tf32", 96, 1e-4), ("tf32", 24, 1e-5), ("exact", 96, 1e-5)])
def test_factors_are_rounded_without_bias_or_not_at_all(precision, depth, limit):
    """Positive terms average their rounding out, but would keep the 7e-4 of truncation."""
    torch.manual_seed(0)
    left, right, out = (torch.randn(64, size, device=DEVICE).mul(0.7).exp() for size in (depth, depth, 64))
    launcher.multiply_all([Gemm(out, (left,), (right,))], INPUT_PRODUCT, precision, facts_of(DEVICE))
    assert relative_error(out, left.double() @ right.double().T) < limit


@pytest.mark.parametrize(
    ("sizes", "form", "splits"),
    [
        ((100, 512, 128), INPUT_PRODUCT, range(1, 2)),
        ((100_000, 512, 128), INPUT_PRODUCT, None),
        ((8, 640, 8000), INPUT_GRADIENT, None),
        ((96, 24, 20_000), WEIGHT_GRADIENT, range(16, 400)),
        ((4096, 1024, 20_000), WEIGHT_GRADIENT, None),
    ],
)
def test_large_products_go_to_the_library_and_long_gradients_are_split(sizes, form, splits):
    plan = group_plan((sizes, sizes), 1, 0, form, "tf32", H200)
    assert plan.uses_library == (splits is None)
    assert plan.splits in (splits or [1])


@pytest.mark.parametrize(("depth", "width"), [(203, 70), (128, 68)])
def test_a_weight_gradient_from_transposed_copies(depth, width, monkeypatch):
    monkeypatch.setattr(launcher, "copied_rows", lambda *problem: 96)
    monkeypatch.setattr(launcher, "group_plan", lambda *problem: GroupPlan(None, "exact", 1, uses_library=True))
    torch.manual_seed(0)
    left, right = torch.randn(depth, 24, device=DEVICE), torch.randn(depth, width + 4, device=DEVICE)[:, :width]
    out = torch.empty(24, width, device=DEVICE)
    launcher.multiply_all([Gemm(out, (left,), (right,))], WEIGHT_GRADIENT, "exact", facts_of(DEVICE))
    assert relative_error(out, left.double().T @ right.double()) < 1e-6
