"""Steps that keep things in attributes, write in place, or are otherwise not written as the examples are."""

import copy
import io
from array import array
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import ostinato
from steps import unrolled
from support.scans import Inline, Tanh, masks, outcome, reference


def tensors():
    torch.manual_seed(0)
    return [torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in ((4, 3, 6), (3, 6))]


def assert_equals_loop(step, xs, h):
    twin = copy.deepcopy(step)
    want = outcome(lambda *own: unrolled(twin, *own), twin, xs, h)
    torch.testing.assert_close(outcome(ostinato.Scan(step), step, xs, h), want)


def starts_lazily(self, x, h):
    self.kept = x if self.kept is None else self.kept / 2 + x
    return h, (h + self.kept).tanh()


def delays(self, x, h):
    y, self.kept = self.kept, x
    return y, (h + x).tanh()


@pytest.mark.parametrize(("function", "kept"), [(starts_lazily, None), (delays, torch.zeros(3, 6).double())])
def test_a_step_reads_what_the_one_before_left_in_an_attribute(function, kept):
    assert_equals_loop(Inline(function, kept=kept), *tensors())


def test_a_mask_that_the_first_step_draws_serves_all_steps():
    def locked_dropout(self, x, h):
        if self.mask is None:
            self.mask = torch.empty_like(x).bernoulli_(0.5)
        return x * self.mask, h + x

    scan, (xs, h) = ostinato.Scan(Inline(locked_dropout)), tensors()
    for _ in range(12):
        scan.step.mask = None
        torch.testing.assert_close(scan(xs, h)[0], xs * scan.step.mask)
    with ostinato.algorithm("simd"):  # once it is there
        torch.testing.assert_close(scan(xs, h)[0], xs * scan.step.mask)


def test_a_cached_parametrization_keeps_its_values():
    class Skew(nn.Module):
        def forward(self, weight):
            return weight - weight.T + torch.eye(6)

    step = Inline(lambda self, x, h: (h, (self.linear(h) + x).tanh()), linear=nn.Linear(6, 6).double())
    parametrize.register_parametrization(step.linear, "weight", Skew())
    scan, arguments, weight = ostinato.Scan(step), tensors(), step.linear.weight
    want = outcome(scan, step, *arguments)
    with parametrize.cached():
        scan(*arguments)
        torch.testing.assert_close(step.linear.weight, weight)
        torch.testing.assert_close(outcome(scan, step, *arguments), want)


@pytest.mark.parametrize("options", [{"resets": torch.ones(4, 3, dtype=torch.bool)}, {"lengths": [4, 2, 1]}])
@pytest.mark.parametrize(
    ("function", "state"),
    [
        (lambda self, x, h: (x, x if h is None else h + x), None),
        (lambda self, x, count: (x * count, count + 1), 0),
        (lambda self, x, state: (x, vars(state).update(h=state.h + x) or state), SimpleNamespace(h=0)),
    ],
)
def test_a_state_that_masks_cannot_reach_is_refused(function, state, options):
    with pytest.raises(ValueError, match="must be a tensor from the start"):
        ostinato.Scan(Inline(function))(tensors()[0], state, **options)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["lengths", "resets"])
def test_masks_hold_for_a_state_that_is_written_in_place(name, mode):
    step = Inline(lambda self, x, state: (2 * state[0].add_(x * state[1]), state))
    twin = Inline(lambda self, x, state: (2 * (h := state[0] + x * state[1]), (h, state[1])))
    (xs, h), options = tensors(), {name: masks(4, 3)[name]}
    with mode():
        gain = h + 1
        got = ostinato.Scan(step)(xs, (h.clone(), gain), **options)
        torch.testing.assert_close(got, reference(twin, xs, (h, gain), **options))
    assert got[1][1] is gain


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_a_lazy_module_is_initialised_under_resets():
    layers = nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d()).double()
    scan = ostinato.Scan(Inline(lambda self, x, h: (h, self.layers(h) + x), layers=layers))
    scan(*tensors(), resets=masks(4, 3)["resets"])
    assert (layers[0].in_features, layers[1].num_features) == (6, 6)


def test_each_output_has_its_own_memory():
    def function(self, x, h):
        self.last = h = (x + h).tanh()
        return (h, h, h.view(3, 2, 3)), h

    with torch.no_grad(), ostinato.algorithm("simd"):
        ys, h = ostinato.Scan(step := Inline(function))(*tensors())
    assert len({own.untyped_storage().data_ptr() for own in (*ys, h, step.last)}) == 5


def test_large_integers_in_an_output_are_exact():
    step = Inline(lambda self, ids, h: (torch.where(h > 0, ids, -1), h.tanh()))
    assert_equals_loop(step, torch.randint(2**24, 2**40, (4, 3, 6)), tensors()[1].float())


