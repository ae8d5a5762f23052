"""The modules as replacements for their `torch.nn` namesakes."""

import copy
import pickle
import weakref

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import ostinato
from support.cases import Case, as_tuple, build_module

ARCHITECTURES = [
    Case("lstm", torch.float64, layers=2, bidirectional=True),
    Case("lstm", torch.float64, layers=2, proj_size=5, batch_first=True),
    Case("gru", torch.float64, layers=3, bias=False, batch_first=True, dropout=0.5),
    Case("tanh", torch.float64, bidirectional=True),
    Case("relu", torch.float64, layers=2),
]
CELL_MODULES = [
    ("LSTMCell", {}),
    ("LSTMCell", {"bias": False}),
    ("GRUCell", {}),
    ("RNNCell", {}),
    ("RNNCell", {"nonlinearity": "relu"}),
]


def twins(build):
    """Ours and PyTorch's, from one seed."""
    for library in (ostinato, torch.nn):
        torch.manual_seed(0)
        yield build(library)


def with_gradients(outputs, leaves):
    return outputs, torch.autograd.grad(sum(output.sin().sum() for output in outputs), leaves)


@pytest.mark.parametrize("case", ARCHITECTURES, ids=str)
class TestSequenceModules:
    def test_same_class_initialisation_and_repr(self, case):
        ours, theirs = twins(lambda library: build_module(case, library))
        assert isinstance(ours, type(theirs))
        assert repr(ours) == repr(theirs)
        assert list(ours.state_dict()) == list(theirs.state_dict())
        assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)

    @pytest.mark.parametrize("libraries", [(ostinato, torch.nn), (torch.nn, ostinato)], ids=["from ours", "to ours"])
    def test_state_dict_carries_over(self, case, libraries):
        source, target = (build_module(case, library).eval() for library in libraries)
        target.load_state_dict(source.state_dict())
        x = torch.randn(5, 3, 8, dtype=case.dtype)
        with ostinato.algorithm("loop"):
            assert_close(target(x), source(x))

    @pytest.mark.parametrize("algorithm", ["loop", "native", "auto"])
    @pytest.mark.parametrize("form", ["batched", "unbatched", "packed sorted", "packed unsorted"])
    @pytest.mark.parametrize("has_states", [True, False], ids=["hx", "no hx"])
    def test_same_results_and_gradients_in_eval_mode(self, case, algorithm, form, has_states):
        ours, theirs = twins(lambda library: build_module(case, library).eval())
        shape = (5, 8) if form == "unbatched" else (3, 5, 8) if case.batch_first else (5, 3, 8)
        x = torch.randn(shape, dtype=case.dtype, requires_grad=True)
        states = [torch.randn_like(state, requires_grad=True) for state in as_tuple(theirs(x)[1]) if has_states]

        def results(module):
            given = x
            if form.startswith("packed"):
                is_sorted = form == "packed sorted"
                given = pack_padded_sequence(x, [5, 3, 1] if is_sorted else [3, 1, 5], case.batch_first, is_sorted)
            y, final = module(given, tuple(states) if len(states) > 1 else next(iter(states), None))
            return (
                y,
                final,
                with_gradients([y if given is x else y.data, *as_tuple(final)], [x, *states, *module.parameters()]),
            )

        with ostinato.algorithm(algorithm):
            assert_close(results(ours), results(theirs))

    def test_copies_work(self, case):
        module, x = build_module(case).eval(), torch.randn(5, 3, 8, dtype=case.dtype)
        with ostinato.algorithm("loop"):
            want = module(x)
            for clone in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
                assert_close(clone(x), want, rtol=0, atol=0)


def test_parameters_are_never_flattened():
    module = ostinato.LSTM(8, 16, 2).to("cuda" if torch.cuda.is_available() else "cpu")
    module.flatten_parameters()
    assert all(weight.untyped_storage().nbytes() == weight.nbytes for weight in module.parameters())


