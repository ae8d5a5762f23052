"""MIOpenDriver's flags, and the job that they describe."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby, pairwise

import torch
from torch import Tensor

from ostinato.cli.usage import UsageError, positive_int
from ostinato.phases import DataLayout, Description

DTYPES = {"": torch.float32, "fp16": torch.float16, "bfp16": torch.bfloat16}
COMMANDS = {base + suffix: dtype for base in ("rnn_seq", "rnn") for suffix, dtype in DTYPES.items()}
PHASES = ("forward", "data", "weights")  # in the order of -F's bits
LAYOUTS: dict[int, DataLayout] = {1: "packed", 2: "time_major", 3: "batch_major"}
# MIOpen's default, fundamental (basic tensor operations only) and rounded dynamic (no new kernels for a new length).
ALGORITHMS = {0: "auto", 1: "loop", 2: "auto"}


@dataclass(frozen=True)
class Job:
    """One command line. Nothing here grows with the sizes, which may be absurd."""

    description: Description
    dtype: torch.dtype
    steps: int
    batch: int
    length_runs: tuple[tuple[int, int], ...]  # a length, and how many sequences in a row have it
    layout: DataLayout
    phases: tuple[str, ...]  # those to time and verify; earlier ones run too
    training: bool
    algorithm: str
    seed: int
    repetitions: int
    verifies: bool
    times: bool
    wall_clock: int
    dumps: bool

    @property
    def runs_backward(self) -> bool:
        return self.phases != ("forward",)

    @property
    def rows(self) -> int:
        """Of x and y."""
        if self.layout == "packed":
            return sum(length * count for length, count in self.length_runs)
        return self.steps * self.batch

    def lengths(self) -> Tensor:
        return torch.cat([torch.full((count,), length) for length, count in self.length_runs])


def _counts(text: str) -> tuple[int, ...]:
    words = text.replace(",", " ").split()
    if wrong := [word for word in words if not word.isdecimal()]:
        raise argparse.ArgumentTypeError(f"{wrong[0]!r} is not an integer of at least 0")
    return tuple(map(int, words))


def _seed_half(text: str) -> int:
    if not text.removeprefix("-").isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a 32-bit integer")
    return max(int(text), 0)


def add_flags(parser: argparse.ArgumentParser, command: str) -> None:
    parser.set_defaults(command=command)

    def add(flags: str, default: object, meaning: str, kind: Callable[[str], object] | range, dest: str = "") -> None:
        short, long = flags.split()
        values: dict = {"type": int, "choices": kind} if isinstance(kind, range) else {"type": kind, "metavar": "X"}
        with_default = f"{meaning} ({default})".removesuffix(" ()")
        parser.add_argument(short, long, default=default, dest=dest or long[2:], help=with_default, **values)

    if command.startswith("rnn_seq"):
        add("-n --batch_size", 4, "sequences", positive_int)
        add("-k --seq_len", 10, "steps", positive_int)
        add("-K --seq_len_array", "", "each sequence's length, by default -k; the last repeats", _counts)
        add("-W --in_vec", 32, "input size", positive_int, "input_size")
        add("-I --io_layout", 1, "1 packed, 2 padded time-major, 3 padded batch-major", range(1, 4))
    else:
        add("-n --batchsize", "4", "the batch at each step; the last repeats", _counts)
        add("-k --seq_len", 1, "steps", positive_int)
        add("-W --in_h", 32, "input size", positive_int, "input_size")
        add("-q --use_padding", 0, "0 packed, 1 padded time-major", range(2))
        add("-f --datatype", 1, "not read, as in MIOpen", range(2))
    parser.add_argument("-m", "--mode", default="tanh", choices=["relu", "tanh", "lstm", "gru"], help="cell (tanh)")
    add("-H --hid_h", 32, "hidden size", positive_int)
    add("-l --num_layer", 1, "layers", positive_int)
    add("-r --bidirection", 0, "1 for both directions", range(2))
    add("-b --bias", 0, "1 for biases", range(2))
    add("-p --inputmode", 0, "1 for no input matrix in layer 0", range(2))
    add("-F --forw", 0, "sum of 1 forward, 2 backward data, 4 backward weights; 0 for all", range(8))
    add("-c --fwdtype", 0, "0 training, 1 inference", range(2))
    add("-a --rnnalgo", 0, '0 and 2 choose automatically, 1 is "loop"', range(3))
    add("-U --use_dropout", 0, "not 0 to enable -P", int)
    add("-P --dropout", 0.0, "dropout rate between layers", float)
    add("-L --seed_low", 0, "low 32 bits of the dropout seed", _seed_half)
    add("-M --seed_high", 0, "high 32 bits of the dropout seed", _seed_half)
    add("-i --iter", 1, "repetitions", positive_int)
    add("-V --verify", 1, "1 compares with float64 on the CPU", range(2))
    add("-t --time", 0, "1 prints each phase's device time, as does any -w but 0", range(2))
    wall = "adds wall-clock time: 1 until the device is done; 2, 3 host only, with and without waiting between calls"
    add("-w --wall", int(command.startswith("rnn_seq")), wall, range(4))
    add("-o --dump_output", 0, "1 writes dump_*.bin to the current folder", range(2))


def job_of(flags: argparse.Namespace) -> Job:
    """Raises `UsageError` for flags that contradict each other."""
    training = not flags.fwdtype
    if not training and flags.forw > 1:
        raise UsageError(f"-c 1 (inference) has no backward pass, but -F is {flags.forw}")
    if flags.inputmode and flags.input_size != flags.hid_h:
        raise UsageError(f"-p 1 (skip input) needs -W equal to -H, got {flags.input_size} and {flags.hid_h}")
    if not 0 <= flags.dropout <= 1:
        raise UsageError(f"-P must lie between 0 and 1, got {flags.dropout}")
    if flags.command.startswith("rnn_seq"):
        length_runs, layout = _runs_of_lengths(flags), LAYOUTS[flags.io_layout]
    else:
        length_runs, layout = _runs_of_batches(flags), LAYOUTS[1 + flags.use_padding]
    selected = flags.forw or (7 if training else 1)
    return Job(
        Description(
            flags.mode,
            flags.input_size,
            flags.hid_h,
            flags.num_layer,
            bias=bool(flags.bias),
            dropout=flags.dropout if flags.use_dropout and training else 0.0,
            bidirectional=bool(flags.bidirection),
            skip_input=bool(flags.inputmode),
        ),
        dtype=COMMANDS[flags.command],
        steps=flags.seq_len,
        batch=sum(count for _, count in length_runs),
        length_runs=tuple(length_runs),
        layout=layout,
        phases=tuple(phase for bit, phase in enumerate(PHASES) if selected >> bit & 1),
        training=training,
        algorithm=ALGORITHMS[flags.rnnalgo],
        seed=flags.seed_high << 32 | flags.seed_low,
        repetitions=flags.iter,
        verifies=bool(flags.verify),
        times=bool(flags.time or flags.wall),
        wall_clock=flags.wall,
        dumps=bool(flags.dump_output),
    )


def _rises(values: tuple[int, ...]) -> bool:
    return any(later > earlier for earlier, later in pairwise(values))


def _runs_of_lengths(flags: argparse.Namespace) -> list[tuple[int, int]]:
    lengths = flags.seq_len_array or (flags.seq_len,)
    if len(lengths) > flags.batch_size:
        raise UsageError(f"-K lists {len(lengths)} lengths, but -n is {flags.batch_size}")
    if max(lengths) > flags.seq_len:
        raise UsageError(f"-K has a length of {max(lengths)}, but -k is {flags.seq_len}")
    if flags.io_layout == 1 and _rises(lengths):
        raise UsageError("-K must never rise with -I 1 (packed); -I 2 and -I 3 take any order")
    if flags.io_layout == 1 and not lengths[0]:
        raise UsageError("-K has only empty sequences, which leaves -I 1 (packed) no data")
    *runs, (last, count) = [(length, len(list(run))) for length, run in groupby(lengths)]
    return [*runs, (last, count + flags.batch_size - len(lengths))]


def _runs_of_batches(flags: argparse.Namespace) -> list[tuple[int, int]]:
    batches = flags.batchsize[: flags.seq_len]
    if not batches or not batches[0]:
        raise UsageError("-n must start with a positive batch")
    if _rises(batches):
        raise UsageError("-n lists the batch at each step, which must never rise")
    endings = [(step, before - after) for step, (before, after) in enumerate(pairwise(batches), 1)]
    return [(length, count) for length, count in [(flags.seq_len, batches[-1]), *reversed(endings)] if count]
