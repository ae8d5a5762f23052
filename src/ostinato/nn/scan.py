"""`ostinato.Scan`."""

from typing import Any

from torch import Tensor, is_grad_enabled, nn

from ostinato.compat.dynamo import untraced
from ostinato.compat.internals import (
    dispatch_mode_count,
    is_exporting,
    is_jit_tracing,
    is_symbolic,
    is_transformed,
    tree_flatten,
)
from ostinato.engine.checks import Lengths
from ostinato.engine.explanation import Explanation, rebuilding
from ostinato.scan.arguments import Arguments, checked
from ostinato.scan.compiler import Compiler, Prepared
from ostinato.scan.empty_batches import run_eagerly, run_recorded
from ostinato.scan.exporting import run_exported
from ostinato.scan.looping import run_loop


class Scan(nn.Module):
    """Runs `step(x, state) -> (y, state)` over time, as a loop around it would.

    Inputs, outputs and states are tensors, or nested tuples, lists and dicts of them. Within a step the batch is the
    first axis. The step stays as it is, and keeps its parameters.
    """

    def __init__(self, step: nn.Module, *, batch_first: bool = False, reverse: bool = False) -> None:
        super().__init__()
        if not isinstance(step, nn.Module):
            raise TypeError(f"step must be a torch.nn.Module, got {type(step).__name__}")
        self.step, self.batch_first, self.reverse = step, batch_first, reverse
        self._compiler = Compiler()

    def forward(self, xs: Any, state: Any, *, lengths: Lengths = None, resets: Tensor | None = None) -> tuple[Any, Any]:
        """The outputs of all steps, and the final state.

        lengths: each sequence's number of steps. Past them its outputs are zero, and its state stays.
        resets: a mask over time and batch, true where the parts of the state that the step changes restart at zero.
        """
        if is_exporting():
            call = self._checked(xs, state, lengths, resets, has_values=False)
            return self._laid_out(*run_recorded(run_loop if isinstance(call.steps, int) else run_exported, call))
        return self._run_eagerly(xs, state, lengths, resets)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}=True" for name in ("batch_first", "reverse") if getattr(self, name))

    def _checked(self, xs: Any, state: Any, lengths: Any, resets: Any, has_values: bool = True) -> Arguments:
        return checked(self.step, xs, state, lengths, resets, bool(self.batch_first), bool(self.reverse), has_values)

    @untraced
    def _run_eagerly(self, xs: Any, state: Any, lengths: Lengths, resets: Tensor | None) -> tuple[Any, Any]:
        # None of these can see a launch.
        is_followed = is_transformed() or is_symbolic(None) or is_jit_tracing() or dispatch_mode_count() > 0
        call = self._checked(xs, state, lengths, resets, not is_followed)
        if is_followed:
            return self._laid_out(*run_recorded(run_loop, call))
        prepared = self._compiler.prepare(call)
        return self._laid_out(*(prepared.run() if isinstance(prepared, Prepared) else run_eagerly(run_loop, call)))

    def _explain(self, xs: Any, state: Any, lengths: Lengths = None, resets: Tensor | None = None) -> Explanation:
        call = self._checked(xs, state, lengths, resets)
        self._compiler.forget_obstacles()
        phase = "training" if is_grad_enabled() else "inference"
        title = (
            f"{type(self.step).__name__}, batch {call.batch}, {call.steps} steps, {phase} on {call.inputs[0].device}"
        )
        if not isinstance(prepared := self._compiler.prepare(call), Prepared):
            return Explanation("loop", str(prepared), title)
        algorithm, lines = prepared.describe()
        reason = prepared.program.core.reason + rebuilding(prepared.recomputed_spans())
        return Explanation(algorithm, reason, title, parts=tuple(lines))

    def _laid_out(self, ys: Any, state: Any) -> tuple[Any, Any]:
        if not self.batch_first:
            return ys, state
        leaves, layout = tree_flatten(ys)
        return layout.unflatten([y if y is None or y.dim() < 2 else y.transpose(0, 1) for y in leaves]), state
