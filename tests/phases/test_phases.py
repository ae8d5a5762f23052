"""The three phases without autograd."""

import doctest
from dataclasses import replace

import numpy as np
import pytest
import torch

import ostinato
from ostinato import phases
from ostinato.engine.choice import Choice
from ostinato.phases import Description, sizing
from ostinato.testing import reference
from ostinato.testing.accuracy import relative_error
from support.cases import Case, Trial, assert_identical
from support.phases import through_phases

ALGORITHMS = ["auto", *(pytest.param(name, marks=pytest.mark.interpreter) for name in ("persistent", "stepwise"))]
LSTM = Description("lstm", 3, 4, 2, bidirectional=True, dropout=0.4)
GRU = Description("gru", 3, 4)


def weights_of(description):
    torch.manual_seed(0)
    return {name: torch.randn(shape) / 2 for name, shape in description.weight_shapes.items()}


def trained(description=GRU):
    outputs = phases.forward(description, weights_of(description), torch.randn(5, 2, 3), training=True)
    return outputs, phases.backward_data(outputs.reserve, torch.randn_like(outputs.y))


def test_the_example_in_the_docstring_runs():
    assert doctest.testmod(phases, extraglobs={"torch": torch}) == (0, 5)


@pytest.mark.parametrize(
    "case",
    [
        Case(layers=2, bidirectional=True, dropout=0.3, layout="lengths", proj_size=5, cell_clip=(-0.4, 0.4)),
        Case("gru", batch_first=True, layout="lengths", bias="input", skip_input=True, input_size=16),
        Case("relu", initial_states=False, gradients="output", dtype=torch.float64),
        Case("tanh", trains=False, dtype=torch.bfloat16),
    ],
    ids=str,
)
def test_phases_give_what_autograd_gives(case):
    trial = Trial(case)
    results = through_phases(trial, Choice())
    assert_identical(results, trial.check(Choice()))
    assert not any(result.requires_grad for result in results.values())


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("layout", ["packed", "time_major", "batch_major"])
def test_layouts_with_empty_rows_padding_value_and_a_64_bit_seed(layout, name):
    lengths, seed = [3, 3, 1, 0] if layout == "packed" else [1, 0, 3, 2], 2**64 - 12345
    weights, live = weights_of(LSTM), torch.arange(3)[:, None] < torch.tensor(lengths)
    x, dy, cx, dhy = torch.randn(3, 4, 3), torch.randn(3, 4, 8), torch.randn(4, 4, 4), torch.randn(4, 4, 4)
    x[~live] = dy[~live] = torch.nan

    def arrange(grid):
        return {"packed": grid[live], "time_major": grid, "batch_major": grid.transpose(0, 1)}[layout]

    options = {"layout": layout, "lengths": lengths, "padding_value": -7, "training": True, "seed": seed}
    with ostinato.algorithm(name):
        outputs = phases.forward(LSTM, weights, arrange(x), cx=cx, **options)
    gradients = phases.backward_data(outputs.reserve, arrange(dy), dhy)
    assert outputs.explain().algorithm == name.replace("auto", "simd")
    arrays = {name: weight.numpy() for name, weight in weights.items()}
    given = {"cx": cx.numpy(), "dy": dy.numpy(), "dhy": dhy.numpy()}
    want = reference.run("lstm", arrays, x.numpy(), lengths=lengths, dropout=0.4, seed=seed, **given)
    pairs = [(outputs.hy, want.hy), (outputs.cy, want.cy), (gradients.dhx, want.dhx), (gradients.dcx, want.dcx)]
    for got, grid in ((outputs.y, want.y), (gradients.dx, want.dx)):
        pairs.append((got, arrange(torch.as_tensor(np.where(live[..., None], grid, -7)))))
    pairs += [(got, want.dweights[name]) for name, got in phases.backward_weights(gradients.workspace).items()]
    assert max(relative_error(*pair) for pair in pairs) < 1e-5


