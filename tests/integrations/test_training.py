"""What already works with `torch.nn`: copies, files, reparametrisation, checkpointing and mixed precision."""

import copy
import pickle
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ostinato
from support.models import (
    DEVICE,
    OURS,
    Tagger,
    assert_close,
    draw,
    draw_masks,
    loss_of,
    results,
    stepper,
    tagger,
    torch_twin,
)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_equal_and_independent(duplicate):
    model, x = tagger(), draw()
    want, other = results(model, x), duplicate(model)
    nn.init.zeros_(model.rnn.weight_hh_l0)
    assert type(other.rnn) is ostinato.LSTM
    assert_close(results(other, x), want)


def test_safetensors_carry_weights_to_torch(tmp_path):
    model, other, x = tagger(), Tagger(nn.LSTM).to(DEVICE), draw()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "weights")
    other.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"))
    assert_close(results(other, x), results(model, x))


def test_the_meta_device_gives_shapes_and_takes_weights():
    model, x = tagger(), draw()
    want = results(model, x)
    with torch.device("meta"):
        blank = Tagger()
    for masks in ({}, {"lengths": [5, 1, 3]}):
        assert [result.shape for result in results(blank, x.to("meta"), **masks)] == [result.shape for result in want]
    assigned = copy.deepcopy(blank)
    assigned.load_state_dict(model.state_dict(), assign=True)
    blank.to_empty(device=DEVICE).load_state_dict(model.state_dict())
    assert_close(results(assigned, x) + results(blank, x), want * 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("normalize", [weight_norm, nn.utils.weight_norm])
def test_weight_norm_trains_as_in_torch(normalize):
    models, x = [tagger(), tagger(nn.LSTM)], draw()
    for model in models:
        normalize(model.rnn, "weight_hh_l0")
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(2):
            loss_of(model(x)).backward()
            optimizer.step()
    assert_close(*(results(model, x) for model in models))


def test_no_weights_linger_after_reparametrisation():
    model, x = tagger(), draw()
    weight_norm(model.rnn, "weight_hh_l0")
    model.to(DEVICE)
    want = results(model, x)
    halved = {name: weight * 0.5 for name, weight in model.named_parameters()}
    got = functional_call(model, halved, (x,))
    other = copy.deepcopy(model)
    assert_close(results(other, x), want)
    other.load_state_dict(halved)
    assert_close(got, other(x))


def check_checkpointing(model, x, reentrant):
    want = results(model, x)
    torch.manual_seed(1)
    outputs = checkpoint(model, x.requires_grad_(), use_reentrant=reentrant)
    loss_of(outputs).backward()
    assert_close([*outputs, *(weight.grad for weight in model.parameters())], want)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_masks(reentrant):
    check_checkpointing(tagger(dropout=0.5), draw(), reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_masks_where_a_gpu_takes_pytorchs_operator(reentrant, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr("ostinato.engine.native._stands_in_for_kernels", lambda call, x: True)
    with ostinato.algorithm("auto"):
        check_checkpointing(tagger(dropout=0.5).double(), draw().double(), reentrant)


def test_selective_checkpointing_meets_the_same_operations_twice(monkeypatch):
    """It hands back the results that it saved in order, so one more conversion would shift them."""
    monkeypatch.setattr("ostinato.nn.eager.CALLS", {})  # only a first call differs
    model, x, (resets, valid) = tagger(), draw(7, 3), (torch.rand(2, 7, 3, device=DEVICE) < 0.5).float()
    saving_conversions = partial(create_selective_checkpoint_contexts, [torch.ops.aten._to_copy.default])

    def masked(x):
        return ((model(x, resets=resets)[0] * valid.bool()[..., None]).sin(),)

    got = results(model, x, call=partial(checkpoint, masked, use_reentrant=False, context_fn=saving_conversions))
    assert_close(got, results(model, x, call=masked))


def test_inference_mode_leaves_training_possible():
    model, x = tagger(), draw()
    want = results(torch_twin(model), x)
    with torch.inference_mode():
        assert_close(model(x), want[:3])
    assert_close(results(model, x), want)


@pytest.mark.parametrize("algorithm", [OURS, "native"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 5e-2), (torch.float16, 6e-3)])
@pytest.mark.parametrize("build", [lambda: tagger(ostinato.GRU, 1), stepper])
def test_autocast_gives_the_dtype_asked_for(build, dtype, tolerance, algorithm):
    model, x = build(), draw()
    with ostinato.algorithm(algorithm):
        got = results(model, x, call=torch.autocast(DEVICE, dtype)(model.forward))
    assert (got[0].dtype, got[1].dtype, got[-1].dtype) == (dtype, dtype, torch.float32)
    assert_close(got, results(torch_twin(model), x), tolerance)


def test_grad_scaler_steps_and_skips_an_overflow():
    model, x = tagger(ostinato.GRU, 1), draw()
    weight, optimizer = model.rnn.weight_hh_l0, torch.optim.SGD(model.rnn.parameters(), 1.0)
    want = results(torch_twin(model), x)[5]
    for scale in (2.0**40, 2.0**6):
        scaler, before = torch.amp.GradScaler(DEVICE, init_scale=scale), weight.detach().clone()
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = loss_of(model(x))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        assert torch.equal(weight, before) == (scale == 2.0**40)
    assert_close([before - weight], [want], 6e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0.5, 0.0])
def test_a_whole_training_step_is_captured_with_dropout_lengths_and_resets(dropout):
    model, twin, x, masks = tagger(dropout=dropout), tagger(dropout=dropout), draw(), draw_masks()
    optimizers = {own: torch.optim.SGD(own.parameters(), 0.01) for own in (model, twin)}

    def step(own):
        optimizers[own].zero_grad()
        loss = loss_of(own(x, **masks))
        loss.backward()
        optimizers[own].step()
        return loss.detach()

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(model)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        loss = step(model)
    twin.load_state_dict(model.state_dict())
    for seed in range(3):
        x.normal_()
        masks["lengths"].random_(6)
        masks["resets"].bernoulli_(0.3)
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        assert_close([loss, *model.parameters()], [step(twin), *twin.parameters()])
