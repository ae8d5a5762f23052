"""The fuzzer's seeded generator.

Compiling costs far more than running, so it draws in two stages: a `Configuration` holds all that selects a
kernel, and each of its `Sample`s varies the rest.
"""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ostinato.backends.problem import FEW_STEPS, Problem
from ostinato.testing.reference import GATES
from support.cases import LAYOUTS, PRECISIONS, Case
from support.design import KERNEL_PRECISIONS
from support.forcing import lasting_plans
from support.scalings import SCALINGS
from support.user_cells import DEFINITIONS, CellCase
from support.variants import DEVICES

ARGUMENTS = ("input", "states", "weights", "gradients", "masks")
ARRANGEMENTS = ("contiguous", "spaced", "transposed")
SPREADS = ("random", "sorted", "short", "full", "one long", "empty")
WRITTEN_CELLS = ("peephole_lstm", "coupled_lstm", "GRU", "layer_norm_lstm", "slstm", "LSTM")
BATCHES = ((1, 40), (1, 40), (1, 300), (1, 2300), (33, 300), (130, 700), (1030, 2300))
WIDE_BATCHES = ((1, 300), (130, 700), (1030, 4300))


class Stratum(NamedTuple):
    """A region of the space that gets a fixed number of configurations."""

    family: str  # "auto" forces nothing
    hidden_sizes: tuple[int, int]
    configurations: int
    samples: int = 28
    kind: str = "plain"  # or "projected", "long", "overlapped" by force, "scaled", "recomputed", or "written" cells
    batches: tuple[tuple[int, int], ...] = BATCHES
    steps: tuple[int, int] = (1, 40)
    cell_shares: tuple[int, ...] = (4, 3, 1, 1)  # LSTM, GRU, tanh, ReLU
    most_weights: float = 3e6
    oracle_seconds: float = 0.2  # for the steps of one sample

    @property
    def may_overlap(self):
        return self.kind in ("long", "overlapped")

    def __str__(self):
        return f"{self.family} {self.kind} to {self.hidden_sizes[1]}".replace(" ", "_")


HUGE = {"samples": 6, "batches": ((1, 20),), "steps": (1, 7), "most_weights": 2e7, "oracle_seconds": 1.0}
LONG = {"samples": 5, "kind": "long", "batches": ((3, 16),), "steps": (200, 2500), "oracle_seconds": 2.0}
OVERLAPPED = {"kind": "overlapped", "samples": 20, "batches": ((1, 40), (1, 300)), "steps": (4, 60)}
WRITTEN = {"kind": "written", "batches": ((4, 24),), "steps": (4, 7)}
SCALED = {"kind": "scaled", "samples": 18, "batches": ((32, 100), (32, 700)), "steps": (4, 12)}
RECOMPUTED = {"kind": "recomputed", "batches": ((1, 6), (1, 60)), "steps": (1, 40)}
TINY = {"samples": 2, "batches": ((1, 8),), "steps": (1, 3)}

