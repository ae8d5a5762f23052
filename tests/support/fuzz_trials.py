"""Running the fuzzer's samples between guard bands, and judging them."""

import math
import random
from dataclasses import replace
from itertools import accumulate
from operator import mul

import torch
from torch.nn.utils.rnn import PackedSequence

from ostinato.engine.choice import Choice
from ostinato.errors import UnsupportedError
from support.cases import LOOP, InaccurateError, Trial
from support.cpus import VECTOR_BITS, AnyPlan, simd
from support.forcing import Pick
from support.guards import guarded
from support.scalings import scaled
from support.slices import assert_slices_accurate
from support.standard import facts_of, on_cpu
from support.user_cells import CellCase, CellTrial

FEW_VALUES, NARROW_WIDTH = 1024, 8  # estimates: past both, rounding errors should average out
POOLED_WIDTH, MOST_DRAWS = 256, 32
LOTS = 3


def _strides(shape, arrangement):
    """Spaced leaves a gap after every element and along every axis. Transposed swaps the first two axes."""
    gap, order = int(arrangement == "spaced"), list(range(len(shape)))
    if arrangement == "transposed":
        order[:2] = order[:2][::-1]
    strides = accumulate([shape[axis] + gap for axis in order[:0:-1]], mul, initial=1 + gap)
    by_axis = dict(zip(order[::-1], strides, strict=False))
    return tuple(by_axis[axis] for axis in range(len(shape)))


