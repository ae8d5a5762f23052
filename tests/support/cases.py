"""One call of a module, compared with the oracle in every output and gradient."""

import math
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from unittest import mock

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import ostinato
from ostinato.backends.masks import Dropout
from ostinato.engine import native
from ostinato.engine.choice import Choice, chosen
from ostinato.testing import reference
from ostinato.testing.accuracy import error_limit, is_accurate, relative_error

CELLS = ("lstm", "gru", "tanh", "relu")
LAYOUTS = ("dense", "lengths", "resets", "both", "packed", "unbatched")
GRADIENTS = ("all", "output", "states")
PRECISIONS = {
    "exact": {"dtype": torch.float32, "tf32": False},
    "tf32": {"dtype": torch.float32, "tf32": True},
    "float16": {"dtype": torch.float16},
    "bfloat16": {"dtype": torch.bfloat16},
    "float64": {"dtype": torch.float64},
}
LOOP, NATIVE = Choice("loop"), Choice("native")
# A baseline shares code with what it judges, so one that is this many times over the limit is itself wrong.
CREDIBLE_BASELINE = 10


class InaccurateError(AssertionError):
    def __init__(self, report, names=()):
        super().__init__(report)
        self.names = names


@dataclass(frozen=True)
class Case:
    cell: str = "lstm"
    dtype: torch.dtype = torch.float32
    tf32: bool = False
    input_size: int = 8
    hidden_size: int = 16
    batch: int = 3
    steps: int = 5
    layers: int = 1
    bidirectional: bool = False
    bias: bool | str = True
    skip_input: bool = False
    cell_clip: tuple[float, float] | None = None
    clamp_nan: bool = False
    batch_first: bool = False
    proj_size: int = 0
    dropout: float = 0.0
    layout: str = "dense"
    lengths: tuple[int, ...] | None = None  # for a layout that has them; random if not given
    initial_states: bool = True
    gradients: str = "all"  # which results get one: any of GRADIENTS, or "last step" of the output
    trains: bool = True
    value_scale: float = 1.0  # of the input and the initial states
    gradient_scale: float = 1.0
    device: str = "cpu"
    seed: int = 0

    def __str__(self):
        changed = [field.name for field in fields(self)[1:] if getattr(self, field.name) != field.default]
        return ",".join([self.cell, *(f"{name}={getattr(self, name)}" for name in changed)]).replace("torch.", "")


def native_with_our_masks(call, x, *tensors):
    """PyTorch's operator a layer at a time, so that a call with dropout can be compared."""
    return native._run(call.seeded(Dropout.draw_seed(x.device) if call.is_random else None), None, x, *tensors)


def build_module(case, library=ostinato):
    sizes = (case.input_size, case.hidden_size, case.layers)
    options = {name: getattr(case, name) for name in ("bias", "batch_first", "dropout", "bidirectional")}
    options |= {name: value for name in ("skip_input", "cell_clip", "clamp_nan") if (value := getattr(case, name))}
    if case.cell == "lstm":
        module = library.LSTM(*sizes, proj_size=case.proj_size, **options)
    elif case.cell == "gru":
        module = library.GRU(*sizes, **options)
    else:
        module = library.RNN(*sizes, nonlinearity=case.cell, **options)
    return module.to(case.device, case.dtype)


def as_tuple(states):
    return states if isinstance(states, tuple) else (states,)


@contextmanager
def rnn_tf32(allowed):
    switch = torch.backends.cudnn.rnn
    before, switch.fp32_precision = switch.fp32_precision, "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        switch.fp32_precision = before


def assert_identical(got, want):
    assert got.keys() == want.keys()
    assert [name for name in want if not torch.equal(got[name], want[name])] == []


