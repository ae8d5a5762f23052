"""One replay serves calls of many lengths, and does what each would have done."""

import random
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

import ostinato
from ostinato.backends import resizing
from ostinato.backends.replay import Replays, tie_to_length
from ostinato.backends.resizing import ResizingReplays
from ostinato.engine.choice import Choice, chosen
from ostinato.nn import packed
from support.children import run_python


def taught(function, lengths=(20, 21, 22, 23, 26)):
    replays = ResizingReplays()
    for rows in lengths:
        replays.run(function, rows, 7, torch.ones(rows, 23))
    return replays


def test_rows_become_a_variable_and_an_equal_width_does_not():
    replays, x = taught(lambda x: x.new_ones(len(x), 23) + x), torch.randn(29, 23)
    assert torch.equal(replays.run(None, 29, 7, x), x + 1)
    assert replays.replays[0].run(29, 7, torch.ones(28, 23)) is NotImplemented


def test_a_nan_is_a_constant_like_any_other():
    assert taught(lambda x: x.masked_fill(x > 1, float("nan"))).replays


@pytest.mark.parametrize(
    "function",
    [lambda x: x * (len(x) // 2), lambda x: x * (1 / len(x)), lambda x: (tie_to_length(), x + 1)[1]],
    ids=["a derived integer", "a derived float", "tied"],
)
def test_anything_else_that_follows_the_length_is_not_resized(function):
    assert not taught(function).replays


def draw_calls(module, layout, count, batch, longest):
    draw = random.Random(0)
    for seed in range(count):
        torch.manual_seed(seed)
        steps = draw.randint(longest // 2 + 1, longest)
        lengths = [steps, *(draw.randint(1, steps) for _ in range(batch - 1))]
        x = torch.randn(steps, batch, module.input_size, device=module.weight_hh_l0.device, requires_grad=True)
        given = pack_padded_sequence(x, lengths, enforce_sorted=False) if layout == "packed" else x
        y, states = module(given, lengths=lengths if layout == "lengths" else None)
        results = [y.data if layout == "packed" else y, *tree_leaves(states)]
        yield results, torch.autograd.grad(sum(own.square().sum() for own in results), [x, *module.parameters()])


def plain_and_replayed(calls):
    """The second time round, some calls must be replays at lengths that were never recorded."""
    with (
        mock.patch.object(ResizingReplays, "run", lambda *arguments: NotImplemented),
        mock.patch.object(Replays, "run", lambda self, function, *arguments, kind: function(*arguments)),
    ):
        plain = calls()
    run, replayed = ResizingReplays.run, []

    def counting(self, *arguments):
        result = run(self, *arguments)
        replayed.append(result is not NotImplemented)
        return result

    with (
        mock.patch.object(ResizingReplays, "run", counting),
        mock.patch.object(resizing, "record", wraps=resizing.record) as record,
    ):
        got = calls()
    assert sum(replayed) > record.call_count
    return plain, got


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["dense", "lengths", "packed"])
@pytest.mark.parametrize("hidden", [27, 137, 400])
def test_results_are_the_same_bits(layout, hidden):
    module = ostinato.LSTM(21, hidden, 2, dropout=0.3, bidirectional=True, device="cuda")
    plain, got = plain_and_replayed(lambda: list(draw_calls(module, layout, 60, 32, 64)))
    torch.testing.assert_close(got, plain, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("bidirectional", [False, True])
def test_packed_inference_gives_the_same_bits_by_its_shortcut(bidirectional):
    module = ostinato.LSTM(21, 137, 2, dropout=0.3, bidirectional=bidirectional, device="cuda")

    @torch.no_grad()
    def calls():
        torch.manual_seed(0)
        for lengths in torch.randint(1, 64, (60, 32)):
            x, *states = (
                torch.randn(size, device="cuda") for size in [(64, 32, 21), *[(2 + 2 * bidirectional, 32, 137)] * 2]
            )
            y, final = module(pack_padded_sequence(x, lengths, enforce_sorted=False), states)
            yield y.data, final

    with mock.patch.object(packed, "find_shortcut", lambda *arguments: None):
        plain = list(calls())
    torch.testing.assert_close(list(calls()), plain, rtol=0, atol=0)
    assert any(own.replay for own in packed.SHORTCUTS.values())


def is_address(value):
    return type(value) is int and value >> 22


def compare_launches():
    """On a pretended H200. Addresses differ from run to run, and all other numbers must not."""
    from facts import pretended

    launches = []

    def on_load(kernel, arguments):
        def note(*given):
            launches.append([kernel, *(own for own in tree_leaves(given) if not is_address(own))])

        return note

    def calls(module, layout):
        launches.clear()
        list(draw_calls(module, layout, 24, 9, 32))
        return launches.copy()

    for hidden, layout, portable in ((27, "dense", False), (75, "packed", False), (40, "lengths", True)):
        module = ostinato.GRU(21, hidden, 2, dropout=0.3, bidirectional=True)
        with chosen(Choice("persistent", portable, backend=pretended(on_load))):
            plain, got = plain_and_replayed(partial(calls, module, layout))
        assert plain == got, layout


def compare_shortcuts():
    """On a pretended H200. A stack that is not bidirectional overlaps its layers at some of these lengths."""
    from facts import pretended

    launches, found, names = [], [], {}

    def on_load(kernel, arguments):
        return lambda *given: launches.append(
            [kernel, *(names.get(own) if is_address(own) else own for own in tree_leaves(given))]
        )

    def calls(module, trains):
        launches.clear()
        draw = random.Random(0)
        torch.manual_seed(0)
        for _ in range(80):
            lengths = [steps := draw.choice([3, 4, *range(130, 257, 18)]), *(draw.randint(1, steps) for _ in range(3))]
            given = pack_padded_sequence(torch.zeros(steps, 4, 5), lengths, enforce_sorted=False)
            hx = draw.choice([None, torch.zeros(2 + 2 * module.bidirectional, 4, 128)])
            names.clear()
            for name, own in (*module.named_parameters(), ("x", given.data)):
                names[own.data_ptr()] = name
            with torch.set_grad_enabled(trains):
                y, h = module(given, hx)
            launches.append([y.data.shape, h.shape, torch.get_rng_state().tolist()[:32]])
        return launches.copy()

    def find_shortcut(*arguments, find=packed.find_shortcut):
        found.append(find(*arguments))
        return found[-1]

    for bidirectional, trains in ((True, False), (False, False), (True, True)):
        module = ostinato.GRU(5, 128, 2, dropout=0.3, bidirectional=bidirectional)
        with chosen(Choice(backend=pretended(on_load))):
            with mock.patch.object(packed, "find_shortcut", lambda *arguments: None):
                plain = calls(module, trains)
            found.clear()
            with mock.patch.object(packed, "find_shortcut", find_shortcut):
                assert calls(module, trains) == plain
        assert any(own and (trains or own[0].keywords["replay"]) for own in found)


def test_a_packed_calls_shortcut_makes_the_same_launches():
    child = run_python(f"import runpy; runpy.run_path({__file__!r})['compare_shortcuts']()")
    assert child.returncode == 0, child.stderr


def test_an_h200_gets_the_same_launches():
    child = run_python(f"import runpy; runpy.run_path({__file__!r})['compare_launches']()")
    assert child.returncode == 0, child.stderr