# The slowest come first.
GPU_STRATA = [
    Stratum("mma grid", (1700, 2100), 1, **HUGE, cell_shares=(1, 0, 0, 0)),
    Stratum("mma grid", (769, 1799), 2, **HUGE),
    Stratum("triton stepwise", (2049, 2100), 1, **HUGE, cell_shares=(1, 1, 0, 0)),
    Stratum("triton persistent", (513, 1100), 1, **HUGE),
    Stratum("auto", (48, 384), 5, **LONG),
    Stratum("auto", (8, 32), 1, **LONG),
    Stratum("mma grid", (129, 400), 1, **OVERLAPPED),
    Stratum("mma cluster", (33, 300), 2, **OVERLAPPED),
    Stratum("mma block", (8, 64), 1, **OVERLAPPED),
    Stratum("triton persistent", (33, 200), 1, **OVERLAPPED),
    Stratum("triton stepwise", (8, 200), 1, **OVERLAPPED),
    Stratum("warp", (4, 32), 1, **OVERLAPPED),
    Stratum("mma grid", (17, 500), 4, kind="projected"),
    Stratum("mma grid", (129, 768), 7),
    Stratum("hopper wide", (17, 700), 7, batches=WIDE_BATCHES, steps=(4, 40), oracle_seconds=0.4),
    Stratum("hopper wide", (33, 200), 1, **OVERLAPPED),
    Stratum("hopper wide", (33, 100), 1, **WRITTEN),
    Stratum("auto", (2, 300), 2, batches=((1, 40),)),
    Stratum("mma cluster", (257, 768), 4),
    Stratum("mma cluster", (17, 256), 11),
    Stratum("mma cluster", (33, 200), 3, **WRITTEN),
    Stratum("mma grid", (129, 200), 1, **WRITTEN),
    Stratum("mma block", (24, 64), 1, **WRITTEN),
    Stratum("triton persistent", (24, 100), 1, **WRITTEN),
    Stratum("warp", (24, 32), 1, **WRITTEN),
    Stratum("mma block", (2, 64), 7),
    Stratum("mma block", (1, 1), 1),
    Stratum("triton persistent", (2, 300), 3, kind="projected"),
    Stratum("triton persistent", (1, 512), 8),
    Stratum("triton stepwise", (2, 300), 3, kind="projected"),
    Stratum("triton stepwise", (1, 512), 8),
    Stratum("warp", (2, 32), 7),
    Stratum("warp", (1, 1), 1),
    Stratum("mma grid", (129, 600), 4, **SCALED),
    Stratum("hopper wide", (33, 400), 4, **SCALED),
    Stratum("mma cluster", (33, 400), 6, **SCALED),
    Stratum("mma block", (24, 64), 2, **SCALED),
    Stratum("triton persistent", (24, 200), 2, **SCALED),
    Stratum("triton stepwise", (24, 200), 2, **SCALED),  # plain TF32, as the control
    Stratum("warp", (24, 32), 1, **SCALED),
    Stratum("auto", (8, 300), 2, **RECOMPUTED),
]
ON_CPU = {"samples": 18, "batches": ((1, 6), (1, 60), (20, 500)), "oracle_seconds": 0.03}
CPU_STRATA = [
    Stratum("simd", (300, 700), 2, **ON_CPU | {"samples": 8, "oracle_seconds": 0.2}),
    Stratum("simd", (17, 200), 16, **ON_CPU),
    Stratum("simd", (1, 17), 5, **ON_CPU),
    Stratum("simd", (2, 150), 5, kind="projected", **ON_CPU),
    Stratum("simd", (24, 100), 4, **WRITTEN, samples=4),
    Stratum("simd", (24, 100), 2, **SCALED | {"batches": ((32, 60),)}),
    Stratum("simd", (2, 100), 5, **ON_CPU | RECOMPUTED),
]
INTERPRETER_STRATA = [
    Stratum("triton persistent", (9, 24), 3, **TINY),
    Stratum("triton stepwise", (9, 24), 3, **TINY),
    Stratum("triton persistent", (9, 24), 1, kind="projected", **TINY),
]


class Sample(NamedTuple):
    case: Case | CellCase
    spread: str = "random"  # of the lengths
    lengths_in: str = "device"  # or "cpu", or "list"
    offsets: Mapping[str, int] = {}  # elements past an aligned address, for some of ARGUMENTS
    arrangements: Mapping[str, str] = {}
    earlier_calls: int = 0  # on other values; after five, the call is replayed
    retains_graph: bool = False
    chunks: int = 0  # of time, in which the layers are forced to overlap
    scaling: str = ""  # one of SCALINGS
    interval: int | None = None  # as `recompute` takes it

    def __str__(self):
        return " ".join([str(self.case), *(f"{name}={getattr(self, name)}" for name in self._fields[1:])])