class FuzzTrial(Trial):
    def __init__(self, sample):
        self.sample, self._expected = sample, None
        super().__init__(sample.case)
        if self.case.cell == "relu" and self.case.dtype == torch.float32 and not self.case.tf32:
            self._avoid_the_kink()  # among millions of sums, some round across zero even in float32
            self.bind()
        if sample.scaling:
            scaled(self, sample.scaling)

    def _draw_lengths(self):
        lengths, steps = super()._draw_lengths(), self.case.steps
        spreads = {
            "random": lengths,
            "sorted": lengths.sort(descending=True).values,
            "short": lengths // 2,
            "full": lengths * 0 + steps,
            "one long": torch.where(lengths == steps, steps, lengths // 8),
            "empty": lengths * 0,
        }
        lengths = spreads[self.sample.spread]
        if self.case.layout == "packed":  # its longest row sets the steps, and so which plans there are
            lengths = lengths.clamp(min=1).index_fill(0, lengths.argmax(), steps)
        return lengths

    def place(self, guards, weights, is_decoy):
        """Bind guarded copies of the arguments. A decoy has other values, which must leave no trace."""

        def placed(group, values):
            values = values.detach()
            if is_decoy:
                values = -values if values.is_floating_point() else values.flip(0) if values.dim() else values
            strides = _strides(values.shape, self.sample.arrangements.get(group))
            return guards.place(group, values, strides, self.sample.offsets.get(group, 0))

        self.bind()
        for weight, values in zip(self.module.parameters(), weights, strict=True):
            weight.data = placed("weights", values)
        names = ["dhx", "dcx"][: len(self.initial)]
        self.leaves |= {name: placed("states", self.leaves[name]).requires_grad_() for name in names}
        x = self.leaves["dx"] = placed("input", self.leaves["dx"]).requires_grad_()
        x = PackedSequence(x, *self.arguments[0][1:]) if self.case.layout == "packed" else x
        initial = tuple(self.leaves[name] for name in names)
        self.arguments = x, initial if len(initial) > 1 else next(iter(initial), None)
        self.cotangents = {name: placed("gradients", values) for name, values in self.cotangents.items()}
        self.options = {name: placed("masks", values) for name, values in self.options.items()}
        if "lengths" in self.options and self.sample.lengths_in != "device":
            lengths = self.options["lengths"].cpu()
            self.options["lengths"] = lengths.tolist() if self.sample.lengths_in == "list" else lengths.int()

    def run_guarded(self, choice):
        """The results, on the CPU. The arguments are plain again afterwards, as a baseline needs them."""
        weights = [weight.data for weight in self.module.parameters()]
        for remaining in range(self.sample.earlier_calls, -1, -1):
            with guarded(self.case.device) as guards:
                self.place(guards, weights, is_decoy=remaining > 0)
                results = self.run(choice)
        for weight, values in zip(self.module.parameters(), weights, strict=True):
            weight.data = values
        self.bind()
        return on_cpu(results)

    def backward(self, outputs):
        return super().backward(outputs, retain_graph=self.sample.retains_graph)

    def expected(self):
        if self._expected is None or self.sample.scaling:  # which draws other gradients
            self._expected = super().expected()
        return self._expected


class Pool(FuzzTrial):
    """One sample with several draws of its values, whose results count as one tensor each."""

    def __init__(self, first, results, draws, choice):
        vars(self).update(vars(first))
        sample = first.sample._replace(earlier_calls=0)
        cases = [replace(sample.case, seed=sample.case.seed + draw) for draw in range(1, draws)]
        others = [FuzzTrial(sample._replace(case=case)) for case in cases]
        self.members = [(first, results), *((trial, trial.run_guarded(choice)) for trial in others)]

    def _pooled(self, errors):
        def pooled(name):
            sizes = [float(trial.expected()[name].norm()) for trial, _ in self.members]
            distance = math.hypot(*(own[name] * size for own, size in zip(errors, sizes, strict=True)))
            return math.inf if math.isnan(distance) else distance and distance / math.hypot(*sizes)

        return {name: pooled(name) for name in errors[0]}

    def errors(self, results):
        return self._pooled([trial.errors(own) for trial, own in self.members])

    def _baseline_errors(self, choice):
        return self._pooled([trial._baseline_errors(choice) for trial, _ in self.members])


class GuardedCellTrial(CellTrial):
    def __init__(self, sample):
        self.sample = sample
        super().__init__(sample.case)

    def run(self, choice, module=None):
        for _ in range(1 + self.sample.earlier_calls * (choice != LOOP)):
            with guarded(self.case.device):
                results = super().run(choice, module)
        return results


def check_sample(sample, choice):
    """Hold a sample to the accuracy rule, and return whether that took a pool.

    The relative error of a few values is luck: one sum may nearly cancel for us and not for the baseline. So is that of
    a layer with a few weights. Such a miss is judged together with more draws of the same call. It stays among them,
    and a wrong value is far too large to be diluted.
    """
    case, choice = sample.case, choice._replace(chunks=sample.chunks, interval=sample.interval)
    if isinstance(case, CellCase):
        GuardedCellTrial(sample).check(choice)
        return False
    trial = FuzzTrial(sample)
    if sample.scaling:
        assert_slices_accurate(trial, lambda: trial.run_guarded(choice), lambda: trial.baseline(choice))
        return False
    results = trial.run_guarded(choice)
    try:
        trial.verify(results, choice)
    except InaccurateError as miss:
        width = min(case.input_size, case.proj_size or case.hidden_size)
        draws = min(MOST_DRAWS, math.ceil(POOLED_WIDTH / width))
        if draws == 1 or (width >= NARROW_WIDTH and any(results[name].numel() > FEW_VALUES for name in miss.names)):
            raise
        Pool(trial, results, draws, choice).verify(results, choice)
        return True
    return False


def choices_for(configuration):
    """A plan may turn out not to fit once compiled, so there are a few to try in turn."""
    if configuration.stratum.family == "auto":
        return [Choice()]
    if configuration.stratum.family == "simd":
        draw = random.Random(configuration.name)
        l2_bytes = draw.choice((2**15, 2**20))
        choice = simd(draw.choice(VECTOR_BITS), draw.choice((1, 2, 2, 3, 6)), l2_bytes=l2_bytes)
        return [choice._replace(accepts=AnyPlan(choice.backend, configuration.name))]
    where = (configuration.families, configuration.batches, configuration.steps, facts_of(configuration.case.device))
    return [Pick(*where, f"{configuration.name} {lot}").choice for lot in range(LOTS)]


def check_with_first_that_fits(sample, choices):
    """`check_sample`. Choices that do not fit are dropped from the list."""
    while True:
        try:
            return check_sample(sample, choices[0])
        except UnsupportedError:
            if len(choices) == 1:
                raise
            del choices[0]