class Trial:
    """A case's module and tensors. These are [steps, batch, width], as the oracle takes them, until `bind`."""

    def __init__(self, case):
        self.case = case = replace(case, batch=1) if case.layout == "unbatched" else case
        torch.manual_seed(case.seed)
        self.module = build_module(case)
        directions, steps, batch = 1 + case.bidirectional, case.steps, case.batch
        widths = [case.proj_size or case.hidden_size] + [case.hidden_size] * (case.cell == "lstm")
        state_shapes = [(case.layers * directions, batch, width) for width in widths]

        def draw(shape, scale):
            return (torch.randn(shape) * scale).to(case.device, case.dtype)

        self.x = draw((steps, batch, case.input_size), case.value_scale)
        self.initial = [draw(shape, case.value_scale) for shape in state_shapes if case.initial_states]
        self.dy = draw((steps, batch, directions * widths[0]), case.gradient_scale)
        self.final_gradients = [draw(shape, case.gradient_scale) for shape in state_shapes]
        if case.gradients == "last step":
            self.dy[:-1] = 0
        has_many_sums = self.dy.numel() * case.layers > 200_000  # even in float32, one in a few million changes sign
        if case.cell == "relu" and (case.tf32 or case.dtype.itemsize == 2 or has_many_sums):
            self._avoid_the_kink()
        self.lengths = self._draw_lengths() if case.layout in ("lengths", "both", "packed") else None
        self.resets = (torch.rand(steps, batch) < 0.25).to(case.device) if case.layout in ("resets", "both") else None
        if self.lengths is not None:
            padding = (torch.arange(steps)[:, None] >= self.lengths).to(case.device)
            self.x[padding] = self.dy[padding] = torch.nan
        self.bind()

    def _draw_lengths(self):
        case, shortest = self.case, int(self.case.layout == "packed")
        if case.lengths is not None:
            return torch.tensor(case.lengths)
        lengths = torch.randint(shortest, case.steps + 1, (case.batch,))
        lengths[0] = shortest
        lengths[case.batch // 2] = case.steps
        return lengths

    @torch.no_grad()
    def _avoid_the_kink(self):
        """Give all terms of a unit's sum one sign. A sum that rounds across zero flips a whole slope, by luck."""
        signs = torch.where(torch.rand(self.case.hidden_size) < 0.6, 1, -1).to(self.x)
        for weight in self.module.parameters():
            weight.abs_().mul_(signs if weight.dim() == 1 else signs[:, None] * 2 / math.sqrt(self.case.hidden_size))
        for tensor in (self.x, *self.initial):
            tensor.abs_()

    def _lay_out(self, steps):
        if self.case.layout == "packed":
            return pack_padded_sequence(steps, self.lengths, enforce_sorted=False).data
        if self.case.layout == "unbatched":
            return steps[:, 0].clone()
        return (steps.transpose(0, 1) if self.case.batch_first else steps).clone(memory_format=torch.contiguous_format)

    def _lay_out_state(self, state):
        return (state[:, 0] if self.case.layout == "unbatched" else state).clone()

    def bind(self):
        """Make the call's arguments from the tensors. Call it again after changing one."""
        case = self.case
        x = self._lay_out(self.x).requires_grad_()
        initial = [self._lay_out_state(state).requires_grad_() for state in self.initial]
        self.leaves = {"dx": x, **dict(zip(("dhx", "dcx"), initial, strict=False))}
        self.leaves |= {f"d{name}": weight for name, weight in self.module.named_parameters()}
        self.options = {} if self.resets is None else {"resets": self._lay_out(self.resets)}
        if case.layout == "packed":
            x = PackedSequence(x, *pack_padded_sequence(self.x, self.lengths, enforce_sorted=False)[1:])
        elif self.lengths is not None:
            self.options["lengths"] = self.lengths.to(case.device)
        self.arguments = x, tuple(initial) if len(initial) > 1 else next(iter(initial), None)
        self.cotangents = {} if case.gradients == "states" else {"y": self._lay_out(self.dy)}
        if case.gradients in ("all", "states"):
            self.cotangents |= zip(("hy", "cy"), map(self._lay_out_state, self.final_gradients), strict=False)

    @contextmanager
    def settings(self, choice):
        with chosen(choice), rnn_tf32(self.case.tf32), torch.set_grad_enabled(self.case.trains):
            yield

    def forward(self):
        y, final = self.module(*self.arguments, **self.options)
        y = y.data if isinstance(y, PackedSequence) else y
        return dict(zip(("y", "hy", "cy"), (y, *as_tuple(final)), strict=False))

    def backward(self, outputs, **options):
        roots, cotangents = [outputs[name] for name in self.cotangents], list(self.cotangents.values())
        gradients = torch.autograd.grad(roots, list(self.leaves.values()), cotangents, **options)
        return dict(zip(self.leaves, gradients, strict=True))

    def call(self):
        """Every result by name, under the settings and the seed of the moment."""
        outputs = self.forward()
        gradients = self.backward(outputs) if self.case.trains else {}
        return {name: tensor.detach() for name, tensor in (outputs | gradients).items()}

    def run(self, choice):
        torch.manual_seed(self.case.seed)
        with self.settings(choice):
            return self.call()

    def explain(self, choice):
        with self.settings(choice):
            return ostinato.explain(self.module, *self.arguments, **self.options)

    def expected(self):
        case = self.case

        def array(tensor):
            return None if tensor is None else tensor.detach().double().cpu().numpy()

        given = dict(zip(("y", "hy", "cy"), (self.dy, *self.final_gradients), strict=False))
        torch.manual_seed(case.seed)
        result = reference.run(
            case.cell,
            {name: array(weight) for name, weight in self.module.named_parameters()},
            *map(array, (self.x, *self.initial)),
            lengths=None if self.lengths is None else self.lengths.numpy(),
            resets=array(self.resets),
            cell_clip=case.cell_clip,
            clamp_nan=case.clamp_nan,
            dropout=case.dropout if self.module.training else 0.0,
            seed=int(Dropout.draw_seed(self.x.device)),
            **{f"d{name}": array(given[name]) for name in self.cotangents if case.trains},
        )
        expected = {f"d{name}": torch.as_tensor(gradient) for name, gradient in result.dweights.items()}
        for name in ("y", "hy", "cy", "dx", "dhx", "dcx"):
            if (value := getattr(result, name)) is not None:
                expected[name] = (self._lay_out if name in ("y", "dx") else self._lay_out_state)(torch.as_tensor(value))
        return expected

    def errors(self, results):
        expected = self.expected()
        return {name: relative_error(result, expected[name]) for name, result in results.items()}

    def _plain(self):
        return replace(self.case, bias=bool(self.case.bias), skip_input=False, cell_clip=None, clamp_nan=False)

    def baseline(self, choice):
        """The results of PyTorch's operator, or of the loop where that cannot express the call. None for the loop."""
        if not self.options and self.case == self._plain():
            with mock.patch("ostinato.engine.run.run_native", native_with_our_masks):
                return self.run(NATIVE)
        return None if choice == LOOP else self.run(LOOP)

    def _baseline_errors(self, choice):
        if results := self.baseline(choice):
            return self.errors(results)
        # The loop cannot be its own baseline, so it is held to PyTorch's operator on the nearest call.
        return Trial(replace(self._plain(), layout="dense", dropout=0.0))._baseline_errors(choice)

    def verify(self, results, choice):
        """Hold results to the accuracy rule."""
        case, errors = self.case, self.errors(results)
        assert {result.dtype for result in results.values()} == {case.dtype}
        limit = error_limit(case.dtype, tf32=case.tf32)
        if max(errors.values()) < limit:
            return
        baseline, lines, failed = self._baseline_errors(choice), [], []
        for name, error in errors.items():
            excuse = baseline[name] if baseline[name] < CREDIBLE_BASELINE * limit else math.inf
            accurate = is_accurate(error, excuse, case.dtype, tf32=case.tf32)
            failed += [] if accurate else [name]
            lines.append(f"  {name:24} {error:.1e}  baseline {baseline[name]:.1e}{'' if accurate else '  <- wrong'}")
        if failed:
            raise InaccurateError("\n".join([f"{case}, limit {limit:.0e}", *lines, str(self.explain(choice))]), failed)

    def check(self, choice):
        results = self.run(choice)
        self.verify(results, choice)
        return results


def check(case, choice):
    return Trial(case).check(choice)
