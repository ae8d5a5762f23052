"""The backward scan, whose states are gradients.

A step runs the cell's derivative on the member's units, waits for the team, and multiplies all the gates' gradients
by the member's columns of the transposed weights. Those gradients alternate between two buffers.
"""

from functools import partial
from typing import Any

from ostinato.backends.simd.language import Value, loop, when, where
from ostinato.backends.simd.memory import Floats, tensor, vectors_in
from ostinato.backends.simd.products import Matrix
from ostinato.backends.simd.threads import write_entry
from ostinato.backends.simd.worker import CONSTANTS, WEIGHTS, ScanConfig, Task, Worker, clear_flags
from ostinato.cells.graph import inputs


def write_backward(config: ScanConfig) -> None:
    write_entry(CONSTANTS, lambda args, index: _scan(Worker(args, index, config)), clear_flags)


def _scan(worker: Worker) -> None:
    args, config, factors = worker.args, worker.config, worker.tables["factors"]
    recurrent, projection = Matrix(args.product), Matrix(args.product)

    def describe_matrices(direction: Value) -> None:
        worker.describe(recurrent, "recurrent", direction, worker.outputs, config.gates * args.hidden, is_backward=True)
        if config.projects:
            worker.describe(projection, "projection", direction, worker.units, args.width, is_backward=True)

    for task in worker.tasks(describe_matrices):
        task.enter()
        for chunk in task.chunks(True, partial(_clear_padding, task)):
            worker.buffers["bias_sums"].fill(0, (config.slots + config.vectors) * args.pitch)
            for step, first, count in chunk.steps():
                if config.projects:
                    _unproject(task, projection, first, count)
                operands = (
                    worker.buffers["operands"] + worker.barrier.passed.value % 2 * args.group_size * args.operand_pitch
                )
                for index in loop(0, count):
                    factors[index] = (operand := operands + index * args.operand_pitch).address
                    _run_cell(task, first + index, index, operand)
                worker.barrier.wait()
                is_unread = where((step + 1 == task.steps) & (worker.state_tensor("leaving", 0) == 0), 1, 0)
                recurrent.multiply(factors, count, worker.buffers["products"], args.products_pitch, is_zero=is_unread)
                for index in loop(0, count):
                    _add_product(task, first + index, index)
            with when(worker.tensors["sums"] != 0):
                _add_bias_sums(task)
        task.leave()


def _gradients_row(task: Task, row: Value) -> Floats:
    return task.worker.row_of(task.worker.tensors["gradients"], row, task.direction, task.worker.args.gradient_pitch)


def _clear_padding(task: Task, row: Value) -> None:
    with when(task.worker.member == 0):
        _gradients_row(task, row).fill(0, task.worker.args.output_column)


def _load_and_prefetch(row: Floats, ahead: Value, unit: Value, count: Value) -> Value:
    row.prefetch(ahead + unit)
    return row.load(unit, count)


def _state_gradient(task: Task, item: Value, state: int) -> Any:
    """A function of (unit, count): what the later steps have left, and what comes from y and the state's history."""
    worker, config, row = task.worker, task.worker.config, task.worker.tables["rows"][item]
    carried = task.states_of(worker.tables["members"][item]) + state * worker.args.pitch
    addresses = [worker.tensors["output"]] * (state == config.output) + [
        worker.state_tensor("histories", state)
    ] * config.all_states
    given = [
        worker.row_of(address, row, task.direction, worker.width_of(state), worker.buffers["zeros"])
        for address in addresses
    ]
    ahead = worker.tables["rows_ahead"][item] * worker.width_of(state)
    return lambda unit, count: sum((_load_and_prefetch(own, ahead, unit, count) for own in given), carried.load(unit))


def _unproject(task: Task, matrix: Matrix, first: Value, items: Value) -> None:
    """Leaves the gradient of the cell's first result among the products."""
    worker, args = task.worker, task.worker.args
    for index in loop(0, items):
        shared, gradient = worker.buffers["between"] + index * args.pitch, _state_gradient(task, first + index, 0)
        kept = _gradients_row(task, worker.tables["rows"][first + index]) + args.projected_column
        worker.tables["factors"][index] = shared.address
        for unit, count in vectors_in(*worker.outputs):
            shared.store(unit, value := gradient(unit, count))
            kept.store(unit, value, count)
    worker.barrier.wait()
    matrix.multiply(worker.tables["factors"], items, worker.buffers["products"], args.products_pitch)


def _run_cell(task: Task, item: Value, index: Value, operand: Floats) -> None:
    worker, args, config, (start, stop) = task.worker, task.worker.args, task.worker.config, task.worker.units
    row, summed = worker.tables["rows"][item], config.slots + config.vectors
    record, gradients = (
        worker.row_of(worker.tensors["record"], row, task.direction, args.record_pitch),
        _gradients_row(task, row),
    )
    ahead = worker.tables["rows_ahead"][item] * args.record_pitch
    loaders: list[Any] = [
        partial(_load_and_prefetch, record + slot * args.hidden, ahead) for slot in range(config.slots)
    ]
    loaders += [tensor(worker.weight(task.direction, len(WEIGHTS) + vector)).load for vector in range(config.vectors)]
    loaders += [
        partial(_load_and_prefetch, record + worker.record_column(state), ahead) for state in range(config.states)
    ]
    loaders += [_state_gradient(task, item, state) for state in range(config.states)]
    if config.projects:
        loaders[-config.states] = (worker.buffers["products"] + (index * args.products_pitch - start)).load
    nodes = (*inputs("pre", summed), *inputs("state", config.states), *inputs("state_gradients", config.states))
    carried, sums = task.states_of(worker.tables["members"][item]), worker.buffers["bias_sums"]

    for unit, count, results in config.passes.run(
        dict(zip(nodes, loaders, strict=True)), start, stop, worker.buffers["scratch"], args.pitch
    ):
        for slot in range(config.slots):
            gradients.store(slot * args.hidden + unit, results[slot], count)
        for gate, slot in enumerate(config.recurrent_slots):
            operand.store(gate * args.hidden + unit, results[slot], count)
        for place in range(summed):
            sums.store(place * args.pitch + unit, sums.load(place * args.pitch + unit) + results[place])
        for state in range(config.projects, config.states):
            carried.store(state * args.pitch + unit, results[summed + state])


def _add_product(task: Task, item: Value, index: Value) -> None:
    worker, args, (start, stop) = task.worker, task.worker.args, task.worker.outputs
    carried = task.states_of(worker.tables["members"][item])
    for unit, _ in vectors_in(start, stop):
        product = worker.buffers["products"].load(index * args.products_pitch + unit - start)
        carried.store(unit, product if worker.config.projects else product + carried.load(unit))
    with when(worker.tables["restarts"][item] != 0):
        for state in (own for own in range(worker.config.states) if own != worker.config.kept_state):
            (carried + state * args.pitch).fill(*worker.range_of(state))


def _add_bias_sums(task: Task) -> None:
    """A chunk's sums join the team's, so that a long sequence's small terms are not lost."""
    worker, args, config = task.worker, task.worker.args, task.worker.config
    places = (*range(config.gates), *config.recurrent_slots, *range(config.slots, config.slots + config.vectors))
    totals = (
        Floats(worker.tensors["sums"]) + (worker.team * args.directions + task.direction) * len(places) * args.hidden
    )
    for unit, count in vectors_in(*worker.units):
        for section, place in enumerate(places):
            own = totals + section * args.hidden
            own.store(unit, own.load(unit, count) + worker.buffers["bias_sums"].load(place * args.pitch + unit), count)
