"""torch.func, forward-mode derivatives and double backward."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jacrev, jvp, stack_module_state, vmap
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import ostinato
from ostinato.backends.loop import LOOP
from ostinato.backends.loop.scan import LoopScan
from ostinato.engine.routing import Route
from support.models import (
    DEVICE,
    HIDDEN,
    OURS,
    Tagger,
    assert_close,
    draw,
    draw_masks,
    loss_of,
    results,
    stepper,
    tagger,
)

MEMBERS = 4


def stacked(each):
    return [torch.stack(list(own)) for own in zip(*each, strict=True)]


def weights_of(model):
    return {name: weight.detach() for name, weight in model.named_parameters()}


def loss_with(model):
    return lambda weights, x, masks=None: loss_of(functional_call(model, weights, (x,), masks))


def test_vmap_folds_inputs_into_the_batch_and_is_never_native(scans):
    model, x = tagger(), draw(5, MEMBERS, 3)
    with ostinato.algorithm("auto"):
        got = results(model, x, call=vmap(model, 1))
    assert [scan[1:] for scan in scans] == [("forward", 12)] * 2 + [("backward", 12)] * 2
    assert_close(got, results(model, x, call=lambda x: stacked(map(model, x.unbind(1)))))


def test_nested_vmap_over_states_and_masks():
    model, x, masks = tagger(), draw(2, 5, 3), [draw_masks() for _ in range(MEMBERS)]
    masks[1]["lengths"] = masks[1]["lengths"].flip(0)
    hx = torch.randn(MEMBERS, 2, 2, 3, HIDDEN, device=DEVICE)
    each = (hx, *stacked(own.values() for own in masks))

    def call(x, hx, lengths, resets):
        return model(x, tuple(hx), lengths, resets)

    want = stacked(stacked(call(one, *own) for own in zip(*each, strict=True)) for one in x)
    assert_close(vmap(vmap(call, (None, 0, 0, 0)), (0, None, None, None))(x, *each), want)


def test_vmap_checks_lengths():
    model, x = tagger(), draw()
    with pytest.raises(ValueError, match="lengths must lie"):
        vmap(lambda lengths: model(x, lengths=lengths))(torch.tensor([[1, 2, 3], [1, 6, 3]]))


def test_vmap_over_stacked_weights(scans):
    models, x = [Tagger().to(DEVICE) for _ in range(MEMBERS)], draw(3, 2)
    weights, _ = stack_module_state(models)
    outputs = vmap(lambda own: functional_call(models[0], own, (x,)))(weights)
    assert {scan[1:] for scan in scans} == {("forward", 2)}
    want = stacked(results(model, x) for model in models)
    assert_close([*outputs, *torch.autograd.grad(loss_of(outputs), list(weights.values()))], want)
    assert_close(vmap(grad(loss_with(models[0])), (0, None))(weights, x).values(), want[3:])


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (OURS, {}),
        (OURS, {"layers": 1, "proj_size": 5}),
        ("persistent", {"kind": ostinato.GRU, "layers": 1, "bidirectional": True, "batch_first": True}),
    ],
)
def test_per_sample_gradients_come_from_one_backward_scan(scans, monkeypatch, algorithm, options):
    model, x = tagger(**options), draw(MEMBERS, 3, 3)
    masks = [draw_masks(3, 3) for _ in x]
    all_masks = dict(zip(masks[0], stacked(own.values() for own in masks), strict=True))
    with ostinato.algorithm(algorithm), monkeypatch.context() as patch:
        patch.setattr("ostinato.engine.phases.differentiable_forward", None)
        got = vmap(grad(loss_with(model)), (None, 0, 0))(weights_of(model), x, all_masks)
    layers = model.rnn.num_layers
    assert [scan[1:] for scan in scans] == [("forward", 12)] * layers + [("backward", 12)] * layers
    with ostinato.algorithm("loop"):
        want = stacked(results(model, one, **own)[-len(got) :] for one, own in zip(x, masks, strict=True))
    assert_close(got.values(), want)


def test_where_matmul_would_round_no_product_is_left_to_its_switch(monkeypatch):
    """Only a GPU has that switch, so this pretends it is on and watches the dtypes."""
    rnn, x, dtypes = tagger().rnn, torch.randn(MEMBERS, 3, HIDDEN, device=DEVICE), []
    matmul = torch.Tensor.__matmul__

    def derivatives():
        per_sample = vmap(grad(lambda own, x: functional_call(rnn, own, (x,))[0].sum()), (None, 0))(weights_of(rnn), x)
        return [*per_sample.values(), *torch.autograd.grad(rnn(x)[0].sum(), list(rnn.parameters()), create_graph=True)]

    want = derivatives()
    for module in ("engine.phases", "integrations.vmap"):
        monkeypatch.setattr(f"ostinato.{module}.pytorch_would_round", lambda *arguments: True)
    monkeypatch.setattr(
        torch.Tensor, "__matmul__", lambda left, right: dtypes.append(left.dtype) or matmul(left, right)
    )
    got = derivatives()
    assert (set(dtypes), {each.dtype for each in got}) == ({torch.float64}, {torch.float32})
    assert_close(got, want)


def test_per_sample_gradients_of_cells_and_unbatched_input():
    for model in (stepper(), tagger()):
        x = draw(MEMBERS, 5)
        got = vmap(grad(loss_with(model)), (None, 0))(weights_of(model), x)
        assert_close(got.values(), stacked(results(model, one)[-len(got) :] for one in x))


def test_per_sample_gradients_of_packed_input():
    rnn = tagger().rnn
    packed = pack_padded_sequence(torch.randn(5, 3, HIDDEN, device=DEVICE), [3, 5, 1], enforce_sorted=False)
    data = torch.randn(MEMBERS, *packed.data.shape, device=DEVICE)

    def loss(weights, data):
        y, final = functional_call(rnn, weights, (PackedSequence(data, *packed[1:]),))
        return loss_of((y.data, *final))

    want = stacked(torch.autograd.grad(loss({}, own), list(rnn.parameters())) for own in data)
    assert_close(vmap(grad(loss), (None, 0))(weights_of(rnn), data).values(), want)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_vmaps_randomness(randomness):
    model, x = tagger(dropout=0.5), draw().expand(MEMBERS, -1, -1, -1)

    def seeded(function):
        torch.manual_seed(3)
        return vmap(function, randomness=randomness)(x)

    def loss(x):
        return loss_of(model(x))

    direction = draw()
    slopes = seeded(grad(loss))
    assert torch.allclose(slopes[0], slopes[1], atol=1e-5) == (randomness == "same")
    # The loop's forward-mode derivative has the masks of the folded backward pass.
    torch.testing.assert_close(
        (slopes * direction).sum((1, 2, 3)), seeded(lambda x: jvp(loss, (x.clone(),), (direction,))[1])
    )


def test_jacobians_agree_in_both_modes():
    model, x, direction = tagger(), draw(3, 2), draw(3, 2)
    with ostinato.algorithm("auto"):
        want = [jacobian.flatten(-3) @ direction.flatten() for jacobian in jacrev(model)(x)]
        assert_close(jvp(model, (x,), (direction,))[1], want)
        with forward_ad.dual_level():
            outputs = model(forward_ad.make_dual(x, direction))
            assert_close([forward_ad.unpack_dual(output).tangent for output in outputs], want)


def test_second_derivatives_agree_in_every_mode():
    model, x = tagger(), draw(3, 1)

    def loss(x):
        return loss_of(model(x))

    want = torch.autograd.functional.hessian(loss, x)
    assert_close([hessian(loss)(x), jacrev(jacrev(loss))(x)], [want, want])


def test_the_gradient_of_per_sample_gradients():
    model, x = tagger(), draw(MEMBERS, 3, 2)
    inner = grad(loss_with(model))

    def batched(weights):
        return loss_of(vmap(inner, (None, 0))(weights, x).values())

    want = stacked(
        grad(lambda weights, one: loss_of(inner(weights, one).values()))(weights_of(model), one).values() for one in x
    )
    assert_close(grad(batched)(weights_of(model)).values(), [own.sum(0) for own in want])


def penalty_gradients(model, call, x):
    torch.manual_seed(1)
    (slope,) = torch.autograd.grad(loss_of(call(x)), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [x, *model.rnn.parameters()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_gradient_penalty_matches_pytorch_on_the_cpu(dtype):
    model, x = tagger().to(dtype), draw().to(dtype).requires_grad_()
    got = penalty_gradients(model, model, x)
    model = ostinato.restore(model.cpu().double())
    assert_close(got, penalty_gradients(model, model, x.detach().cpu().double().requires_grad_()))


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_the_native_operator_gains_a_second_derivative(dropout, monkeypatch):
    """This is the automatic choice for float64 on a GPU."""
    model = tagger(dropout=dropout, batch_first=True, bidirectional=True).double()
    x = draw().double().requires_grad_()

    def native(x):
        with ostinato.algorithm("auto"):
            return model(x)

    monkeypatch.setattr("ostinato.engine.native._stands_in_for_kernels", lambda call, x: True)
    monkeypatch.setattr("ostinato.engine.call.route", lambda choice, *call: Route(LOOP, "", choice.name == "auto"))
    monkeypatch.setattr("ostinato.nn.eager.signature_of", lambda *call: None)
    with monkeypatch.context() as patch:
        patch.setattr(LoopScan, "forward", None)
        got = results(model, x, call=native)
    got += penalty_gradients(model, native, x)
    with ostinato.algorithm("loop"):
        assert_close(got, [*results(model, x), *penalty_gradients(model, model, x)], 1e-6)
