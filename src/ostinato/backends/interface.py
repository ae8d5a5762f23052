"""What the engine asks of a back end: ranked plans for a layer, a scan for a plan, large products and dropout."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ostinato.backends.gemm import ColumnSum, Form, Gemm
from ostinato.backends.masks import Dropout
from ostinato.backends.problem import Problem
from ostinato.errors import UnsupportedError
from ostinato.spec.cycle import Cycle
from ostinato.spec.layer import Layer, Precision
from ostinato.spec.network import Network, Weights
from ostinato.spec.sequences import Rows, Sequences, Span


class ScanArgs(NamedTuple):
    """The tensors of one pass over one layer. All are contiguous, and an absent one stands for zeros.

    A stacked layer has a tuple of outputs, records and gradients, with one for each of its layers.
    """

    sequences: Sequences
    weights: Sequence[Weights]  # one for each direction
    like: Tensor  # has the call's dtype and device
    first_slot: int  # the layer's first index in the state tensors, which are [layers * directions, batch, width]
    entering: Sequence[Tensor | None]  # read: initial states; in backward, gradients of the final states
    leaving: Sequence[Tensor | None] = ()  # written: final states; in backward, gradients of the initial states
    output: Any = None  # y, written; in backward, its gradient, read
    record: Any = None  # holds the input products on entry to a forward scan that does not make them itself
    x: Tensor | None = None  # forward only
    saves: bool = False  # forward only: whether to fill the record
    gradients: Any = None  # backward only: written, laid out as the start of the record
    histories: tuple[Tensor | None, ...] | None = None  # each state after every step, laid out and used as `output` is
    mask: Tensor | None = None  # forward only: [rows, directions, hidden], if the step has one
    # For a stacked layer, the leading layer's steps in each round, counted in the order of the pass. Each other layer
    # is one span behind the one that feeds it. Asking for the next span queues the work that comes between rounds.
    rounds: Iterable[Span] | None = None

    @property
    def spans(self) -> Iterable[Span]:
        return self.rounds or (Span(0, self.sequences.steps),)


class Scan(ABC):
    """One way to run the time loop of a layer in one pass, forward or backward."""

    fuses_input: bool = False  # whether it multiplies x by the input weights itself

    @abstractmethod
    def __call__(self, args: ScanArgs) -> Tensor | None:
        """Run. Backward returns [parts, directions, sum of `summed_sizes`], if there are biases or vectors."""


class CycleArgs(NamedTuple):
    buffers: Sequence[Tensor | None]  # None for one that is not used
    matrices: Sequence[Tensor]
    like: Tensor  # is on the call's device
    steps: int
    reverse: bool  # whether the first step has the last slots


class CycleScan(ABC):
    """The time loop of a `Cycle`. `str` describes it to a user."""

    algorithm: ClassVar[str]  # as `ostinato.algorithm` names it
    is_outrun: bool = False  # whether a loop of library products is predicted to be faster

    @abstractmethod
    def __call__(self, args: CycleArgs) -> None: ...


@dataclass(frozen=True)
class Plan:
    """How a scan is laid over a device. `str` describes it to a user."""

    algorithm: ClassVar[str]  # as `ostinato.algorithm` names it
    family: ClassVar[str]  # as `explain` does
    is_portable: ClassVar[bool] = True

    microseconds: float = field(default=0.0, kw_only=True, compare=False)  # a prediction, for ranking

    def taking(self, microseconds: float) -> Self:
        return replace(self, microseconds=microseconds)

    def waiting_blocks(self, directions: int) -> int:
        """How many must be resident together."""
        return 1

    def launches_a_step(self, directions: int) -> int:
        return 0


class Backend(ABC):
    """A hashable value. Equal back ends share their plans."""

    replays: ClassVar[bool] = False  # whether `replay` can record all that it does
    resizes_replays: ClassVar[bool] = False  # whether it keeps the rule of `resizing`
    compilation_handicap: ClassVar[float] = 1.0  # how much faster a plan must be, to be worth one more compilation
    outruns_library: ClassVar[bool] = False  # whether `multiply` is worth using in place of `torch.mm`
    runs_fed_layers: ClassVar[bool] = False
    least_piece_bytes: ClassVar[int] = 2**27  # a recomputed piece that saves less would take the host longer than a GPU

    @abstractmethod
    def precision(self, dtype: torch.dtype, where: torch.device) -> Precision: ...

    @abstractmethod
    def plans(self, problem: Problem) -> list[Plan]:
        """Every plan that should fit, the fastest by prediction first."""

    @abstractmethod
    def scan(self, layer: Layer, problem: Problem, plan: Plan) -> Scan: ...

    @abstractmethod
    def multiply(self, gemms: Sequence[Gemm], form: Form, precision: Precision, sums: Sequence[ColumnSum] = ()) -> None:
        """The products have equally many terms."""

    @abstractmethod
    def drop(self, data: Tensor, dropout: Dropout, layer: int, rows: Rows | None = None) -> Tensor:
        """Mask a layer's output or its gradient, perhaps in place. Only overlapping layers give some `rows`."""

    def cycle_scan(
        self, cycle: Cycle, batch: int, precision: Precision, matrices: tuple[torch.dtype, ...]
    ) -> CycleScan:
        """Raises `UnsupportedError` with the reason if it has none."""
        raise UnsupportedError("this back end runs only layers")

    def overlap_chunks(
        self,
        alone: Sequence[tuple[Problem, Plan]],
        stacked: Callable[[], tuple[Problem, Plan]],
        steps: int,
        trains: bool,
    ) -> int:
        """In how many chunks of time a stack's layers should overlap, or 0."""
        return 0

    def yields_to_native(
        self, network: Network, dtype: torch.dtype, steps: int, batch: int, trains: bool, is_cell: bool
    ) -> str:
        """Why PyTorch's operator should be faster for a call that it can express, or an empty string."""
        return ""

    def trusts(self, plan: Plan, directions: int) -> bool:
        """Whether the automatic choice may take a plan."""
        return True

    def peak_call(self) -> tuple[Callable[[], Any], int] | None:
        """For benchmarks: a call that does float32 arithmetic as fast as the device can, and its operations."""
        return None

    def context(self, like: Tensor, is_refusing: bool = False) -> Hashable:
        """None, unless the current context owns only part of the device. It shows that by refusing a launch."""
        return None
