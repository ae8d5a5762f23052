"""Corners of the mma scan's conversions to float16."""

import pytest
import torch

from ostinato.testing.accuracy import relative_error
from support.cases import Case, Trial, assert_identical
from support.standard import BY_NAME, standard_case
from support.variants import Variant, fused, units

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(bool(torch.version.hip), reason="needs an NVIDIA GPU")]


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("depth", [1, 3, 8, 9, 17, 40, 100, 4099])
def test_packed_weights_unpack_to_the_same_values(depth, is_transposed):
    from ostinato.backends.triton.mma.pack import SHIFTED_SCALE, PackedMatrix, Packer
    from ostinato.backends.triton.runtime.probe import gpu_facts

    torch.manual_seed(0)
    shape = PackedMatrix(1, 21, 1, depth, is_transposed, scaled=True, parts=2, directions=1)
    weights = torch.randn(21, depth, device="cuda") * torch.logspace(-15, 15, 21, device="cuda")[:, None]
    stored = weights.T.contiguous() if is_transposed else weights
    packed = Packer((shape,), gpu_facts(0))(((stored,),))
    values, inverse_scales = packed[: shape.scales_start], packed[shape.scales_start :].view(torch.float32)
    inverse_scales = inverse_scales[: shape.rows] / SHIFTED_SCALE.value
    words = values.double().view(shape.padded_width // 2, 2, shape.padded_depth // 2, 2, 2).sum(1)
    unpacked = words.transpose(1, 2).reshape(shape.padded_width, -1) * inverse_scales[:, None]
    assert max(relative_error(got[:depth], want) for got, want in zip(unpacked, weights, strict=False)) < 1e-6


@pytest.mark.parametrize("variant", [Variant("mma cluster", "", fused, 64)], ids=str)
def test_a_fused_input_of_one_feature(variant):
    Trial(Case(input_size=1, hidden_size=64, batch=19, steps=9, device="cuda")).check(variant.choice)


@pytest.mark.parametrize("variant", [Variant("mma cluster", "", units(48), 96)], ids=str)
def test_the_idle_lanes_of_48_unit_blocks_carry_no_nan_into_the_next_row(variant):
    choice = variant.choice
    trial = Trial(Case(input_size=5, hidden_size=96, batch=300, steps=9, device="cuda"))
    clean, others = trial.run(choice), torch.arange(300, device="cuda") != 3
    trial.x[:, 3] = trial.dy[:, 3] = torch.nan
    trial.bind()
    assert_identical(*({name: side[name][:, others] for name in ("y", "dx")} for side in (trial.run(choice), clean)))


tagged = pytest.mark.parametrize("variant", [BY_NAME["mma_grid_in_clusters"], BY_NAME["mma_grid_no_clusters"]], ids=str)


@tagged
def test_a_tag_in_the_last_bit_spares_subnormal_gradients(variant):
    trial = Trial(standard_case(variant, "ragged"))
    for gradient in (trial.dy, *trial.final_gradients):
        gradient.mul_(2**-13)
    trial.bind()
    trial.check(variant.choice)


@tagged
def test_the_largest_float16_stays_finite_beside_a_tag(variant):
    """With recurrent weights of zero, an infinity would turn into NaN."""
    trial = Trial(standard_case(variant, "ragged"))
    trial.module.weight_hh_l0.data.zero_()
    trial.initial[0][0] = torch.finfo(torch.float16).max
    trial.bind()
    trial.verify({"y": trial.run(variant.choice)["y"]}, variant.choice)
