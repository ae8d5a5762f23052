"""A replayed run does what the recorded function would do with the new tensors."""

import ctypes
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ostinato.backends.replay import NEARBY_RUNS, RUNS_BEFORE_RECORDING, Fresh, Replays, bind_addresses


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor | None


def mixed(pair, factor):
    """Allocations, views, operations in and out of place, and a C call on addresses."""
    copied = pair.first.new_zeros(2, 4)
    bind_addresses(ctypes.memmove, (copied[1], pair.first[2:], 16))()
    copied[0, 1:] = pair.first[:3]
    if pair.second is not None:
        copied += pair.second[1:5]
    return Pair(copied.to(torch.float64).sum(0).sort()[0] * factor, None), [*copied.unbind(), pair.first]


def recorded(function, *arguments):
    replays = Replays()
    for _ in range(RUNS_BEFORE_RECORDING + 1):
        result = replays.run(function, *arguments)
    return replays, result


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_replay_reads_its_own_arguments_even_if_two_were_one_tensor(mode):
    with mode():
        shared = torch.randn(8)
        replays, result = recorded(mixed, Pair(shared, shared), 3)
        assert result[1][2] is shared
        pair = Pair(torch.randn(12)[4:], torch.randn(16)[8:])
        replayed = replays.run(None, pair, 3)
        torch.testing.assert_close(replayed[0].first, mixed(pair, 3)[0].first, rtol=0, atol=0)
        torch.testing.assert_close(replayed[1], mixed(pair, 3)[1], rtol=0, atol=0)


@pytest.mark.parametrize(
    "arguments",
    [
        (Pair(torch.ones(8), torch.ones(8)), 4),
        (Pair(torch.ones(8), None), 3),
        (None, 3),
        (Pair(torch.ones(9), torch.ones(8)), 3),
        (Pair(torch.ones(9)[1:], torch.ones(8)), 3),
    ],
    ids=["number", "absent tensor", "absent tuple", "shape", "alignment"],
)
def test_other_arguments_are_not_replayed(arguments):
    replays, _ = recorded(mixed, Pair(torch.ones(8), torch.ones(8)), 3)
    assert len(replays.replays) == 1
    assert replays.run(lambda *arguments: "ran", *arguments) == "ran"


def test_a_run_that_reads_a_value_or_an_outside_tensor_is_not_replayed():
    outside = torch.ones(3)
    for function in (lambda x: x * x.sum().item(), lambda x: x * outside):
        assert not recorded(function, torch.ones(3))[0].replays


def test_two_threads_that_record_leave_pytorchs_flags_as_they_were():
    """Unhindered, the second would enter its mode after the first and leave it after the first too."""
    first_inside, second_inside, first_done = (threading.Event() for _ in range(3))

    def record(inside, awaited):
        replays = Replays()
        replays.plain_runs = RUNS_BEFORE_RECORDING
        replays.run(lambda x: (inside.set(), awaited.wait(0.2), x + 1)[-1], torch.ones(2))

    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(lambda: (first_inside.wait(), record(second_inside, first_done)))
        record(first_inside, second_inside)
        first_done.set()
        second.result()
    assert not is_in_torch_dispatch_mode()


def test_a_replay_asks_again_for_fresh_arguments_and_frees_what_is_done():
    seen, counter = [], iter(range(100))

    def function(x):
        bind_addresses(lambda count, address: seen.append((count, live())), (Fresh(next, counter), (x + 1).exp()))()

    def live():
        return sum(reference() is not None for reference in made)

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            made.extend([weakref.ref(result)] if isinstance(result, torch.Tensor) else [])
            return result

    made = []
    replays, _ = recorded(function, torch.ones(3))
    with Watch():
        replays.run(None, torch.ones(3).clone())
    assert seen[-1] == (RUNS_BEFORE_RECORDING + 1, 2)  # the argument and the exponential, but not the sum


def test_sizes_that_take_turns_with_many_others_are_recorded_later():
    every, x = [Replays() for _ in range(2 * NEARBY_RUNS)], torch.ones(3)
    for rounds, is_recorded in ((2 * RUNS_BEFORE_RECORDING, False), (4 * RUNS_BEFORE_RECORDING, True)):
        for replays in every * rounds:
            replays.run(torch.neg, x)
        assert {bool(replays.replays) for replays in every} == {is_recorded}
