"""The forward scan. For each chunk: the input products of all its items, and then its steps.

A step multiplies the group's outputs by the member's columns of the weights, runs the cell on its units, and waits
for the team. A team's states alternate between two buffers, since one member writes while another still reads.
"""

from functools import partial
from typing import Any

from ostinato.backends.simd.language import Value, either, loop, when, where
from ostinato.backends.simd.memory import Floats, tensor, vectors_in
from ostinato.backends.simd.products import Matrix
from ostinato.backends.simd.threads import write_entry
from ostinato.backends.simd.worker import CONSTANTS, WEIGHTS, Chunk, ScanConfig, Task, Worker, clear_flags
from ostinato.cells.graph import inputs


def write_forward(config: ScanConfig) -> None:
    write_entry(CONSTANTS, lambda args, index: _scan(Worker(args, index, config)), clear_flags)


def _scan(worker: Worker) -> None:
    args, config, factors = worker.args, worker.config, worker.tables["factors"]
    of_input, recurrent, projection = (Matrix(args.product) for _ in range(3))

    def describe_matrices(direction: Value) -> None:
        worker.describe(of_input, "input", direction, worker.units, args.input_size, config.gates)
        worker.describe(recurrent, "recurrent", direction, worker.units, args.width, config.gates)
        if config.projects:
            worker.describe(projection, "projection", direction, worker.outputs, args.hidden)

    for task in worker.tasks(describe_matrices):
        task.enter()
        worker.barrier.wait()
        for chunk in task.chunks(False, partial(_clear_padding, task)):
            _multiply_inputs(task, chunk, of_input)
            for step, first, count in chunk.steps():
                for index in loop(0, count):
                    factors[index] = Item(task, first + index).previous(0).address
                is_zero = where((step == 0) & (worker.state_tensor("entering", 0) == 0), 1, 0)
                recurrent.multiply(factors, count, worker.buffers["products"], args.products_pitch, is_zero=is_zero)
                for index in loop(0, count):
                    _run_cell(Item(task, first + index), index)
                worker.barrier.wait()
                if config.projects:
                    _project(task, projection, first, count)
                    worker.barrier.wait()
        task.leave()


class Item:
    """Where one step of one sequence reads and writes."""

    def __init__(self, task: Task, index: Value) -> None:
        self.task, self.worker, self.index, args, tables = (
            task,
            task.worker,
            index,
            task.worker.args,
            task.worker.tables,
        )
        self.row, self.ahead, self.member = (tables[name][index] for name in ("rows", "rows_ahead", "members"))
        self.buffer, self.restarts = tables["buffers"][self.member], tables["restarts"][index] != 0
        self.next_buffer = (
            where(args.team > 1, args.group_size * self.worker.config.states * args.pitch, 0) - self.buffer
        )
        self.record = self.worker.row_of(self.worker.tensors["record"], self.row, task.direction, args.record_pitch)

    def previous(self, state: int) -> Floats:
        held = self.task.states_of(self.member) + (self.buffer + state * self.worker.args.pitch)
        if state == self.worker.config.kept_state:
            return held
        return Floats(where(self.restarts, self.worker.buffers["zeros"].address, held.address))

    def writer(self, state: int) -> Any:
        """A function of (unit, value, count) that puts a new state wherever it is wanted."""
        following = self.task.states_of(self.member) + (self.next_buffer + state * self.worker.args.pitch)
        rows = _result_rows(self.task, self.row, state)

        def write(unit: Value, value: Value, count: Value) -> None:
            following.store(unit, value)
            for row in rows:
                row.store(unit, value, count)
                row.prefetch(self.ahead * self.worker.width_of(state) + unit)

        return write

    def finish(self) -> None:
        self.worker.tables["buffers"][self.member] = self.next_buffer


def _result_rows(task: Task, row: Value, state: int) -> list[Floats]:
    """A state's rows of y and of its history. A Cell class has no y, so that goes to scratch memory."""
    worker, config = task.worker, task.worker.config
    unread = worker.buffers["scratch"] + len(config.passes.rows) * worker.args.pitch
    addresses = [worker.tensors["output"]] * (state == config.output) + [
        worker.state_tensor("histories", state)
    ] * config.all_states
    return [worker.row_of(address, row, task.direction, worker.width_of(state), unread) for address in addresses]


