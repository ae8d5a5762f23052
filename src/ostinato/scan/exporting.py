"""A step as the body of a loop in an exported graph, which then takes any length."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ostinato.compat.internals import graph_recording_off, tensors_in, version_of
from ostinato.errors import UnsupportedError
from ostinato.integrations.time_loop import Tensors, over_time
from ostinato.scan.arguments import Arguments, zeroed
from ostinato.scan.effects import Snapshot, Watched
from ostinato.scan.graph import Obstacle, mapped
from ostinato.scan.looping import changed_states, masked_step
from ostinato.scan.nesting import leaves_in
from ostinato.scan.script import Follower
from ostinato.scan.tracing import Run, require_same_form, run_once, with_blanks

FROM_DATA = (torch.tensor, torch.as_tensor, Tensor.new_tensor)


class _Watcher(Follower):
    """Lets every call run, to learn which tensors come from outside the step."""

    def __init__(self, given: list[Tensor]) -> None:
        super().__init__(given)
        self.versions: dict[Tensor, int | None] = {}

    def described(self, value: Any) -> None:
        mapped(value, super().described, Tensor)  # a symbolic size has no description

    def follow(self, call: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.versions |= {own: version_of(own) for own in self.outside[len(self.versions) :]}
        for tensor in tensors_in(result := func(*args, **kwargs))[0]:
            self.adopt(tensor)
        return result


class _Substitution(TorchFunctionMode):
    """The body of a loop may read only its arguments."""

    def __init__(self, originals: Tensors, substitutes: Tensors) -> None:
        super().__init__()
        self.substitutes = dict(zip(originals, substitutes, strict=True))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = mapped((tuple(args), kwargs or {}), lambda own: self.substitutes.get(own, own), Tensor)
        if func in FROM_DATA and isinstance(data := args[-1] if args else None, int | float | list | tuple):
            with graph_recording_off():
                like = func(*args, **kwargs)
            return _filled(data, like)
        return func(*args, **kwargs)


def _filled(data: Any, like: Tensor) -> Tensor:
    """Without a constant tensor, which PyTorch cannot decompose within a loop."""
    if isinstance(data, list | tuple):
        return torch.stack([_filled(own, like) for own in data])
    return torch.full((), data, dtype=like.dtype, device=like.device)


def run_exported(call: Arguments) -> tuple[Any, Any]:
    """As `run_loop`."""
    try:
        trial, changes, outside = _tried(call)
    except Obstacle as obstacle:
        raise UnsupportedError(
            f"a dynamic length needs a step that can be a loop's body; export a fixed length instead: {obstacle}"
        ) from None
    subject, layout, active = call.subject, call.subject.state_layout, call.active
    changing = [own for own, is_changed in zip(call.states, changes, strict=True) if is_changed]
    carried = [own for own, is_changed in zip(call.states, changes, strict=True) if not is_changed]

    def merged(changing: Tensors, carried: Tensors) -> list[Tensor]:
        sources = iter(carried), iter(changing)
        return [next(sources[is_changed]) for is_changed in changes]

    def body(states: Tensors, given: Any, fixed: Any) -> tuple[Tensors, Tensors]:
        (x, *masks), snapshot = given, Snapshot(subject.modules, Watched([], set(), []))
        state = layout.unflatten(merged([own.clone() for own in states], fixed[0]))
        with _Substitution(outside, fixed[1]):
            y, state = masked_step(subject, changes, subject.input_layout.unflatten(x), state, *masks)
            new = [own.clone() for own, is_changed in zip(leaves_in(layout, state), changes, strict=True) if is_changed]  # type: ignore[arg-type]
            outputs = [torch.atleast_2d(own) for own in tensors_in(y)[0]]
        snapshot.restore()
        return new, outputs

    tensors, with_tensors = tensors_in(
        (changing, (call.filled_inputs(active), active, call.restarts), (carried, outside))
    )
    if torch.onnx.is_in_onnx_export():  # which would differentiate the loop
        tensors = [own.detach() for own in tensors]
    changing, by_step, fixed = with_tensors(tensors)
    finals, ys = over_time(body, changing, by_step, fixed, call.reverse, unroll=False)
    ys = [y.reshape(call.steps, *own.shape) for y, own in zip(ys, trial.outputs, strict=True)]
    ys = ys if active is None else [zeroed(y, active) for y in ys]
    state = subject._replace(nesting=trial.nesting).state_of(merged(finals, carried))
    return trial.output_layout.unflatten(with_blanks(ys, trial.blanks)), state


def _tried(call: Arguments) -> tuple[Run, list[bool], list[Tensor]]:
    """One step that the graph does not get, which states it changes, and the tensors that it reads from outside."""
    if not all(isinstance(own, Tensor) for own in call.states):
        raise Obstacle("the state is not made of tensors")
    with graph_recording_off(), torch.no_grad():
        states = [own.clone() for own in call.states]
        trial = run_once(call.subject, watcher := _Watcher([*(own[0] for own in call.inputs), *states]))
    if any(version_of(own) != before for own, before in watcher.versions.items()):
        raise Obstacle("the step writes to a tensor from outside")
    for old, new in zip(states, trial.states, strict=True):
        require_same_form(old, new)
    if not any(changes := changed_states(states, trial.states)):
        raise Obstacle("the step changes no state")
    return trial, changes, watcher.outside
