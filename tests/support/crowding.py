"""Many calls at once from one process: two threads, with two streams each, beside large matrix products."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from hashlib import sha256

import torch

from ostinato.engine.choice import Choice, chosen
from support.cases import Trial, rnn_tf32
from support.standard import DEVICE, LONG_STACK, bits_of, families_here, standard_case

THREADS, STREAMS_A_THREAD = 2, 2
NOISE_SIZE = 6144  # a product that fills an H100 for half a millisecond

backend = torch.get_device_module(DEVICE)


def _all_bits(results):
    return bits_of(torch.cat([result.flatten() for result in results.values()]))


class Lane:
    """A stream with its own modules, what they gave on a quiet GPU, and how often each has differed since."""

    def __init__(self, calls):
        self.stream = backend.Stream()
        with backend.stream(self.stream):
            self.calls = [(Trial(case), choice) for case, choice in calls]
            self.wanted = [_all_bits(trial.run(choice)) for trial, choice in self.calls]
            self.differences = torch.zeros(len(calls), dtype=torch.int64, device=DEVICE)

    def call(self, turn):
        """Nothing here waits for the GPU, so the streams overlap."""
        index = turn % len(self.calls)
        trial, choice = self.calls[index]
        with backend.stream(self.stream), chosen(choice):
            self.differences[index].add_((_all_bits(trial.call()) != self.wanted[index]).any())


@cache
def _lanes():
    calls = [(standard_case(each, style), each.choice) for each in families_here() for style in ("tf32", "ragged")]
    lanes = [Lane([*calls, (LONG_STACK, Choice())]) for _ in range(THREADS * STREAMS_A_THREAD)]
    backend.synchronize()
    return lanes


def prepare():
    """Compile, and return a digest of every lane's quiet results."""
    return [[sha256(bits.cpu().numpy()).hexdigest() for bits in lane.wanted] for lane in _lanes()]


def crowd(calls):
    """Make this many training calls, and return how often each case differed, if it did."""
    lanes, busy = _lanes(), backend.Stream()
    noise = torch.randn(NOISE_SIZE, NOISE_SIZE, dtype=torch.bfloat16, device=DEVICE)
    backend.synchronize()

    def work(thread):
        for turn in range(calls // len(lanes)):
            for index in range(thread, len(lanes), THREADS):
                lanes[index].call(turn + 3 * index)  # different kernels meet
            with backend.stream(busy):
                noise @ noise

    with rnn_tf32(True), ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))
    backend.synchronize()
    counts = sum(lane.differences for lane in lanes).tolist()
    return {str(trial.case): count for (trial, _), count in zip(lanes[0].calls, counts, strict=True) if count}
