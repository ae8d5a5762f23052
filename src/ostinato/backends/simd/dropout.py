"""Applying the dropout mask in place."""

import struct
from typing import Any

from llvmlite import ir
from torch import Tensor

from ostinato.backends.masks import Dropout, mask_bits, mix
from ostinato.backends.simd.compiler import compiled
from ostinato.backends.simd.cpu import Cpu
from ostinato.backends.simd.language import Value, code, lane_numbers, loop, splat, where
from ostinato.backends.simd.memory import Integers, tensor, vectors_in
from ostinato.backends.simd.tensors import launch
from ostinato.backends.simd.threads import launcher, write_entry

LEAST_SHARED_VALUES = 2**15
CONSTANTS = ("rows", "width", "layer", "threshold", "scale_bits")


def write_dropout() -> None:
    write_entry(CONSTANTS, _work)


def _work(args: Any, worker: Value) -> None:
    data, seed, steps, sequences = tensor(args.addresses[1]), *(Integers(args.addresses[place]) for place in (2, 3, 4))
    scale = splat(args.scale_bits.to("bitcast", ir.DoubleType()).to("fptrunc", code.vector.element))
    for row in loop(args.rows * worker // args.workers, args.rows * (worker + 1) // args.workers):
        values, place = data + row * args.width, (seed[0], args.layer, steps[row], sequences[row])
        for unit, count in vectors_in(0, args.width):
            keeps = mask_bits(mix, *place, unit + lane_numbers()) >= args.threshold
            values.store(unit, where(keeps, values.load(unit, count) * scale, 0.0), count)


def drop_in_place(data: Tensor, dropout: Dropout, layer: int, cpu: Cpu, threads: int) -> None:
    (scale_bits,) = struct.unpack("q", struct.pack("d", dropout.scale))
    values = dropout.sequences.rows, data.shape[-1], layer, dropout.threshold, scale_bits
    constants, workers = (
        dict(zip(CONSTANTS, values, strict=True)),
        threads if data.numel() >= LEAST_SHARED_VALUES else 1,
    )
    run = launcher(compiled(write_dropout, cpu, data.dtype), CONSTANTS, constants, 4, threads, workers)
    launch(run, data, 0, (data, dropout.seed, *dropout.coordinates))
