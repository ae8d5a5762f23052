"""A release of PyTorch that moves a private name may cost one feature, with a clear error, but never the import."""

import re
from pathlib import Path

import pytest

import ostinato
from ostinato.cli import main
from support.children import run_python

SOURCE = (Path(ostinato.__file__).parent / "compat/internals.py").read_text(encoding="utf-8")
DISPATCH_MODE = "torch.utils._python_dispatch:TorchDispatchMode"
NAMES = [
    *sorted(set(re.findall(r'"(torch[\w.]*:[\w.]+)"', SOURCE)) - {DISPATCH_MODE}),
    "torch._C:_TorchDispatchModeKey",
    "torch._C:_dynamo.eval_frame._FrameAction",
    "torch.autograd.forward_ad:_current_level",
    "torch.compiler:_is_exporting_flag",
    "torch.utils._pytree:tree_leaves",
]
MODE_NAMES = ["torch._C:_len_torch_dispatch_stack", "torch._C:_get_dispatch_mode", "torch._C:_TorchDispatchModeKey"]


def run_without(names, code):
    """PyTorch itself needs the names, so they come back once `ostinato` has been imported."""
    child = run_python(f"""
import contextlib, pkgutil, pytest, torch, torch._dynamo
with pytest.MonkeyPatch.context() as patch:
    for name in {names}:
        module, _, path = name.partition(":")
        owner, _, attribute = path.rpartition(".")
        patch.delattr(pkgutil.resolve_name(module + ":" + owner), attribute, raising=False)
    patch.setattr(torch.Tensor, "_is_zerotensor", type("Gone", (), dict(__get__=lambda *given: None.gone))())
    import ostinato
from ostinato.engine.choice import Choice
from support.cases import LOOP, Case, check
from support.standard import DEVICE
{code}""")
    assert child.returncode == 0, child.stderr


def test_substitutes_keep_the_answers_right():
    run_without(
        [name for name in NAMES if name not in MODE_NAMES[1:]],
        """
check(Case(layers=2, device=DEVICE), Choice())
check(Case(layers=2, dropout=0.5, layout="packed", device=DEVICE), LOOP)

from ostinato.compat import internals
for precision in ("tf32", "ieee"):
    torch.backends.cudnn.rnn.fp32_precision = precision
    assert internals.allows_tf32("rnn") == (precision == "tf32")
with torch.autocast("cpu"), internals.autocast_off():
    assert not torch.is_autocast_enabled("cpu")
zeros = torch._efficientzerotensor(2)
assert internals.lacks_memory(zeros) and not internals.lacks_memory(zeros.clone())

module, x = ostinato.GRU(3, 4), torch.randn(2, 2, 3)
with torch.autograd.forward_ad.dual_level(), torch.no_grad(), ostinato.algorithm("loop"):
    y = module(torch.autograd.forward_ad.make_dual(x, x))[0]
    assert torch.autograd.forward_ad.unpack_dual(y).tangent.any()
torch.testing.assert_close(torch.compile(module, backend="eager")(x), module(x))

with pytest.raises(ostinato.UnsupportedError, match="lacks .*_is_fwd_grad_enabled.* a cell of your own"):
    ostinato.Recurrent(ostinato.cells.light_gru, 3, 4)
""",
    )


def test_a_tracer_that_cannot_be_recognised_still_sees_the_call():
    run_without(
        MODE_NAMES,
        """
from torch.fx.experimental.proxy_tensor import make_fx
check(Case(layers=2, layout="both", device=DEVICE), Choice())
assert "ostinato.recurrence" in make_fx(ostinato.GRU(3, 4))(torch.randn(2, 2, 3)).code
""",
    )


def test_without_dispatch_modes_pytorchs_operator_still_runs():
    run_without(
        [DISPATCH_MODE],
        """
module, x = ostinato.GRU(3, 4), torch.randn(2, 2, 3)
with pytest.raises(ostinato.UnsupportedError, match="lacks .*TorchDispatchMode"):
    module(x, return_all_states=True)
torch.testing.assert_close(module(x), ostinato.restore(module)(x))
""",
    )


def test_the_command_prints_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"ostinato {ostinato.__version__}\n"
