"""Tensors and backward passes that kernels cannot take as they come."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils.checkpoint import checkpoint

import ostinato
from support.models import DEVICE, HIDDEN, assert_close


def draw(*shape):
    return torch.randn(*shape or (5, 3), HIDDEN, device=DEVICE, requires_grad=True)


def with_dual_gradient(pull, dy):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(pull(forward_ad.make_dual(dy, 2 * dy))).tangent


FOLLOWERS = {
    "vmap": lambda pull, dy: torch.vmap(pull)(torch.stack([dy, 2 * dy]))[1],
    "make_fx": lambda pull, dy: make_fx(pull)(dy)(2 * dy),
    "forward mode": with_dual_gradient,
    "a negative view": lambda pull, dy: pull(torch._neg_view(-2 * dy)),
}


@pytest.mark.parametrize("name", FOLLOWERS)
def test_a_backward_pass_may_be_followed_although_forward_was_not(name):
    x, dy = draw(), draw().detach()
    y = ostinato.LSTM(HIDDEN, HIDDEN, 2, dropout=0.3, device=DEVICE)(x)[0]

    def pull(dy):
        return torch.autograd.grad(y, x, dy, retain_graph=True)[0]

    assert_close([FOLLOWERS[name](pull, dy)], [pull(2 * dy)])


@pytest.mark.parametrize("derivative", [jacobian, hessian])
def test_vectorized_derivatives(derivative):
    module, x = ostinato.LSTM(HIDDEN, HIDDEN, device=DEVICE), draw(2, 1)
    assert_close(*([derivative(lambda x: module(x)[0].square().sum(), x, vectorize=each)] for each in (True, False)))


def test_a_negative_view_is_read_with_its_sign():
    module, x = ostinato.LSTM(HIDDEN, HIDDEN, device=DEVICE), draw().detach()
    wanted = [module(x)[0] for _ in range(6)]
    assert_close([module(torch._neg_view(-x))[0] for _ in range(6)], wanted)


def test_packed_indices_may_be_int32():
    module = ostinato.LSTM(HIDDEN, HIDDEN, 2, dropout=0.5, device=DEVICE)
    packed, outputs = pack_sequence([draw(length) for length in (3, 5, 2)], enforce_sorted=False), []
    for given in (packed, PackedSequence(*packed[:2], *(indices.int() for indices in packed[2:]))):
        torch.manual_seed(1)
        outputs.append(module(given)[0].data)
    assert torch.equal(*outputs)


def test_reentrant_checkpointing_repeats_the_masks_of_one_small_step():
    module = ostinato.RNN(HIDDEN, HIDDEN, 2, dropout=0.5, device=DEVICE)
    y = checkpoint(lambda x: module(x)[0], draw(1, 4), use_reentrant=True)
    y.sum().backward()
    assert_close([module.bias_ih_l1.grad], [(1 - y.detach() ** 2).sum((0, 1))])


def test_weights_for_per_sample_gradients_get_their_own_operator_on_a_cpu():
    theirs, x = nn.GRU(4, 5, batch_first=True), torch.randn(3, 2, 4)
    ours = ostinato.accelerate(copy.deepcopy(theirs))
    for module in (ours, theirs):
        call_for_per_sample_grads(module, batch_size=3)(x)[0].sum().backward()
    assert_close([ours.weight_hh_l0.grad_sample], [theirs.weight_hh_l0.grad_sample])