def test_dropout_acts_only_in_training_and_draws_a_seed_if_given_none():
    weights, x = weights_of(LSTM), torch.randn(5, 2, 3)
    inferred = phases.forward(LSTM, weights, x, seed=1)
    assert inferred.reserve is None
    assert torch.equal(inferred.y, phases.forward(replace(LSTM, dropout=0), weights, x, training=True).y)
    assert not torch.equal(*(phases.forward(LSTM, weights, x, training=True).y for _ in range(2)))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_backward_calls_may_be_repeated_in_any_order(name):
    with ostinato.algorithm(name):
        outputs = phases.forward(GRU, weights_of(GRU), torch.randn(3, 2, 3), training=True)
    dy = torch.randn_like(outputs.y)
    first = phases.backward_data(outputs.reserve, dy)
    want = phases.backward_weights(first.workspace)
    phases.backward_data(outputs.reserve, -dy)
    again = phases.backward_data(outputs.reserve, dy)
    assert torch.equal(first.dx, again.dx)
    assert_identical(phases.backward_weights(first.workspace), want)
    assert_identical(phases.backward_weights(again.workspace), want)


def test_weight_gradients_overwrite_or_accumulate():
    workspace = trained()[1].workspace
    want = phases.backward_weights(workspace)
    out = {name: torch.full(shape, torch.nan) for name, shape in GRU.weight_shapes.items()}
    phases.backward_weights(workspace, out)
    assert_identical(out, want)
    assert phases.backward_weights(workspace, out, accumulate=True)["bias_hh_l0"] is out["bias_hh_l0"]
    assert_identical(out, {name: 2 * gradient for name, gradient in want.items()})


def test_autocast_is_ignored_and_native_is_refused():
    with torch.autocast("cpu"):
        assert trained()[1].dx.dtype == torch.float32
    with ostinato.algorithm("native"), pytest.raises(ostinato.UnsupportedError, match="no separate phases"):
        trained()


def real_peak(call):
    """The most bytes that PyTorch's CPU allocator holds for a call."""
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()


@pytest.mark.parametrize(("steps", "slack"), [(8, 1.02), (40, 1.25)])
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_bytes_needed_match_what_the_loop_allocates(steps, slack):
    description = replace(LSTM, hidden_size=64)
    weights, x, dy = weights_of(description), torch.randn(steps, 32, 3), torch.randn(steps, 32, 128)
    h = torch.randn(4, 32, 64)

    def train():
        outputs = phases.forward(description, weights, x, h, h, training=True)
        gradients = phases.backward_data(outputs.reserve, dy, h, h)
        phases.backward_weights(gradients.workspace)

    calls = {True: train, False: lambda: phases.forward(description, weights, x, h, h)}
    for training, call in calls.items():
        real = real_peak(call)
        assert 0.98 * real <= phases.bytes_needed(description, steps, 32, training=training).peak <= slack * real


@pytest.mark.interpreter
def test_bytes_needed_of_a_terabyte_allocate_nothing():
    with ostinato.algorithm("stepwise"):
        needed = phases.bytes_needed(Description("tanh", 8, 2**16), 4, 2**20, training=True)
    # The record has each step's sum and entering state; the workspace has the sum's gradient.
    assert needed.reserve == 2 * 2**40
    assert needed.workspace == pytest.approx(2**40, rel=0.05)


@pytest.mark.parametrize("steps", [5, 50])
def test_bytes_needed_refuse_the_packed_lengths_that_forward_does(steps):
    """At 50 steps a padded batch stands in, which would take lengths in any order."""
    for lengths, message in (([2, steps], "never rise"), ([0, 0], "at least one step")):
        with pytest.raises(ValueError, match=message):
            phases.bytes_needed(GRU, steps, 2, layout="packed", lengths=lengths)


@pytest.mark.parametrize("training", [False, True])
def test_bytes_needed_of_a_deep_loop_follow_from_a_shallow_one(training, monkeypatch):
    def needed(layers):
        return phases.bytes_needed(Description("tanh", 3, 4, layers, dropout=0.5), 2, 2, training=training)

    assert needed(10**9).peak > 10**9
    extended = needed(7)
    monkeypatch.setattr(sizing, "LOOP_LAYERS", 7)
    assert extended == needed(7)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@ostinato.algorithm("loop")
def test_bytes_needed_of_the_loop_allocate_nothing_for_each_step():
    options = {"layout": "packed", "lengths": [10**7, 1]}
    assert real_peak(lambda: phases.bytes_needed(Description("tanh", 1, 1), 10**7, 2, **options)) < 10**4


def test_numpy_integers_serve_as_integers():
    description = replace(LSTM, input_size=np.int8(3), num_layers=np.int64(2), proj_size=np.int32(0))
    assert repr(description) == repr(LSTM)
    assert phases.bytes_needed(GRU, np.int8(2), np.int8(100)) == phases.bytes_needed(GRU, 2, 100)
    weights, x = weights_of(LSTM), torch.randn(2, 2, 3)
    seeds = 2**64 - 1, np.uint64(2**64 - 1)
    assert torch.equal(*(phases.forward(LSTM, weights, x, training=True, seed=seed).y for seed in seeds))