@dataclass(frozen=True)
class Configuration:
    name: str  # also the seed of its samples
    stratum: Stratum
    case: Case | CellCase  # with the most layers that a sample may have
    families: tuple[str, str]
    batches: tuple[int, int]
    steps: tuple[int, int]
    misaligned: tuple[str, ...]

    def sample(self, number):
        draw, case = random.Random(f"{self.name} {number}"), self.case
        earlier_calls = 5 * (number % 4 == 1 and (case.device != "cpu" or self.stratum.family == "simd"))
        if isinstance(case, CellCase):
            sizes = {"batch": draw.randint(*self.batches), "steps": draw.randint(*self.steps)}
            return Sample(replace(case, **sizes, batch_first=draw.random() < 0.5), earlier_calls=earlier_calls)
        case = self._varied(draw)
        arrangements = {name: draw.choice(ARRANGEMENTS) for name in ARGUMENTS if draw.random() < 0.4}
        scaling = list(SCALINGS)[number % len(SCALINGS)] if self.stratum.kind == "scaled" else ""
        return Sample(
            case,
            draw.choices(SPREADS, (1, 1, 0, 1, 0, 0) if scaling else (10, 2, 3, 1, 2, 1))[0],
            "device" if "masks" in self.misaligned else draw.choice(("device", "cpu", "list")),
            {name: draw.choice((1, 3, 5, 7)) for name in self.misaligned},
            # A copy would align a tensor again, which is another kernel.
            {name: way for name, way in arrangements.items() if name not in self.misaligned},
            earlier_calls,
            draw.random() < 0.2,
            draw.randint(2, 8) * (self.stratum.kind == "overlapped"),
            scaling,
            draw.randint(max(4, case.steps // 6), 20) if self.stratum.kind == "recomputed" else None,
        )

    def _varied(self, draw):
        case, is_long = self.case, self.stratum.kind == "long"
        # Layers that overlap are compiled together.
        layers = case.layers if self.stratum.may_overlap else draw.randint(min(2, case.layers), case.layers)
        rows = self.stratum.oracle_seconds / oracle_seconds_a_row(replace(case, layers=layers))
        batch = log_uniform(draw, self.batches[0], min(self.batches[1], rows / self.steps[0]))
        most_steps = max(self.steps[0], min(self.steps[1], int(rows / batch)))
        steps = draw.randint(self.steps[0], most_steps) if is_long else log_uniform(draw, self.steps[0], most_steps)
        is_unbatched = case.layout == "dense" and batch == 1 and draw.random() < 0.5
        return replace(
            case,
            layers=layers,
            batch=batch,
            steps=steps,
            layout="unbatched" if is_unbatched else case.layout,
            batch_first=draw.random() < 0.4,
            dropout=draw.choices((0.0, 0.1, 0.5, 1.0), (12, 3, 3, 1))[0] if layers > 1 else 0.0,
            seed=draw.randrange(2**31),
        )


def log_uniform(draw, low, high):
    return int(math.exp(draw.uniform(math.log(low), math.log(max(low, int(high)) + 1))))


def _size(draw, low, high):
    """Mostly odd ones, but also multiples of 16, which take the aligned paths, and their neighbours."""
    size = log_uniform(draw, low, high)
    rounded = round(size / 16) * 16 + draw.choice((0, 0, 0, -1, 1))
    return rounded if low <= rounded <= high and draw.random() < 0.4 else size


def _input_sizes(case):
    above = (1 + case.bidirectional) * (case.proj_size or case.hidden_size)
    return [case.input_size] + [above] * (case.layers - 1)


def weight_count(case):
    depth = sum(size + (case.proj_size or case.hidden_size) for size in _input_sizes(case))
    return (1 + case.bidirectional) * GATES[case.cell] * case.hidden_size * depth


def oracle_seconds_a_row(case):
    """Fitted to one core."""
    gates = case.layers * (1 + case.bidirectional) * GATES[case.cell] * case.hidden_size
    return 1e-7 * (gates + case.input_size) + 2.5e-10 * weight_count(case)


def problems_of(case):
    """What the planner is asked about a built-in cell, without batch and length."""
    precision = "half" if case.dtype.itemsize == 2 else "tf32" if case.tf32 else "exact"
    for index, size in enumerate(_input_sizes(case)[:2]):
        sizes = (0 if case.skip_input and not index else size, case.hidden_size, case.proj_size, 1 + case.bidirectional)
        for backward in (False, True)[: 1 + case.trains]:
            yield Problem(GATES[case.cell], 1 + (case.cell == "lstm"), *sizes, precision, backward, 0, 0)


def _built_in_case(draw, stratum, precision, turn):
    is_long, hidden_size = stratum.kind == "long", _size(draw, *stratum.hidden_sizes)
    cell = "lstm" if stratum.kind == "projected" else draw.choices(list(GATES), stratum.cell_shares)[0]
    is_scaled = stratum.kind == "scaled"
    input_size, trains = _size(draw, 16 if is_scaled else 1, 300), turn % 7 != 6
    skip_input = cell != "relu" and draw.random() < 0.06 and not is_scaled
    return Case(
        cell,
        **PRECISIONS[precision],
        input_size=hidden_size if skip_input else input_size,
        hidden_size=hidden_size,
        proj_size=_size(draw, 1, hidden_size - 1) if stratum.kind == "projected" else 0,
        layers=draw.choice((2, 3, 4) if stratum.may_overlap else (1, 1, 2, 3)),
        bidirectional=not stratum.may_overlap and draw.random() < 0.45,
        bias=draw.choices((True, False, "input", "recurrent"), (12, 4, 1, 1))[0],
        skip_input=skip_input,
        # At a bound the slope jumps, so a gradient there would be right or wrong by luck.
        cell_clip=(-0.4, 0.7) if cell == "lstm" and not trains and draw.random() < 0.5 else None,
        layout=LAYOUTS[turn % 5],
        initial_states=draw.random() < 0.65,
        gradients=draw.choices(("all", "output", "states"), (5, 4, 0 if is_long else 1))[0],
        trains=trains,
    )


def _stays_in_range(case):
    """Whether the exact results fit the dtype. Where they do not, no baseline is credible either."""
    if case.cell == "relu" and (case.hidden_size < 16 or case.input_size < 8):
        return False  # its few weights, all of one sign, may make it explode or round a sum to zero
    fades = case.layers > 2 and (case.proj_size or not case.bias)
    return not (case.dtype == torch.float16 and fades)


def _written_case(draw, stratum, precision, turn):
    cell = WRITTEN_CELLS[turn % len(WRITTEN_CELLS)]
    # These two magnify rounding by a factor that differs from row to row, which only float32 has room for.
    precision = "exact" if cell in ("slstm", "layer_norm_lstm") else precision
    regularises, bidirectional = DEFINITIONS[cell].states < 3 and cell != "layer_norm_lstm", draw.random() < 0.4
    return CellCase(
        cell,
        _size(draw, *stratum.hidden_sizes),
        _size(draw, 16, 100),
        **PRECISIONS[precision],
        layout=draw.choice(("dense", "both", "packed")),
        bidirectional=bidirectional,
        reverse=not bidirectional and draw.random() < 0.4,
        recurrent_dropout=0.3 * (regularises and draw.random() < 0.5),
        zoneout=0.3 * (regularises and draw.random() < 0.5),
        all_states=draw.random() < 0.4,
        initial_states=draw.random() < 0.7,
    )


def _is_feasible(stratum, case, families, batches, steps):
    """By an H100's plans, so that a seed means the same cases on every machine."""
    least_seconds = batches[0] * steps[0] * oracle_seconds_a_row(case)
    if not _stays_in_range(case) or weight_count(case) > stratum.most_weights or least_seconds > stratum.oracle_seconds:
        return False
    return stratum.family in ("auto", "simd") or all(
        families[problem.backward] in {plan.family for plan in lasting_plans(problem, DEVICES["sm_90"], batches, steps)}
        for problem in problems_of(case)
    )


def configuration(seed, index, stratum, device):
    name = f"{seed} {index}"
    draw = random.Random(name)
    precisions = [each for each in KERNEL_PRECISIONS if device != "cpu" or each != "tf32"]
    if stratum.kind == "scaled":
        precisions = ["tf32"] if stratum.family == "hopper wide" else ["tf32", "tf32", "exact"]
    if stratum.family == "simd":
        precisions = ["exact"] if stratum.kind == "scaled" else ["exact", "float64", "float16", "bfloat16", "exact"]
    for attempt in range(1000):
        # Precisions take turns, unless one does not fit the stratum.
        precision, family = precisions[(index + index // 4 + attempt // 25) % len(precisions)], stratum.family
        mixes = device != "cpu" and family != "auto" and stratum.kind == "plain" and draw.random() < 0.1
        families = (draw.choice(("triton persistent", "triton stepwise")) if mixes else family, family)
        if family == "hopper wide":  # it has no backward pass
            families = (family, "triton stepwise")
        batches, steps = draw.choice(stratum.batches), stratum.steps
        if "triton stepwise" in families:  # a few steps have plans of their own
            few, many = (steps[0], min(steps[1], FEW_STEPS)), (FEW_STEPS + 1, steps[1])
            steps = few if many[0] > many[1] or (few[0] <= few[1] and draw.random() < 0.3) else many
        misaligned = tuple(each for each in ARGUMENTS if draw.random() < 0.5) if draw.random() < 0.4 else ()
        if stratum.kind == "written":
            case, misaligned = _written_case(draw, stratum, precision, index), ()
        else:
            case = _built_in_case(draw, stratum, precision, index)
            if case.gradients == "states":  # all that reaches the first step has faded through every later one
                steps = (steps[0], min(steps[1], 5))
            if not _is_feasible(stratum, case, families, batches, steps):
                continue
        return Configuration(name, stratum, replace(case, device=device), families, batches, steps, misaligned)
    raise ValueError(f"no configuration fits {stratum}")


def numbered(strata):
    """(index, stratum) for each configuration."""
    return list(enumerate(stratum for stratum in strata for _ in range(stratum.configurations)))