@pytest.mark.parametrize(("name", "options"), CELL_MODULES, ids=str)
@pytest.mark.parametrize("algorithm", ["loop", "auto", pytest.param("stepwise", marks=pytest.mark.interpreter)])
@pytest.mark.parametrize(("batch_shape", "has_states"), [((3,), True), ((3,), False), ((), True)], ids=str)
def test_cell_modules(name, options, algorithm, batch_shape, has_states):
    ours, theirs = twins(lambda library: getattr(library, name)(7, 19, **options))
    assert isinstance(ours, type(theirs))
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    x = torch.randn(*batch_shape, 7, requires_grad=True)
    states = [torch.randn_like(state, requires_grad=True) for state in as_tuple(theirs(x)) if has_states]

    def results(module):
        final = module(x, tuple(states) if len(states) > 1 else next(iter(states), None))
        return final, with_gradients(as_tuple(final), [x, *states, *module.parameters()])

    with ostinato.algorithm(algorithm):
        assert_close(results(ours), results(theirs))


@pytest.mark.parametrize("convert", [list, torch.tensor, lambda values: torch.tensor(values, dtype=torch.int32)])
def test_lengths_in_any_form_equal_packing(convert):
    ours, theirs = twins(lambda library: library.GRU(8, 16, 2, bidirectional=True))
    x, lengths = torch.randn(5, 3, 8), [2, 5, 3]
    packed, final = theirs(pack_padded_sequence(x, lengths, enforce_sorted=False))
    assert_close(ours(x, lengths=convert(lengths)), (torch.nn.utils.rnn.pad_packed_sequence(packed)[0], final))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float32])
def test_resets_may_be_a_mask_of_zeros_and_ones(dtype):
    module, x, resets = ostinato.GRU(8, 16), torch.randn(5, 3, 8), torch.arange(15).view(5, 3) % 4 == 0
    assert_close(module(x, resets=resets.to(dtype)), module(x, resets=resets), rtol=0, atol=0)


def test_autocast_runs_in_its_dtype_and_returns_gradients_in_the_weights():
    module, x = ostinato.LSTM(8, 16), torch.randn(5, 3, 8)
    with ostinato.algorithm("loop"):
        with torch.autocast("cpu", torch.bfloat16):
            y, _ = module(x)
        assert_close(y, copy.deepcopy(module).bfloat16()(x.bfloat16())[0], rtol=0, atol=0)
    y.sum().backward()
    assert module.weight_hh_l0.grad.dtype == torch.float32


