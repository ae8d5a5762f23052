"""What the forward and the backward scan share: a thread's part of the work, and its walk through the batch.

The batch is cut into groups of sequences, and one direction of one group is a task. A team of threads runs a task
from its first step to its last, and each member owns some of the units. Only members of one team wait for each other.
An item is one step of one sequence. A chunk is the items of some consecutive steps, without the padding.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ostinato.backends.simd.cell import Passes
from ostinato.backends.simd.language import Value, Variable, at_least, at_most, either, loop, repeat_while, when, where
from ostinato.backends.simd.memory import Floats, Integers, is_set, tensor
from ostinato.backends.simd.products import Matrix
from ostinato.backends.simd.threads import FLAG_BYTES, Barrier

UNIT_GRAIN = 16  # a member's units are whole vectors and whole cache lines

# A team's buffers, and a member's.
SHARED = ("states", "between", "operands")
ROOMS = ("input_room", "recurrent_room", "projection_room")
PRIVATE = ("tables", "zeros", "scratch", "inputs", "input_products", "products", "bias_sums", *ROOMS)

OF_CALL = ("steps", "step_stride", "batch_stride", "first_slot", "record_pitch", "gradient_pitch")
OF_LAYER = ("product", "batch", "input_size", "hidden", "width", "directions", "reverse", "memory_stride")
COLUMNS = ("projected_column", "output_column", "memory_column", "unprojected_column", "statistics_column")
OF_PLAN = ("teams", "groups", "group_size", "capacity", "reading", "input_reading", "team_bytes", "member_bytes")
CONSTANTS = (*OF_CALL, *OF_LAYER, *COLUMNS, *OF_PLAN, "pitch", "products_pitch", "operand_pitch", *SHARED, *PRIVATE)

# The addresses start with these. Then come those of each state, and those of each direction's weights.
TENSORS = ("workspace", "x", "output", "record", "gradients", "mask", "lengths", "resets", "offsets", "sums")
OF_STATES = ("entering", "leaving", "histories")
WEIGHTS = ("input_matrix", "input_bias", "recurrent_bias", "recurrent_matrix", "projection_matrix")  # and the vectors
TABLES = ("rows", "rows_ahead", "members", "restarts", "ends", "factors", "buffers")


class ScanConfig(NamedTuple):
    """All that a scan is compiled for. No size is part of it."""

    passes: Passes
    gates: int
    states: int
    slots: int
    recurrent_slots: tuple[int, ...]
    masks: int
    vectors: int
    output: int
    kept_state: int
    projects: bool
    saves: bool
    all_states: bool


def clear_flags(args: Any) -> None:
    for worker in loop(0, args.workers):
        Integers(args.addresses[0] + worker * FLAG_BYTES)[0] = 0


def share_of(width: Value, member: Value, team: Value) -> tuple[Value, Value]:
    grains = (width + UNIT_GRAIN - 1) // UNIT_GRAIN
    start, stop = (grains * own // team * UNIT_GRAIN for own in (member, member + 1))
    return start, at_most(stop, width)


class Worker:
    def __init__(self, args: Any, index: Value, config: ScanConfig) -> None:
        self.args, self.config = args, config
        self.team, self.member = index // args.team, index % args.team
        flags = args.addresses[0]
        shared = flags + args.workers * FLAG_BYTES
        private = shared + args.teams * args.team_bytes + index * args.member_bytes
        self.buffers = {name: Floats(shared + self.team * args.team_bytes + getattr(args, name)) for name in SHARED}
        self.buffers |= {name: Floats(private + getattr(args, name)) for name in PRIVATE}
        self.tables = {
            name: Integers(self.buffers["tables"].address) + place * (args.capacity + 1)
            for place, name in enumerate(TABLES)
        }
        self.tensors = {name: args.addresses[place] for place, name in enumerate(TENSORS)}
        self.barrier = Barrier(args, flags + self.team * args.team * FLAG_BYTES, self.member)
        self.units = share_of(args.hidden, self.member, args.team)
        self.outputs = share_of(args.width, self.member, args.team) if config.projects else self.units
        self.buffers["zeros"].fill(0, config.states * args.pitch)

    def range_of(self, state: int) -> tuple[Value, Value]:
        return self.units if state else self.outputs

    def width_of(self, state: int) -> Value:
        return self.args.hidden if state else self.args.width

    def state_tensor(self, kind: str, state: int) -> Value:
        return self.args.addresses[len(TENSORS) + OF_STATES.index(kind) * self.config.states + state]

    def weight(self, direction: Value, place: int) -> Value:
        first = len(TENSORS) + len(OF_STATES) * self.config.states
        return self.args.addresses[first + direction * (len(WEIGHTS) + self.config.vectors) + place]

    def record_column(self, state: int) -> Value:
        return self.args.memory_column + (state - 1) * self.args.memory_stride if state else self.args.output_column

    def row_of(self, address: Value, row: Value, direction: Value, pitch: Any, absent: Floats | None = None) -> Floats:
        """In a tensor [rows, directions, pitch], or some stand-in if there is no such tensor."""
        found = tensor(address) + (row * self.args.directions + direction) * pitch
        return tensor(where(address == 0, absent.address, found.address)) if absent else found

    def describe(
        self,
        matrix: Matrix,
        name: str,
        direction: Value,
        own: tuple[Value, Value],
        depth: Value,
        gates: int = 1,
        is_backward: bool = False,
    ) -> None:
        """This member's columns of the input, recurrent or projection matrix. Backward reads it transposed."""
        args, (start, stop) = self.args, own
        source = tensor(self.weight(direction, WEIGHTS.index(f"{name}_matrix")))
        pitch = {"input": args.input_size, "recurrent": args.width, "projection": args.hidden}[name]
        bias: Any = 0
        if name != "projection" and not is_backward:
            bias = self.weight(direction, WEIGHTS.index(f"{name}_bias"))
            bias = where(bias == 0, 0, (tensor(bias) + start).address)
        first, room = source + (start if is_backward else start * pitch), self.buffers[f"{name}_room"]
        reading, gated = (
            args.input_reading if name == "input" else args.reading,
            {"gates": gates, "gate_stride": args.hidden},
        )
        matrix.describe(first, pitch, int(not is_backward), stop - start, depth, reading, room, bias=bias, **gated)

    def tasks(self, on_new_direction: Callable[[Value], None]) -> Iterator["Task"]:
        args = self.args
        first, stop = (args.directions * args.groups * team // args.teams for team in (self.team, self.team + 1))
        for index in loop(first, stop):
            direction, group = index // args.groups, index % args.groups
            with when((index == first) | (group == 0)):
                on_new_direction(direction)
            yield Task(self, direction, group)


class Task:
    def __init__(self, worker: Worker, direction: Value, group: Value) -> None:
        self.worker, self.direction, args = worker, direction, worker.args
        self.is_reversed = direction + args.reverse > 0
        self.lengths, self.resets, self.offsets = (worker.tensors[name] for name in ("lengths", "resets", "offsets"))
        # Packed sequences are sorted by length, so those are dealt out in turn.
        is_packed, start = self.offsets != 0, args.batch * group // args.groups
        self.first, self.stride = where(is_packed, group, start), where(is_packed, args.groups, 1)
        self.size = where(is_packed, self._members_below(args.batch), args.batch * (group + 1) // args.groups - start)
        steps = Variable(where(is_packed, 0, args.steps))
        with when(is_packed):
            for _ in repeat_while(
                lambda: (steps.value < args.steps) & (self._batch_size(at_most(steps.value, args.steps - 1)) > group)
            ):
                steps.value += 1
        self.steps = steps.value

    def _members_below(self, sequences: Value) -> Value:
        return (at_least(sequences - self.first, 0) + self.stride - 1) // self.stride

    def _batch_size(self, step: Value) -> Value:
        return Integers(self.offsets)[step + 1] - Integers(self.offsets)[step]

    def states_of(self, member: Value) -> Floats:
        """A row of `pitch` for each state. In backward they hold gradients."""
        worker = self.worker
        return worker.buffers["states"] + member * (worker.config.states * worker.args.pitch)

    def _given_states(self, kind: str, member: Value) -> Iterator[tuple[int, Floats, Value]]:
        worker = self.worker
        row = (worker.args.first_slot + self.direction) * worker.args.batch + self.first + member * self.stride
        for state in range(worker.config.states):
            address = worker.state_tensor(kind, state)
            yield state, tensor(address) + row * worker.width_of(state), address != 0

    def enter(self) -> None:
        worker = self.worker
        for member in loop(0, self.size):
            worker.tables["buffers"][member] = 0
            for state, given, exists in self._given_states("entering", member):
                source = tensor(where(exists, given.address, worker.buffers["zeros"].address))
                (self.states_of(member) + state * worker.args.pitch).fill(*worker.range_of(state), source)

    def leave(self) -> None:
        worker = self.worker
        for member in loop(0, self.size):
            states = self.states_of(member) + worker.tables["buffers"][member]
            for state, wanted, exists in self._given_states("leaving", member):
                with when(exists):
                    wanted.fill(*worker.range_of(state), states + state * worker.args.pitch)

    def chunks(self, is_backward: bool, on_padding: Callable[[Value], None]) -> Iterator["Chunk"]:
        """Each fills the tables with its items' rows, members and restarts, and with the end of each step's items."""
        args, done = self.worker.args, Variable(0)
        descends = ~self.is_reversed if is_backward else self.is_reversed
        for _ in repeat_while(lambda: done.value < self.steps):
            items, first = Variable(0), done.value
            limit = at_most(first + args.capacity, self.steps)
            for _ in repeat_while(lambda: (done.value < limit) & (items.value + self.size <= args.capacity)):  # noqa: B023
                self._list_step(
                    where(descends, self.steps - 1 - done.value, done.value), where(descends, -1, 1), items, on_padding
                )
                self.worker.tables["ends"][done.value - first + 1] = items.value
                done.value += 1
            self.worker.tables["ends"][0] = 0
            yield Chunk(self.worker.tables["ends"], first, done.value, items.value)

    def _list_step(self, step: Value, stride: Value, items: Variable, on_padding: Callable[[Value], None]) -> None:
        args, tables = self.worker.args, self.worker.tables
        first_row, members = Variable(step * args.step_stride), Variable(self.size)
        ahead = Variable(stride * args.step_stride)  # to the rows of the pass's next step, which are worth prefetching
        with when(self.offsets != 0):
            first_row.value, members.value = Integers(self.offsets)[step], self._members_below(self._batch_size(step))
            ahead.value = Integers(self.offsets)[at_least(step + stride, 0)] - first_row.value
        for member in loop(0, members.value):
            sequence, length, restarts = self.first + member * self.stride, Variable(args.steps), Variable(0)
            row = first_row.value + sequence * args.batch_stride
            with when(self.lengths != 0):
                length.value = Integers(self.lengths)[sequence]
            for is_active in either(step < length.value):
                if not is_active:
                    on_padding(row)
                    continue
                lag = where(self.is_reversed, 1, 0)  # in reverse, a sequence starts at the step before a mark
                with when((self.resets != 0) & (step + lag < length.value)):
                    restarts.value = where(is_set(self.resets, row + lag * args.step_stride), 1, 0)
                item = items.value
                tables["rows"][item], tables["members"][item], tables["restarts"][item] = row, member, restarts.value
                tables["rows_ahead"][item], items.value = ahead.value * args.directions, item + 1


class Chunk(NamedTuple):
    ends: Integers
    first_step: Value  # counted in the order of the pass
    stop_step: Value
    items: Value

    def steps(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each one's count, its first item, and how many it has."""
        for step in loop(self.first_step, self.stop_step):
            first = self.ends[step - self.first_step]
            yield step, first, self.ends[step - self.first_step + 1] - first
