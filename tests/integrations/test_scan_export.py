"""`Scan` in ONNX Runtime, and in programs that run without ostinato."""

import shutil

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import ostinato
from steps import unrolled
from support.children import run_python
from support.exports import loaded
from support.scans import Inline, example, masks, reference

STEPS, BATCH = torch.export.dims("steps", "batch")


def arguments(name, steps, batch, is_masked=False):
    _, xs, state = example(name, 8, steps, batch)
    return {"xs": xs, "state": state} | (masks(steps, batch) if is_masked else {})


def shapes_of(given):
    axes = {"xs": {0: STEPS, 1: BATCH}, "state": {0: BATCH}, "lengths": {0: BATCH}, "resets": {0: STEPS, 1: BATCH}}
    return {name: tree_map(lambda _, name=name: axes[name], own) for name, own in given.items()}


def in_onnx(scan, given):
    exported = torch.onnx.export(scan, (), kwargs=given, dynamic_shapes=shapes_of(given), verbose=False)
    nodes, run = loaded(exported.model_proto)
    assert nodes == ["Scan"]
    return run


def decomposed(scan, given, **options):
    program = ostinato.decompose(torch.export.export(scan, (), given, dynamic_shapes=shapes_of(given)), **options)
    assert not any("ostinato" in graph.code for graph in program.graph_module.modules())
    return program


@pytest.mark.parametrize(("name", "is_masked"), [("EntityLSTM", True), ("LIF", False), ("Attender", False)])
def test_one_onnx_graph_takes_any_batch_and_length(name, is_masked):
    scan = ostinato.Scan(example(name, 8)[0], reverse=is_masked).eval()
    run = in_onnx(scan, arguments(name, 5, 3, is_masked))
    for sizes in ((9, 4), (1, 1)):
        given = arguments(name, *sizes, is_masked)
        want = reference(scan.step, reverse=is_masked, **given)
        torch.testing.assert_close(run(*tree_leaves(given)), tree_leaves(want))


def test_chunks_that_pass_the_state_on_equal_the_whole_sequence():
    step, xs, state = example("NormLSTM", 8, 9, 2)
    run, final, outputs = in_onnx(ostinato.Scan(step).eval(), arguments("NormLSTM", 5, 3)), state, []
    for chunk in xs.split([1, 6, 2]):
        y, *final = run(chunk, *final)
        outputs.append(y)
    torch.testing.assert_close((torch.cat(outputs), tuple(final)), unrolled(step, xs, state))


def test_a_step_may_read_any_tensor_and_call_any_cell():
    gain = torch.randn(8)

    def step(self, x, h):
        h = self.cell(x * gain + self.shift, h) + self.layer(x[None], h[None])[0][0]
        return (h.sum(1), None), h * torch.tensor(0.5) + x.new_tensor([[1.0, 2.0] * 4])

    own = Inline(step, shift=torch.randn(8), cell=ostinato.GRUCell(8, 8), layer=nn.GRU(8, 8))
    scan, given = ostinato.Scan(own).eval(), arguments("ChoGRU", 9, 4, True)
    program = decomposed(scan, arguments("ChoGRU", 5, 3, True))
    with torch.no_grad():
        torch.testing.assert_close(program.module()(**given), scan(**given))


def test_a_saved_program_runs_without_ostinato(tmp_path):
    scan, given = ostinato.Scan(example("Sampler", 8)[0]).eval(), arguments("Sampler", 9, 4)
    torch.export.save(decomposed(scan, arguments("Sampler", 5, 3)), tmp_path / "program.pt2")
    torch.save((given, unrolled(scan.step, **given)), tmp_path / "expected.pt")
    child = run_python(
        "import sys, torch\n"
        "sys.modules['ostinato'] = sys.modules['steps'] = None\n"
        f"given, want = torch.load({str(tmp_path / 'expected.pt')!r})\n"
        f"torch.testing.assert_close(torch.export.load({str(tmp_path / 'program.pt2')!r}).module()(**given), want)\n"
    )
    assert child.returncode == 0, child.stderr


@pytest.mark.skipif(not shutil.which("g++"), reason="AOTInductor needs a C++ compiler")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="AOTInductor cannot compile a scan")
def test_aot_inductor(tmp_path):
    scan, given = ostinato.Scan(example("ChoGRU", 8)[0]).eval(), arguments("ChoGRU", 9, 4)
    program, package = decomposed(scan, arguments("ChoGRU", 5, 3)), str(tmp_path / "package.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=package)
    torch.testing.assert_close(torch._inductor.aoti_load_package(package)(**given), unrolled(scan.step, **given))


def remembering(self, x, h):
    self.memory = self.memory + x.sum(0)
    return h, h + self.memory


REFUSED = {
    "keeps state in its attribute 'memory'": Inline(remembering, memory=nn.Buffer(torch.zeros(8))),
    "writes to a tensor from outside": Inline(lambda self, x, h: (h, self.norm(h + x)), norm=nn.BatchNorm1d(8)),
    "turns a state of": Inline(lambda self, x, h: (x, (h + x).double())),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_step_that_is_no_loop_body_is_refused_and_its_way_out_works(reason):
    scan, given = ostinato.Scan(REFUSED[reason]), arguments("ChoGRU", 3, 2)
    with pytest.raises(ostinato.UnsupportedError, match=f"export a fixed length instead: .*{reason}"):
        decomposed(scan, given)
    program = ostinato.decompose(torch.export.export(scan, (), given), unroll=True)
    torch.testing.assert_close(program.module()(**given), unrolled(scan.step, **given))


def test_a_dynamic_length_is_not_unrolled():
    with pytest.raises(ostinato.UnsupportedError, match="dynamic length cannot be unrolled"):
        decomposed(ostinato.Scan(example("LIF", 8)[0]), arguments("LIF", 5, 3), unroll=True)