def test_a_backward_pass_that_failed_after_overwriting_its_record_is_not_repeated(monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError

    with ostinato.algorithm("loop"):
        loss = ostinato.LSTM(3, 4)(torch.randn(5, 2, 3))[0].sum()
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr("ostinato.engine.phases.backward_weights", fail)
        loss.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("kind", [ostinato.GRU, ostinato.GRUCell])
def test_a_cached_call_is_checked_again_when_anything_changes(kind):
    module, x = kind(3, 4), torch.randn(2, 3)
    hx = torch.randn(1 if kind is ostinato.GRU else 2, 4)
    with ostinato.algorithm("loop"):
        first = module(x, hx)
        torch.testing.assert_close(module(x, hx), first, rtol=0, atol=0)
        torch.testing.assert_close(module(x.T.contiguous().T, hx), first, rtol=0, atol=0)
        with torch.no_grad():
            assert not module(x, hx)[0].requires_grad
        with pytest.raises(ValueError, match="hx has dtype"):
            module(x, hx.double())
        with pytest.raises(TypeError, match="hx must be a tensor"):
            module(x, 0)
        next(module.parameters()).data = torch.randn(12, 2)
        with pytest.raises(ValueError, match="weight_ih"):
            module(x, hx)


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_cached_call_reads_and_checks_its_own_masks(batch_first, monkeypatch):
    module, x = ostinato.GRU(3, 4, bidirectional=True, batch_first=batch_first), torch.randn(5, 5, 3)
    first, second = ({"lengths": torch.randint(6, (5,)), "resets": torch.rand(5, 5).T < 0.3} for _ in range(2))
    calls = [first, second, {}, {"resets": first["resets"].int()}, {"lengths": second["lengths"].tolist()}]
    with ostinato.algorithm("loop"):
        expected = [module(x.mT.contiguous().mT, **masks) for masks in calls]  # a strided input is never cached
        torch.testing.assert_close([module(x, **masks) for masks in calls], expected, rtol=0, atol=0)
        monkeypatch.setattr(
            "ostinato.nn.eager.checked", lambda *arguments, **masks: pytest.fail("it took the long way")
        )
        torch.testing.assert_close([module(x, **masks) for masks in calls], expected, rtol=0, atol=0)
        with pytest.raises(ValueError, match="lengths must lie between"):
            module(x, lengths=[1, 2, 3, 4, 6])
        with pytest.raises(ValueError, match="resets must have shape"):
            module(x, resets=first["resets"][1:])


def test_a_cached_call_is_planned_for_its_masks_and_keeps_none(monkeypatch):
    module, x, resets = ostinato.GRU(3, 4), torch.randn(6, 2, 3), torch.zeros(6, 2, dtype=torch.bool)
    calls, watched = {}, weakref.ref(resets)
    monkeypatch.setattr("ostinato.nn.call_cache.CALLS", calls)
    with ostinato.algorithm("loop"), torch.no_grad():
        for masks in ({"lengths": [6, 1], "resets": resets}, {}):
            module(x, **masks)
    del resets
    assert [call.schedule.layout for call in calls.values()] == ["lengths", "dense"]
    assert watched() is None


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "RNNCell"])
def test_skip_init(name):
    cell = torch.nn.utils.skip_init(getattr(ostinato, name), 8, 16, bias="input")
    assert [(key, own.device.type) for key, own in cell.named_parameters()][2:] == [("bias_ih", "cpu")]


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "RNNCell"])
@pytest.mark.parametrize("sizes", [(8, 0), (0, 4)], ids=str)
def test_a_cell_without_inputs_or_units(name, sizes):
    ours, theirs = twins(lambda library: getattr(library, name)(*sizes))
    x = torch.randn(3, sizes[0])
    with ostinato.algorithm("loop"):
        assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("way", ["training", "inference", "large inference", "lengths", "strided", "exported", "vjp"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_results_have_the_strides_of_torchs(way, batch_first, monkeypatch):
    ours, theirs = twins(lambda library: library.LSTM(3, 4, 2, batch_first=batch_first, bidirectional=True))
    x = torch.randn(5, 5, 6)[..., ::2] if way == "strided" else torch.randn(5, 5, 3)
    if way == "large inference":
        monkeypatch.setattr("ostinato.nn.eager.LEAST_SAVING", 0)
        monkeypatch.setattr("ostinato.nn.eager.CALLS", {})
        monkeypatch.setattr("ostinato.nn.eager.as_in_torch", lambda y: pytest.fail("the output was copied"))
    with ostinato.algorithm("loop"), torch.set_grad_enabled("inference" not in way):
        call = torch.export.export(ours, (x,)).module() if way == "exported" else ours
        options = {"lengths": [5] * 5} if way == "lengths" else {}
        found = torch.func.vjp(call, x)[0] if way == "vjp" else call(x, **options)
    assert_close(found, theirs(x), check_stride=True)


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.parametrize("mode", ["train", "RNN_TANH", None])
def test_a_module_may_have_its_own_use_for_mode(name, mode):
    ours, theirs = twins(lambda library: getattr(library, name)(8, 16))
    ours.mode, x = mode, torch.randn(5, 3, 8)
    assert_close(ours(x), theirs(x))
    assert ostinato.phases.Description.of(ours).cell == name.lower()


@pytest.mark.parametrize(
    ("name", "value"), [("mode", "GRU"), ("dropout", 1.5), ("dropout", -0.5), ("dropout", torch.nan)]
)
def test_a_bad_value_that_is_assigned_later_is_named(name, value):
    module = ostinato.RNN(8, 16, 2)
    setattr(module, name, value)
    with ostinato.algorithm("loop"), pytest.raises(RuntimeError, match=f"{name} must be"):
        module(torch.randn(5, 3, 8))


def test_other_tensors_in_the_flat_weights_are_refused_and_not_ignored():
    module = ostinato.GRU(8, 16)
    module._flat_weights = list(module.parameters())
    with pytest.raises(ostinato.UnsupportedError, match="assign to weight_ih_l0"):
        module._flat_weights = [weight / 2 for weight in module.parameters()]
    with pytest.raises(TypeError, match="item assignment"):
        module._flat_weights[1] = module.weight_hh_l0 / 2
    torch.nn.utils.parametrizations.weight_norm(module, "weight_hh_l0")
    assert module._replicate_for_data_parallel()._flat_weights_names == module._flat_weights_names