def test_operations_that_differ_over_all_steps_at_once():
    xs, h = tensors()
    assert_equals_loop(Inline(lambda self, x, h: (h.masked_fill(x > 0, h.mean()), (h + x).tanh())), xs, h)
    table = nn.Embedding(3, 6, scale_grad_by_freq=True).double()
    step = Inline(lambda self, x, h: (h, (h + self.table(x)).tanh()), table=table)
    assert_equals_loop(step, torch.randint(3, (4, 3)), h)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


@pytest.mark.parametrize("first", [Sine, Tanh])
@pytest.mark.parametrize("has_product", [False, True])
def test_second_derivatives_pass_through_a_functions_backward(first, has_product):
    def function(self, x, h):
        h = Tanh.apply(first.apply(self.linear(h) + first.apply(x).cumsum(-1)))
        return first.apply(h.cumsum(-1)), h

    def slopes(run):
        return lambda *own: torch.autograd.grad(run(*own)[0].square().sum(), own, create_graph=True)

    step, arguments = Inline(function, linear=nn.Linear(6, 6).double() if has_product else nn.Identity()), tensors()
    with ostinato.algorithm("simd"):
        got = outcome(slopes(ostinato.Scan(step)), step, *arguments)
    torch.testing.assert_close(got, outcome(slopes(lambda *own: unrolled(step, *own)), step, *arguments))


ROUNDINGS = {
    "half": lambda own: own.half().float(),
    "bfloat16": lambda own: own.to(torch.bfloat16).float(),
    "float8": lambda own: own.to(torch.float8_e4m3fn).float(),
    "copy": lambda own: torch.zeros_like(own, dtype=torch.half).copy_(own).float(),
}


@pytest.mark.parametrize("place", ["cycle", "input", "output"])
@pytest.mark.parametrize("name", ROUNDINGS)
def test_a_narrowing_cast_rounds(name, place):
    def function(self, x, h):
        at = {place: ROUNDINGS[name]}.get
        h = at("cycle", torch.clone)(h / 2 + at("input", torch.clone)(x))
        return at("output", torch.clone)(h), h

    step, arguments = Inline(function), [own.float() for own in tensors()]
    assert_equals_loop(step, *arguments)
    assert (ostinato.explain(ostinato.Scan(step), *arguments).algorithm == "loop") == (place == "cycle")


def test_only_casts_of_the_step_below_its_states_precision_are_obstacles():
    def algorithm(function, dtype):
        step = Inline(lambda self, x, h: (h, function(self.linear(h) + x)), linear=nn.Linear(6, 6).to(dtype))
        return ostinato.explain(ostinato.Scan(step), *(own.to(dtype) for own in tensors())).algorithm

    assert algorithm(lambda own: own.float().tanh().to(own.dtype), torch.bfloat16) == "simd"
    assert algorithm(lambda own: own.bfloat16().half(), torch.half) == "loop"
    assert algorithm(lambda own: own.float().double(), torch.double) == "loop"
    with torch.autocast("cpu", torch.bfloat16):
        assert algorithm(torch.tanh, torch.float32) == "simd"
        assert algorithm(ROUNDINGS["bfloat16"], torch.float32) == "loop"


@dataclass(slots=True)
class Slotted:
    count: int = 0

    def __getitem__(self, index):
        return self.count

    def __setitem__(self, index, count):
        self.count = count


COUNTERS = {
    "numpy": lambda: numpy.zeros(1),
    "strided": lambda: numpy.zeros(4)[::2],
    "array": lambda: array("d", [0]),
    "bytearray": lambda: bytearray(1),
    "deque": lambda: deque([0]),
    "slots": Slotted,
}


def counts(self, x, h):
    self.counter[0] += self.stride
    return h, h + x if self.counter[0] < 4 else h - x


@pytest.mark.parametrize("when", ["at once", "after tracing", "with resets"])
@pytest.mark.parametrize("name", COUNTERS)
def test_state_in_an_array_or_another_object_changes_at_every_step(name, when):
    (xs, h), (step, twin) = tensors(), (Inline(counts, counter=COUNTERS[name](), stride=1) for _ in range(2))
    scan, resets = ostinato.Scan(step), torch.zeros(4, 3, dtype=torch.bool) if when == "with resets" else None
    if when == "after tracing":
        step.stride = 0
        assert ostinato.explain(scan, xs, h).algorithm == "simd"
        step.stride = 1
    torch.testing.assert_close(scan(xs, h, resets=resets), unrolled(twin, xs, h))
    assert step.counter[0] == 4


