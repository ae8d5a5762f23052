"""Launching a scan: its constants, its workspace and its addresses."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from ostinato.backends.interface import Scan, ScanArgs
from ostinato.backends.problem import Problem
from ostinato.backends.simd import worker
from ostinato.backends.simd.backward import write_backward
from ostinato.backends.simd.cell import backward_passes, forward_passes
from ostinato.backends.simd.compiler import compiled
from ostinato.backends.simd.cpu import LINE_BYTES, Cpu, computed_in
from ostinato.backends.simd.forward import write_forward
from ostinato.backends.simd.packing import IN_PLACE, KEPT, STREAMED, room_for
from ostinato.backends.simd.plan import SimdPlan
from ostinato.backends.simd.products import write_product
from ostinato.backends.simd.tensors import laid_out, launch, with_retry
from ostinato.backends.simd.threads import FLAG_BYTES, launcher
from ostinato.cells.tracing import trace
from ostinato.spec.layer import Layer
from ostinato.spec.sizes import ceil_div, rounded_up

CHUNK_ITEMS = 48  # enough rows to repay reading the input weights, and few enough to leave the recurrent ones in L2


def config_of(layer: Layer, backward: bool, saves: bool, all_states: bool) -> worker.ScanConfig:
    cell, traced = layer.cell, trace(layer.cell)
    passes = backward_passes(cell) if backward else forward_passes(cell, saves)
    sizes = cell.gates, cell.states, traced.slots, traced.recurrent_slots, int(cell.masks), len(cell.vectors)
    return worker.ScanConfig(passes, *sizes, cell.output, cell.kept_state, layer.proj_size > 0, saves, all_states)


def _padded(width: int) -> int:
    """With room for a vector past the end. An odd number of lines spreads long rows over all the cache's sets."""
    lines = ceil_div(width, worker.UNIT_GRAIN) + 1
    return (lines | (lines > 8)) * worker.UNIT_GRAIN


