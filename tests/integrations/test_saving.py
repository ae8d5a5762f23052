"""What can happen to a tensor between the passes, on every path that has a backward pass."""

from contextlib import nullcontext

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.testing import assert_close

import ostinato
from ostinato import phases
from ostinato.backends import replay
from ostinato.backends.loop import LOOP
from ostinato.engine.routing import Route
from support.standard import DEVICE

OURS = ["loop", "stepwise", "replayed", "exported", "vmap", "automatic", "automatic replayed"]
NATIVE = ["native", "twice differentiable"]


class Model(torch.nn.Module):
    def __init__(self, is_masked):
        super().__init__()
        self.rnn = ostinato.LSTM(3, 4, 2, dropout=0.5, device=DEVICE)
        self.lengths = torch.tensor([2, 1, 2], device=DEVICE) if is_masked else None

    def forward(self, x, resets):
        y, (_, c) = self.rnn(x, lengths=self.lengths, resets=resets)
        return y, c


class Path:
    """A model that runs in the named way."""

    def __init__(self, name):
        torch.manual_seed(0)
        self.name, self.call = name, Model(name not in NATIVE)
        self.x = torch.randn(2, 3, 3, device=DEVICE, requires_grad=True)
        self.resets = None if name in NATIVE else torch.tensor([[0, 0, 0], [1, 0, 0]], device=DEVICE).bool()
        self.leaves, self.weight = [self.x, *self.call.parameters()], self.call.rnn.weight_hh_l0
        if name == "exported":
            self.call = torch.export.export(self.call, (self.x, self.resets)).module()
        elif name == "compiled":
            self.call = torch.compile(self.call, backend="aot_eager", fullgraph=True)
        elif name == "vmap":
            mapped = torch.vmap(self.call, (0, None), randomness="same")
            self.call = lambda x, resets: [result[0] for result in mapped(x[None], resets)]
        self.wanted = self.gradients(self.forward())

    def forward(self, hooks=None):
        torch.manual_seed(1)
        with hooks or nullcontext():
            return self.call(self.x, self.resets)

    def gradients(self, outputs, **options):
        return torch.autograd.grad(sum(output.sin().sum() for output in outputs), self.leaves, **options)

    def check(self, outputs):
        assert_close(self.gradients(outputs), self.wanted)


@pytest.fixture
def path(request, monkeypatch):
    name = request.param
    if name == "twice differentiable":
        monkeypatch.setattr("ostinato.engine.native._stands_in_for_kernels", lambda call, x: True)
        monkeypatch.setattr("ostinato.engine.call.route", lambda *call: Route(LOOP, "", is_native=True))
        monkeypatch.setattr("ostinato.nn.eager.signature_of", lambda *call: None)
    if name.endswith("replayed"):
        monkeypatch.setattr(replay, "RUNS_BEFORE_RECORDING", 0)
    else:
        monkeypatch.setattr(replay.Replays, "run", lambda self, function, *arguments, kind: function(*arguments))
    algorithms = {"stepwise": "stepwise", "replayed": "stepwise", "native": "native", "twice differentiable": "auto"}
    algorithms |= dict.fromkeys(("automatic", "automatic replayed"), "auto")
    dynamo = torch._dynamo.config.patch(allow_rnn=True) if name == "compiled" else nullcontext()
    with ostinato.algorithm(algorithms.get(name, "loop")), dynamo:
        yield Path(name)


def on(*names):
    return pytest.mark.parametrize("path", names, indirect=True)


def unpacking(unpack):
    return saved_tensors_hooks(torch.clone, unpack)


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def spaced(tensor):
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@on(*OURS, *NATIVE, "compiled")
@pytest.mark.parametrize("change", [transposed, spaced])
def test_saved_tensors_may_change_their_layout(path, change):
    path.check(path.forward(unpacking(change)))


@on("loop", "exported", "vmap")
def test_the_scans_get_aligned_records(path, monkeypatch):
    backward_data, offsets = ostinato.engine.phases.backward_data, set()

    def spy(call, saved, *arguments):
        offsets.update(record.data_ptr() % 16 for record in saved.records)
        return backward_data(call, saved, *arguments)

    monkeypatch.setattr("ostinato.engine.phases.backward_data", spy)
    path.check(path.forward(unpacking(misaligned)))
    assert offsets == {0}


@on("loop", "replayed", "vmap", "compiled")
@pytest.mark.parametrize(
    "change", [lambda t: t[1:], lambda t: t.double(), lambda t: t.to("meta")], ids=["shape", "dtype", "device"]
)
def test_a_record_of_another_form_is_refused(path, change):
    outputs = path.forward(unpacking(lambda tensor: change(tensor) if tensor.shape[:2] == (6, 1) else tensor))
    with pytest.raises(RuntimeError, match=r"backward needs a tensor of shape \[6, 1, \d+\] and dtype torch.float32"):
        path.gradients(outputs)