def test_an_array_that_is_too_large_to_copy_may_hold_state():
    assert_equals_loop(Inline(counts, counter=numpy.zeros(2**20 + 1), stride=1), *tensors())


def reads_a_stream(self, x, h):
    return h, h + x * self.holder.stream.read(1)[0]


def counts_in_a_holder(self, x, h):
    return counts(self.holder, x, h)


@pytest.mark.parametrize("function", [reads_a_stream, counts_in_a_holder])
def test_state_that_cannot_be_taken_back_is_left_to_the_loop_if_the_step_names_it(function):
    holder = SimpleNamespace(stream=io.BytesIO(bytes(range(9))), counter=numpy.zeros(2**20 + 1), stride=1)
    assert_equals_loop(Inline(function, holder=holder), *tensors())
    unrelated = Inline(lambda self, x, h: (h, h + x * self.holder.stride), holder=holder)
    assert ostinato.explain(ostinato.Scan(unrelated), *tensors()).algorithm == "simd"


def test_a_stream_or_a_large_array_beside_what_the_step_reads_is_no_obstacle():
    options = {"gain": 2, "file": io.StringIO(), "train": SimpleNamespace(values=numpy.zeros(2**20 + 1))}
    step = Inline(lambda self, x, h: (h, h + x.max(1, True).values * self.options["gain"]), options=options)
    assert ostinato.explain(ostinato.Scan(step), *tensors()).algorithm == "simd"


@pytest.mark.parametrize("switch", ["attribute", "closure"])
def test_a_distant_counter_that_is_switched_on_after_tracing_counts_every_step(switch):
    def function(self, x, h):
        if self.counts or options.counts:
            self.counters[90].count += 1
        return h, h + x

    options = SimpleNamespace(counts=False)
    scan = ostinato.Scan(step := Inline(function, counts=False, counters={key: Slotted() for key in range(100)}))
    assert [ostinato.explain(scan, *tensors()).algorithm for _ in range(3)] == ["simd"] * 3
    (step if switch == "attribute" else options).counts = True
    scan(*tensors())
    assert step.counters[90].count == 4


@pytest.mark.parametrize("earlier", [0, 1000])
@pytest.mark.parametrize("how", ["flag", "new list", "callback"])
def test_a_log_that_is_switched_on_after_tracing_gets_every_step(how, earlier):
    def function(self, x, h):
        h = (h + x).tanh()
        if self.logs:
            log.append(h)
        if self.callback:
            self.callback(h)
        return h, h

    log, scan = [None] * earlier, ostinato.Scan(Inline(function, logs=False, callback=None))
    assert ostinato.explain(scan, *tensors()).algorithm == "simd"
    log = log if how == "flag" else log.copy()
    vars(scan.step).update({"callback": lambda h: log.append(h)} if how == "callback" else {"logs": True})
    ys, _ = scan(*tensors())
    torch.testing.assert_close(torch.stack(log[earlier:]), ys)


def seeds(self, x, h):
    if self.seeds:
        torch.manual_seed(0)
    return (noise := torch.randn_like(x)), h + noise


def seeds_the_next(self, x, h):
    noise = torch.randn_like(x)
    torch.manual_seed(0)
    return noise, h + noise


@pytest.mark.parametrize("function", [seeds, seeds_the_next])
def test_a_seed_within_a_step_repeats_the_noise(function):
    step, arguments, results = Inline(function, seeds=True), tensors(), []
    for run in (ostinato.Scan(step), lambda *own: unrolled(step, *own)):
        torch.manual_seed(0)
        results.append(run(*arguments))
    torch.testing.assert_close(*results)


def test_a_seed_that_is_switched_on_after_tracing():
    scan = ostinato.Scan(Inline(seeds, seeds=False))
    assert ostinato.explain(scan, *tensors()).algorithm == "simd"
    scan.step.seeds = True
    torch.testing.assert_close(scan(*tensors()), unrolled(scan.step, *tensors()))


@pytest.mark.parametrize("asks", [lambda x, h: x.requires_grad, lambda x, h: h.requires_grad])
def test_requires_grad_is_that_of_the_loop(asks):
    step = Inline(lambda self, x, h: (h, self.linear(h) + x * (1 + asks(x, h))), linear=nn.Linear(6, 6).double())
    assert_equals_loop(step, *(own.detach() for own in tensors()))


def test_a_hook_keeps_nothing_of_the_trial_step_for_resets():
    step, seen = Inline(lambda self, x, h: (self.linear(h + x),) * 2, linear=nn.Linear(6, 6).double()), []
    step.linear.register_forward_hook(lambda module, arguments, result: seen.append(result))
    ys, _ = ostinato.Scan(step)(*tensors(), resets=masks(4, 3)["resets"])
    torch.testing.assert_close(torch.stack(seen), ys)
