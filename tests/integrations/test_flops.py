"""`FlopCounterMode`, against its own count of `torch.nn` on the meta device, where that is a loop of products."""

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.flop_counter import FlopCounterMode

import ostinato
from support.children import run_python
from support.models import DEVICE, HIDDEN, draw, loss_of, stepper, tagger, torch_twin


def flops(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops()


def of_both_passes(model, x, hx):
    outputs = []
    forward = flops(lambda: outputs.extend(model(x, hx)))
    return forward, flops(lambda: loss_of(outputs).backward())


@pytest.mark.parametrize("way", ["auto", "loop", "exported"])
@pytest.mark.parametrize("options", [{"bidirectional": True, "proj_size": 5}, {"kind": ostinato.GRU}], ids=str)
def test_each_pass_counts_as_in_torch_nn(way, options):
    def given(device):
        states = [torch.zeros_like(state, device=device, requires_grad=True) for state in model(draw())[1:]]
        return draw().to(device), tuple(states) if len(states) > 1 else states[0]

    model = tagger(**options)
    model.rnn.weight_hh_l1.requires_grad_(False)
    forward, backward = of_both_passes(torch_twin(model).to("meta"), *given("meta"))
    with ostinato.algorithm("loop" if way == "loop" else "auto"):
        own = torch.export.export(model, given(DEVICE)).module() if way == "exported" else model
        found = of_both_passes(own, *given(DEVICE))
    again = flops(model.rnn, model.embed(draw())) if way == "exported" else 0  # its backward runs forward again
    assert found == (forward, backward + again)


def test_repeated_calls_and_those_that_pytorchs_operator_would_take():
    model, x = stepper(ostinato.RNNCell), draw()
    narrow, many = ostinato.LSTM(2, 2, device=DEVICE), torch.randn(2, 2048, 2, device=DEVICE)
    with torch.no_grad():
        for _ in range(6):
            model(x), narrow(many)
        assert flops(model, x) == flops(torch_twin(model).to("meta"), x.to("meta"))
        assert flops(narrow, many) == 2 * (2 * 2048) * (4 * 2) * (2 + 2)


def test_packed_input_counts_its_rows_and_no_gradient_that_is_not_wanted():
    module = ostinato.GRU(6, HIDDEN, device=DEVICE)
    packed, of_input, of_state = pack_sequence([draw(5), draw(2)]), 3 * HIDDEN * 6, 3 * HIDDEN * HIDDEN
    assert flops(lambda: module(packed)[1].sum().backward()) == 2 * 7 * (2 * of_input + 3 * of_state)


def test_the_operator_is_counted_whichever_is_imported_first():
    child = run_python(
        "import sys, torch, ostinato\n"
        "assert not {'torch.utils.flop_counter', 'triton', 'torch.onnx', 'sympy'} & sys.modules.keys()\n"
        "from torch.utils.flop_counter import flop_registry\n"
        "assert torch.ops.ostinato.recurrence in flop_registry\n"
    )
    assert child.returncode == 0, child.stderr
