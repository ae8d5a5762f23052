"""The guard bands fire, and surround all that a kernel is given. The planted faults still fit the source."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from evidence.plant_faults import FAULTS
from ostinato.backends import replay
from ostinato.engine.choice import Choice
from support.cases import Case
from support.fuzz_trials import FuzzTrial
from support.fuzzing import Sample
from support.guards import guarded
from support.standard import DEVICE, standard_case, watching_launches
from support.variants import FAMILIES


@pytest.fixture
def poisoned_buffers():
    """The guards fill fresh memory with NaN themselves."""


def write_at(tensor, position):
    tensor.as_strided((1,), (1,), tensor.storage_offset() + position).fill_(1)


@pytest.mark.parametrize(("position", "side"), [(-1, "before"), (15, "after")])
@pytest.mark.parametrize("method", ["new_empty", "new_zeros"])
def test_a_write_beside_a_buffer_is_caught(method, position, side):
    with pytest.raises(AssertionError, match=rf"{side} a buffer torch.float32 \[3, 5\]"), guarded(DEVICE):
        buffer = getattr(torch.ones(1, device=DEVICE), method)(3, 5)
        if (buffer.isnan() if method == "new_empty" else buffer == 0).all():
            write_at(buffer, position)


@pytest.mark.parametrize("position", [-1, 0, 1, 5], ids=["before", "value", "gap", "after"])
def test_a_write_to_an_input_is_caught(position):
    with pytest.raises(AssertionError, match="in or around x"), guarded(DEVICE) as guards:
        torch.empty(1, device=DEVICE)
        write_at(guards.place("x", torch.full((3,), 2.0, device=DEVICE), strides=(2,), offset=1), position)


def test_a_replayed_replay_allocates_between_bands():
    def doubled(x):
        return x.new_empty(x.shape).copy_(x).mul_(2)

    replays, x = replay.Replays(), torch.ones(3, device=DEVICE)
    with guarded(DEVICE):
        for _ in range(replay.RUNS_BEFORE_RECORDING + 1):
            replays.run(doubled, x)
    with guarded(DEVICE) as guards:
        result = replays.run(lambda x: pytest.fail("the call was not replayed"), 3 * x)
        assert guards.covers(result)
    assert result.tolist() == [6, 6, 6]


def check_that_every_buffer_is_guarded(case, choice):
    """This fails when the product allocates in a way that the guards do not know."""
    trial, launched, exposed = FuzzTrial(Sample(case)), [], []

    def watch(kernel, grid, arguments):
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor) and leaf.numel()]
        launched.extend(tensors)
        exposed.extend(
            (kernel.function.__name__, each.dtype, each.shape) for each in tensors if not guards.covers(each)
        )

    with guarded(DEVICE) as guards, watching_launches(watch):
        trial.place(guards, list(trial.module.parameters()), is_decoy=False)
        trial.run(choice)
    assert launched
    assert not exposed


@pytest.mark.gpu
@pytest.mark.parametrize("variant", FAMILIES, ids=str)
def test_every_buffer_of_a_launch_is_guarded(variant):
    check_that_every_buffer_is_guarded(standard_case(variant, "ragged", steps=7), variant.choice)


def test_every_buffer_of_overlapped_layers_is_guarded():
    check_that_every_buffer_is_guarded(Case("tanh", steps=2, layers=2, device=DEVICE), Choice("persistent", chunks=2))


def test_each_planted_fault_has_one_place_in_the_source():
    assert [fault.name for fault in FAULTS if fault.occurrences() != 1] == []