def _clear_padding(task: Task, row: Value) -> None:
    worker = task.worker
    for state in range(worker.config.states):
        for result in _result_rows(task, row, state):
            result.fill(*worker.range_of(state))
    if worker.config.saves:  # the weights' gradients multiply it, by zero
        with when(worker.member == 0):
            pitch = worker.args.record_pitch
            worker.row_of(worker.tensors["record"], row, task.direction, pitch).fill(0, pitch)


def _multiply_inputs(task: Task, chunk: Chunk, matrix: Matrix) -> None:
    worker, args = task.worker, task.worker.args
    products, (start, stop), x = worker.buffers["input_products"], worker.units, tensor(worker.tensors["x"])
    for has_matrix in either(args.input_size > 0):
        for item in loop(0, chunk.items):
            row = x + worker.tables["rows"][item] * (args.input_size if has_matrix else args.hidden)
            if not has_matrix:
                bias = worker.weight(task.direction, WEIGHTS.index("input_bias"))
                for gate in loop(0, worker.config.gates):
                    own = products + (item * args.products_pitch + gate * (stop - start) - start)
                    for unit, count in vectors_in(start, stop):
                        added = tensor(bias).load(gate * args.hidden + unit, where(bias == 0, 0, count))
                        own.store(unit, row.load(unit, count) + added)
                continue
            room = worker.buffers["inputs"] + item * args.input_size
            worker.tables["factors"][item] = row.as_computed(args.input_size, room).address
        if has_matrix:
            matrix.multiply(worker.tables["factors"], chunk.items, products, args.products_pitch)


def _run_cell(item: Item, index: Value) -> None:
    worker, args, config, direction = item.worker, item.worker.args, item.worker.config, item.task.direction
    start, stop = worker.units

    def by_gate(name: str, line: Value) -> list[Floats]:
        return [
            worker.buffers[name] + (line * args.products_pitch + gate * (stop - start) - start)
            for gate in range(config.gates)
        ]

    terms: list[list[Floats]] = [[own] for own in by_gate("input_products", item.index)] + [
        [] for _ in range(config.gates, config.slots)
    ]
    for slot, product in zip(config.recurrent_slots, by_gate("products", index), strict=True):
        terms[slot].append(product)
    loaders: list[Any] = [partial(_sum_of, own) for own in terms]
    if config.masks:
        loaders[config.gates] = worker.row_of(worker.tensors["mask"], item.row, direction, args.hidden).load
    loaders += [tensor(worker.weight(direction, len(WEIGHTS) + vector)).load for vector in range(config.vectors)]
    loaders += [partial(_sum_of, [item.previous(state)]) for state in range(config.states)]
    nodes = (*inputs("pre", config.slots + config.vectors), *inputs("state", config.states))

    writers = [item.writer(state) for state in range(config.states)]
    columns = [slot * args.hidden for slot in range(config.slots)] + [*map(worker.record_column, range(config.states))]
    for unit, count, results in config.passes.run(
        dict(zip(nodes, loaders, strict=True)), start, stop, worker.buffers["scratch"], args.pitch
    ):
        for state in range(config.projects, config.states):
            writers[state](unit, results[state], count)
        saved = list(zip(columns, results[config.states :], strict=False))
        if config.projects:  # h is then the projection's to write and to save
            worker.buffers["between"].store(index * args.pitch + unit, results[0])
            saved[config.slots : config.slots + 1] = [(args.unprojected_column, results[0])] * config.saves
        for column, value in saved:
            item.record.store(column + unit, value, count)
            item.record.prefetch(item.ahead * args.record_pitch + column + unit)
    if config.saves and config.passes.rounds:  # backward reduces again, but an operator's results must be repeatable
        item.record.fill(args.statistics_column, args.record_pitch)
    if not config.projects:
        item.finish()


def _sum_of(terms: list[Floats], unit: Value, count: Value) -> Value:
    first, *others = (term.load(unit) for term in terms)
    return sum(others, first)


def _project(task: Task, matrix: Matrix, first: Value, items: Value) -> None:
    worker, args, (start, stop) = task.worker, task.worker.args, task.worker.outputs
    for index in loop(0, items):
        worker.tables["factors"][index] = (worker.buffers["between"] + index * args.pitch).address
    matrix.multiply(worker.tables["factors"], items, worker.buffers["products"], args.products_pitch)
    for index in loop(0, items):
        item = Item(task, first + index)
        write, previous = item.writer(0), item.previous(0)
        for unit, count in vectors_in(start, stop):
            if worker.config.saves:
                item.record.store(args.output_column + unit, previous.load(unit), count)
            write(unit, worker.buffers["products"].load(index * args.products_pitch + unit - start), count)
        item.finish()