@on(*OURS, *NATIVE)
def test_a_weight_of_another_dtype_is_refused(path):
    outputs = path.forward(unpacking(lambda tensor: tensor.half() if tensor.shape == (16, 4) else tensor))
    with pytest.raises(RuntimeError, match="float16"):
        path.gradients(outputs)


@on("exported", "vmap")
def test_a_seed_of_another_form_is_refused(path):
    outputs = path.forward(unpacking(lambda t: t.int() if t.shape == (1,) and t.dtype == torch.int64 else t))
    with pytest.raises(RuntimeError, match=r"backward needs a tensor of shape \[1\] and dtype torch.int64"):
        path.gradients(outputs)


@on(*OURS, *NATIVE)
@pytest.mark.parametrize("rows", [16, 1], ids=["other values", "a shard"])
def test_backward_differentiates_the_weights_that_forward_used(path, rows):
    outputs = path.forward()
    path.weight.data = torch.randn(rows, 4, device=DEVICE)
    path.check(outputs)


@on("loop", "vmap", "twice differentiable")
@pytest.mark.parametrize("rows", [16, 1], ids=["other values", "a shard"])
def test_and_so_does_a_second_derivative(path, rows):
    def second(outputs):
        return path.gradients(path.gradients(outputs, create_graph=True))

    wanted, outputs = second(path.forward()), path.forward()
    path.weight.data = torch.randn(rows, 4, device=DEVICE)
    assert_close(second(outputs), wanted)


@on("exported")
def test_a_second_derivative_of_the_operator_is_never_silently_zero(path):
    (slope,) = torch.autograd.grad(path.forward()[0].sum(), path.x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        (slope.sum() + path.x.sum()).backward()


@on(*OURS, *NATIVE, "compiled")
def test_a_storage_may_be_freed_and_refilled_as_by_fsdp(path):
    outputs, values, storage = path.forward(), path.weight.detach().clone(), path.weight.untyped_storage()
    storage.resize_(0)
    storage.resize_(values.nbytes)
    path.weight.data.copy_(values)
    path.check(outputs)


@on(*OURS, "twice differentiable", "compiled")
@pytest.mark.parametrize("left", [0, 64])
def test_a_storage_that_stays_freed_is_refused(path, left):
    outputs = path.forward()
    path.weight.untyped_storage().resize_(left)
    with pytest.raises(RuntimeError, match=r"shape \[16, 4\].* has been freed"):
        path.gradients(outputs)


@on(*OURS)
def test_what_a_hook_has_copied_may_be_overwritten(path):
    outputs = path.forward(unpacking(lambda tensor: tensor))
    path.resets.logical_not_()
    path.weight.untyped_storage().resize_(0)
    path.check(outputs)


@on("loop", "replayed", *NATIVE)
def test_offloading(path):
    path.check(path.forward(save_on_cpu()))


@on("loop", "replayed", "exported")
def test_output_gradients_of_any_layout_but_one_form(path):
    dy = torch.randn(2, 3, 4, device=DEVICE)
    wanted = torch.autograd.grad(path.forward()[0], path.leaves, dy)
    for change in (transposed, torch.Tensor.to_sparse):
        assert_close(torch.autograd.grad(path.forward()[0], path.leaves, change(dy)), wanted)
    y = path.forward()[0]
    y.register_hook(lambda gradient: setattr(gradient, "data", gradient.half()))
    with pytest.raises(RuntimeError, match=r"backward needs .* but got .*float16"):
        torch.autograd.grad(y, path.leaves, dy)


class TestPhases:
    def start(self):
        torch.manual_seed(0)
        module, x = ostinato.GRU(3, 4, device=DEVICE), torch.randn(2, 3, 3, device=DEVICE)
        outputs = phases.forward(phases.Description.of(module), dict(module.named_parameters()), x, training=True)
        return {"a weight": module.weight_hh_l0, "x": x}, outputs

    def finish(self, outputs):
        gradients = phases.backward_data(outputs.reserve, torch.ones_like(outputs.y))
        return gradients.dx, phases.backward_weights(gradients.workspace)

    def test_data_may_be_replaced(self):
        tensors, outputs = self.start()
        wanted = self.finish(outputs)
        for tensor in tensors.values():
            tensor.data = torch.randn_like(tensor)
        assert_close(self.finish(outputs), wanted, rtol=0, atol=0)

    @pytest.mark.parametrize("name", ["a weight", "x"])
    def test_a_change_in_place_and_a_freed_storage_are_refused(self, name):
        tensors, outputs = self.start()
        tensors[name].detach().mul_(2)
        with pytest.raises(ValueError, match=f"{name} has been changed in place"):
            self.finish(outputs)
        tensors, outputs = self.start()
        tensors[name].untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="has been freed"):
            self.finish(outputs)
