"""`lengths`, `resets` and `reverse` through PyTorch's operator."""

import random

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import ostinato
from ostinato.backends.loop.scan import LoopScan
from support.standard import DEVICE


def draw_call(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    kind, way = draw.choice(["LSTM", "GRU", "RNN"]), draw.choice(["forward", "bidirectional", "reverse"])
    options = {way: True} if way != "forward" else {}
    options |= {"proj_size": 2} if kind == "LSTM" and draw.random() < 0.3 else {}
    options |= {"batch_first": draw.random() < 0.5, "dropout": draw.choice([0, 0.4])}
    module = getattr(ostinato, kind)(3, 4, 2, **options, dtype=torch.float64, device=DEVICE)
    steps, batch = draw.randint(1, 7), draw.choice([(), (1,), (5,)])
    shape = (*batch, steps) if module.batch_first else (steps, *batch)
    x = torch.randn(*shape, 3, dtype=torch.float64, device=DEVICE, requires_grad=True)
    states = [
        torch.randn(4 if module.bidirectional else 2, *batch, size).to(x).requires_grad_()
        for size in module._network().state_sizes
    ]
    lengths = torch.randint(steps + 1, batch).flatten().index_fill(0, torch.tensor(0), steps).view(batch)
    masks = {"lengths": lengths.to(draw.choice(["cpu", DEVICE])), "resets": torch.rand(shape, device=DEVICE) < 0.3}
    masks = {name: masks[name] for name in draw.sample(sorted(masks), draw.randint(way != "reverse", 2))}

    def call():
        torch.manual_seed(0)
        packs = batch and not masks
        given = pack_padded_sequence(x, lengths.clamp(min=1), module.batch_first, False) if packs else x
        y, final = module(given, tuple(states) if len(states) > 1 else states[0], **masks)
        results = [y[0] if packs else y, *tree_leaves(final)]
        return results, torch.autograd.grad(sum(own.sin().sum() for own in results), [x, *states, *module.parameters()])

    return call


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("seed", range(60))
def test_it_equals_the_loop(seed, monkeypatch):
    call = draw_call(seed)
    with ostinato.algorithm("loop"):
        wanted = call()
    monkeypatch.setattr(LoopScan, "__call__", lambda *arguments: pytest.fail("the loop ran"))
    with ostinato.algorithm("auto" if DEVICE == "cuda" else "native"):  # a GPU has no kernels for float64
        assert_close(call(), wanted)


def test_empty_sequences_alone_keep_their_states():
    module, h = ostinato.GRU(3, 4, device=DEVICE), torch.randn(1, 2, 4, device=DEVICE)
    with ostinato.algorithm("native"):
        y, final = module(torch.ones(5, 2, 3, device=DEVICE), h, lengths=[0, 0])
    assert_close((y, final), (torch.zeros_like(y), h))


@pytest.mark.gpu
def test_a_graph_capture_and_a_second_derivative_still_work():
    module = ostinato.GRU(3, 4, dtype=torch.float64, device="cuda")
    x, lengths = torch.randn(5, 2, 3, dtype=torch.float64, device="cuda"), torch.tensor([5, 2], device="cuda")
    assert torch.autograd.gradgradcheck(lambda x: module(x, lengths=lengths)[0], x.clone().requires_grad_())
    with torch.no_grad():
        module(x, lengths=lengths)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = module(x, lengths=lengths)[0]
        lengths.fill_(3)
        graph.replay()
        assert_close(y, module(x, lengths=lengths)[0])