def test_bytes_needed_refuse_a_module():
    with pytest.raises(TypeError, match="must be a Description, got GRU"):
        phases.bytes_needed(ostinato.GRU(4, 4), 2, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cell": "LSTM"}, "cell must be one of"),
        ({"hidden_size": 0}, "hidden_size must be an integer of at least 1, got 0"),
        ({"num_layers": -1}, "num_layers must be"),
        ({"input_size": 2.5}, "input_size must be"),
        ({"bidirectional": 2}, "bidirectional must be"),
        ({"bias": "both"}, "bias must be"),
        ({"dropout": 1.5}, "dropout must be"),
        ({"dropout": float("nan")}, "dropout must be"),
        ({"proj_size": 2}, "proj_size=2 needs an LSTM"),
        ({"skip_input": True}, "skip_input needs input_size equal to hidden_size"),
        ({"cell_clip": [-1, 1]}, "cell_clip needs an LSTM"),
    ],
)
def test_bad_descriptions(changes, message):
    with pytest.raises(ValueError, match=message):
        replace(GRU, **changes)


PACKED = {"layout": "packed", "x": torch.zeros(5, 3)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": None}, "input must be a tensor"),
        ({"x": torch.zeros(5, 2, 4)}, "Expected 3, got 4"),
        ({"x": torch.zeros(0, 2, 3)}, "at least one step and one sequence"),
        ({"x": torch.zeros(5, 0, 3)}, "at least one step and one sequence"),
        ({"x": torch.zeros(5, 2, 3).half()}, "weight_ih_l0 has dtype torch.float32, but input has torch.float16"),
        ({"x": torch.zeros(5, 2, 3).int()}, "input has dtype torch.int32"),
        ({"weights": None}, "weights must map"),
        ({"weights": {"w": None}}, r"missing \['weight_ih_l0'.*unexpected \['w'\]"),
        ({"weights": weights_of(GRU) | {"bias_ih_l0": None}}, "bias_ih_l0 must be a tensor"),
        ({"weights": weights_of(GRU) | {"bias_ih_l0": torch.zeros(4)}}, r"bias_ih_l0 must have shape \[12\]"),
        ({"hx": torch.zeros(2, 4)}, r"hx must have shape \[1, 2, 4\]"),
        ({"hx": torch.zeros(1, 2, 4).double()}, "hx has dtype"),
        ({"cx": torch.zeros(1, 2, 4)}, "only an LSTM has a cell state"),
        ({"layout": 2}, "layout must be one of"),
        ({"lengths": [5]}, r"lengths must have shape \[2\]"),
        ({"lengths": [5, -1]}, "got -1"),
        ({"lengths": [6, 1]}, "got 6"),
        (PACKED, "packed input needs lengths"),
        (PACKED | {"lengths": [2, 3]}, "must never rise"),
        (PACKED | {"lengths": [3, 1]}, "lengths sum to 4, but the packed input has 5 rows"),
        ({"padding_value": None}, "padding_value must be a number"),
        ({"padding_value": 1e60}, "padding_value 1e.60 is out of the range"),
        ({"seed": 2**64}, "seed must be"),
    ],
)
def test_bad_forward_calls(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        phases.forward(GRU, **{"weights": weights_of(GRU), "x": torch.zeros(5, 2, 3)} | changes)


def test_bad_backward_calls():
    outputs, gradients = trained()
    reserve, y, workspace = outputs.reserve, outputs.y, gradients.workspace
    mistakes = {
        r"forward\(..., training=True\)": lambda: phases.backward_data(None, y),
        "dy must be a tensor": lambda: phases.backward_data(reserve, None),
        r"dy must have shape \[5, 2, 4\]": lambda: phases.backward_data(reserve, y[:, :1]),
        "dhy must have shape": lambda: phases.backward_data(reserve, y, y),
        "dcy was given": lambda: phases.backward_data(reserve, y, dcy=outputs.hy),
        "workspace must come from backward_data": lambda: phases.backward_weights(reserve),
        "accumulate=True needs out": lambda: phases.backward_weights(workspace, accumulate=True),
        "out does not fit": lambda: phases.backward_weights(workspace, {}),
        "must have shape": lambda: phases.backward_weights(workspace, weights_of(replace(GRU, input_size=1))),
    }
    for message, call in mistakes.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
