"""`ostinato.decompose`, and the runtimes that take its programs."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch import nn

import ostinato
from support.children import run_python
from support.models import DEVICE, HIDDEN, assert_close, draw, draw_masks, dynamic_shapes, results, stepper, tagger


def inputs(*shape):
    return {"x": draw(*shape), **draw_masks(*shape)}


def decomposed(model, given, shapes=None, **options):
    program = ostinato.decompose(torch.export.export(model, (), given, dynamic_shapes=shapes), **options)
    assert not any("ostinato" in str(node.target) for node in program.graph.nodes)
    return program


def loops_in(program):
    return sum(node.name.startswith("scan") and node.op == "call_function" for node in program.graph.nodes)


def test_in_training_it_draws_the_same_masks_at_any_size():
    model = tagger(ostinato.GRU, dropout=0.4, zoneout=0.3, recurrent_dropout=0.2, bidirectional=True)
    program = decomposed(model, inputs(), dynamic_shapes(inputs()))
    assert loops_in(program) == 4
    with torch.no_grad():
        for given in (inputs(9, 4), inputs(1, 1)):
            assert_close(*((torch.manual_seed(1), own(**given))[1] for own in (program.module(), model)))


def test_gradients_are_right_and_padding_reaches_nothing():
    module, x = ostinato.RNN(6, HIDDEN, reverse=True, device=DEVICE), draw()
    x[2:, 1], given = torch.nan, {"input": x, "lengths": draw_masks()["lengths"]}
    assert_close(results(decomposed(module, given).module(), **given), results(module, **given))


def test_unrolled_steps_and_single_ones_need_no_loop():
    model, given = tagger(layers=1, reverse=True).eval(), inputs(3, 2)
    for own, arguments, options in ((model, given, {"unroll": True}), (stepper(), {"x": draw()}, {})):
        program = decomposed(own, arguments, **options)
        assert not loops_in(program)
        assert_close(program.module()(**arguments), own(**arguments))


def test_a_program_of_an_earlier_release():
    folder = Path(__file__).parents[1] / "stored/0.1.0"
    arguments, _ = torch.load(folder / "expected.pth")["users_cell.pt2"]
    program = torch.export.load(folder / "users_cell.pt2")
    with torch.no_grad():
        torch.testing.assert_close(ostinato.decompose(program).module()(*arguments), program.module()(*arguments))


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"torch\.export\.export returns, got Tagger"):
        ostinato.decompose(tagger())
    with pytest.raises(ostinato.UnsupportedError, match="dynamic length cannot be unrolled"):
        decomposed(tagger(), inputs(), dynamic_shapes(inputs()), unroll=True)


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion on a GPU ends its context")
def test_lengths_are_still_checked():
    given = {"x": draw(1, 2), "lengths": torch.tensor([1, 0])}
    with pytest.raises(RuntimeError, match="lengths must lie between 0 and"):
        decomposed(tagger(ostinato.RNN, 1), given).module()(**given | {"lengths": torch.tensor([2, 0])})


class Folded(nn.Module):
    """Its batch is a multiple of a symbol, and a pointwise kernel could overwrite its output."""

    def __init__(self):
        super().__init__()
        self.rnn = ostinato.LSTM(3, 4, proj_size=2, device=DEVICE)

    def forward(self, x, lengths):
        y, (_, c) = self.rnn(x.reshape(x.shape[0], -1, 3), lengths=lengths.repeat(2))
        return y.relu(), c


@pytest.mark.skipif(not shutil.which("g++"), reason="AOTInductor needs a C++ compiler")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="AOTInductor cannot compile a scan")
def test_a_package_of_aot_inductor_runs_without_ostinato(tmp_path):
    example, given = ({"x": draw(*size), "lengths": draw_masks(*size)["lengths"]} for size in ((5, 3), (11, 4)))
    model, package = Folded().eval(), str(tmp_path / "package.pt2")
    torch._inductor.aoti_compile_and_package(decomposed(model, example, dynamic_shapes(example)), package_path=package)
    torch.save((given, model(**given)), tmp_path / "expected.pt")
    child = run_python(
        "import sys, torch._inductor.codecache\n"
        "sys.modules['ostinato'] = None\n"
        f"given, want = torch.load({str(tmp_path / 'expected.pt')!r})\n"
        f"torch.testing.assert_close(torch._inductor.aoti_load_package({package!r})(**given), want)\n"
    )
    assert child.returncode == 0, child.stderr


@pytest.mark.skipif(not find_spec("executorch"), reason="pip install executorch")
@pytest.mark.parametrize("unroll", [False, True])
def test_executorch_takes_a_loop_of_any_length_and_unrolled_steps(unroll):
    from executorch.exir import to_edge
    from executorch.runtime import Runtime

    def on_cpu(steps):
        return {name: tensor.cpu() for name, tensor in inputs(steps, 3).items()}

    model, steps = tagger(layers=1, reverse=True, proj_size=5).cpu().eval(), torch.export.Dim("steps", max=16)
    shapes = None if unroll else {"x": {0: steps}, "lengths": {}, "resets": {0: steps}}
    file = to_edge(decomposed(model, on_cpu(3), shapes, unroll=unroll)).to_executorch().buffer
    program = Runtime.get().load_program(file)
    method = program.load_method("forward")
    for given in map(on_cpu, [3] if unroll else [9, 1, 16]):
        assert_close(method.execute([*given.values()]), model(**given))