class SimdScan(Scan):
    fuses_input = True

    def __init__(self, layer: Layer, problem: Problem, plan: SimdPlan, cpu: Cpu, threads: int) -> None:
        self.layer, self.problem, self.plan, self.cpu, self.threads = layer, problem, plan, cpu, threads
        self._launch = lru_cache(maxsize=256)(self._new_launch)

    def __call__(self, args: ScanArgs) -> Tensor | None:
        layer, sequences, first, sums = self.layer, args.sequences, args.weights[0], None
        if self.problem.backward and (first.vectors or not (first.input_bias is first.recurrent_bias is None)):
            shape = self.plan.teams, layer.directions, sum(layer.summed_sizes)
            sums = args.like.new_zeros(shape, dtype=computed_in(layer.dtype))
        pitches = (0 if own is None else own.shape[-1] for own in (args.record, args.gradients))
        of_call = sequences.steps, sequences.step_stride, sequences.batch_stride, args.first_slot, *pitches
        run, workspace_bytes = self._launch(self.plan, args.histories is not None, of_call)
        tensors = [args.x, args.output, args.record, args.gradients, args.mask]
        tensors += [sequences.lengths, sequences.resets, sequences.offsets, sums]
        tensors += [*args.entering, *args.leaving, *(args.histories or [None] * layer.cell.states)]
        tensors += [each for own in args.weights for each in (*own[:3], *(*own.matrices, None)[:2], *own.vectors)]
        fresh = [args.gradients] if self.problem.backward else [args.output, args.record]
        launch(run, args.like, workspace_bytes, tensors, fresh)
        return sums

    def _new_launch(self, plan: SimdPlan, all_states: bool, of_call: tuple[int, ...]) -> tuple[Callable[..., Any], int]:
        """A function of the addresses, and the bytes of its workspace."""
        layer, backward, workers = self.layer, self.problem.backward, plan.teams * plan.team
        config = config_of(layer, backward, self.problem.saves, all_states)
        entry = compiled(write_backward if backward else write_forward, self.cpu, layer.dtype, config)
        constants = dict(zip(worker.OF_CALL, of_call, strict=True)) | self._of_layer()
        constants |= self._of_plan(plan, config, constants["steps"])
        tensors = len(worker.TENSORS) - 1 + len(worker.OF_STATES) * config.states
        tensors += layer.directions * (len(worker.WEIGHTS) + config.vectors)
        run = launcher(entry, worker.CONSTANTS, constants, tensors, self.threads, workers, plan.team)
        size = LINE_BYTES + plan.teams * constants["team_bytes"] + workers * (FLAG_BYTES + constants["member_bytes"])
        alone = partial(self._launch, replace(plan, team=1), all_states, of_call)
        return with_retry(run, alone) if plan.team > 1 else run, size

    def _of_layer(self) -> dict[str, int]:
        layer, record, product = self.layer, self.layer.record, compiled(write_product, self.cpu, self.layer.dtype)
        sizes = self.problem.batch, layer.input_size, layer.hidden_size, layer.output_size, layer.directions
        memory = record.states[0] + rounded_up(layer.output_size)
        columns = record.projected, record.states[0], memory, record.unprojected, record.statistics
        values = product, *sizes, layer.reverse, rounded_up(layer.hidden_size), *columns
        return dict(zip((*worker.OF_LAYER, *worker.COLUMNS), values, strict=True))

    def _of_plan(self, plan: SimdPlan, config: worker.ScanConfig, steps: int) -> dict[str, int]:
        layer, backward, itemsize = self.layer, self.problem.backward, computed_in(self.layer.dtype).itemsize
        group, hidden, width = ceil_div(self.problem.batch, plan.groups), layer.hidden_size, layer.output_size
        units, outputs = (min(own, rounded_up(ceil_div(own, plan.team), worker.UNIT_GRAIN)) for own in (hidden, width))
        capacity, columns = group * min(steps, ceil_div(CHUNK_ITEMS, group)), units * (1 if backward else config.gates)
        is_one_task = plan.teams >= layer.directions * plan.groups or plan.groups == 1
        reading, input_reading = (
            IN_PLACE if plan.is_in_place else STREAMED if is_one_task and is_used_once else KEPT
            for is_used_once in (steps == 1, steps * group <= capacity)
        )
        pitch, products_pitch, operand_pitch = map(_padded, (hidden, max(columns, outputs), layer.gate_size))
        room, copies = partial(room_for, cpu=self.cpu, dtype=layer.dtype), 2 if plan.team > 1 else 1
        shared = {
            "states": (1 if backward else copies) * group * config.states * pitch,
            "between": group * pitch * config.projects,
            "operands": copies * group * operand_pitch * backward,
        }
        private = {
            "tables": len(worker.TABLES) * (capacity + 1) * 8 // itemsize,
            "zeros": config.states * pitch,
            "scratch": (len(config.passes.rows) + 1) * pitch,
            "inputs": capacity * layer.input_size * (layer.dtype.itemsize == 2 and not backward),
            "input_products": capacity * products_pitch * (not backward),
            "products": group * products_pitch,
            "bias_sums": (config.slots + config.vectors) * pitch * backward,
            "input_room": room(columns, layer.input_size, input_reading) * (not backward),
            "recurrent_room": room(outputs, layer.gate_size, reading) if backward else room(columns, width, reading),
            "projection_room": room(*((units, width) if backward else (outputs, hidden)), reading) * config.projects,
        }
        found = {"teams": plan.teams, "groups": plan.groups, "group_size": group, "capacity": capacity}
        found |= {"reading": reading, "input_reading": input_reading}
        found |= {"pitch": pitch, "products_pitch": products_pitch, "operand_pitch": operand_pitch}
        return found | laid_out(shared, itemsize, "team_bytes") | laid_out(private, itemsize, "member_bytes")
