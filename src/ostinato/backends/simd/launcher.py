"""Launching a scan: its constants, its workspace and its addresses."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ostinato.backends.interface import Scan, ScanArgs
from ostinato.backends.problem import Problem
from ostinato.backends.simd import worker
from ostinato.backends.simd.backward import write_backward
from ostinato.backends.simd.cell import backward_passes, forward_passes
from ostinato.backends.simd.compiler import compiled
from ostinato.backends.simd.cpu import LINE_BYTES, Cpu, computed_in
from ostinato.backends.simd.forward import write_forward
from ostinato.backends.simd.plan import SimdPlan
from ostinato.backends.simd.products import IN_PLACE, KEPT, STREAMED, room_for, write_product
from ostinato.backends.simd.tensors import launch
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
    """With room for a vector past the end. An odd number of lines spreads the rows over all the cache's sets."""
    return (ceil_div(width, worker.UNIT_GRAIN) + 1 | 1) * worker.UNIT_GRAIN


class SimdScan(Scan):
    fuses_input = True

    def __init__(self, layer: Layer, problem: Problem, plan: SimdPlan, cpu: Cpu, threads: int) -> None:
        self.layer, self.problem, self.plan, self.cpu, self.threads = layer, problem, plan, cpu, threads
        self._launch = lru_cache(maxsize=64)(self._new_launch)

    def __call__(self, args: ScanArgs) -> Tensor | None:
        layer, sequences, first, sums = self.layer, args.sequences, args.weights[0], None
        if self.problem.backward and (
            first.vectors or first.input_bias is not None or first.recurrent_bias is not None
        ):
            sums = args.like.new_zeros(
                (self.plan.teams, layer.directions, sum(layer.summed_sizes)), dtype=computed_in(layer.dtype)
            )
        pitches = (0 if own is None else own.shape[-1] for own in (args.record, args.gradients))
        sizes = sequences.steps, sequences.step_stride, sequences.batch_stride, args.first_slot, *pitches
        run, workspace_bytes = self._launch(self.plan, args.histories is not None, *sizes)
        tensors = [
            *(args.x, args.output, args.record, args.gradients),
            *(args.mask, sequences.lengths, sequences.resets, sequences.offsets, sums),
            *args.entering,
            *args.leaving,
            *(args.histories or [None] * layer.cell.states),
            *(weight for own in args.weights for weight in (*own[:3], *(*own.matrices, None)[:2], *own.vectors)),
        ]
        launch(
            run,
            args.like,
            workspace_bytes,
            tensors,
            [args.gradients] if self.problem.backward else [args.output, args.record],
        )
        return sums

    def _new_launch(self, plan: SimdPlan, all_states: bool, *sizes: int) -> tuple[Callable[..., Any], int]:
        """A function of the addresses, and the bytes of its workspace."""
        layer, backward = self.layer, self.problem.backward
        config = config_of(layer, backward, self.problem.saves, all_states)
        entry = compiled(write_backward if backward else write_forward, self.cpu, layer.dtype, config)
        names = ("steps", "step_stride", "batch_stride", "first_slot", "record_pitch", "gradient_pitch")
        constants = (
            dict(zip(names, sizes, strict=True)) | self._layer_constants() | self._sharing(plan, config, sizes[0])
        )
        count = (
            len(worker.TENSORS)
            + len(worker.OF_STATES) * config.states
            + layer.directions * (len(worker.WEIGHTS) + config.vectors)
        )
        run = launcher(entry, worker.CONSTANTS, constants, count)

        def run_or_retry(*addresses: int) -> None:
            if run(*addresses):  # there are too few threads for teams
                alone, size = self._launch(replace(plan, team=1), all_states, *sizes)
                alone((workspace := torch.empty(size, dtype=torch.uint8, device="cpu")).data_ptr(), *addresses[1:])
                del workspace

        return run_or_retry if plan.team > 1 else run, constants["workspace_bytes"]

    def _layer_constants(self) -> dict[str, int]:
        layer, record = self.layer, self.layer.record
        return {
            "product": compiled(write_product, self.cpu, layer.dtype),
            "threads": self.threads,
            "batch": self.problem.batch,
            "input_size": layer.input_size,
            "hidden": layer.hidden_size,
            "width": layer.output_size,
            "directions": layer.directions,
            "reverse": layer.reverse,
            "projected_column": record.projected,
            "output_column": record.states[0],
            "memory_column": record.states[0] + rounded_up(layer.output_size),
            "memory_stride": rounded_up(layer.hidden_size),
            "unprojected_column": record.unprojected,
            "statistics_column": record.statistics,
        }

    def _sharing(self, plan: SimdPlan, config: worker.ScanConfig, steps: int) -> dict[str, int]:
        """The constants that follow from the plan, with each buffer's offset in bytes."""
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

        def room(columns: int, depth: int, reading: int) -> int:
            return room_for(columns, depth, reading, self.cpu.lanes(layer.dtype), self.cpu.tile[1])

        copies = 2 if plan.team > 1 else 1
        elements = {
            "states": (1 if backward else copies) * group * config.states * pitch,
            "between": group * pitch * config.projects,
            "operands": copies * group * operand_pitch * backward,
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
        found = {"teams": plan.teams, "team": plan.team, "workers": plan.teams * plan.team, "groups": plan.groups}
        found |= {"group_size": group, "capacity": capacity, "reading": reading, "input_reading": input_reading}
        found |= {"pitch": pitch, "products_pitch": products_pitch, "operand_pitch": operand_pitch}
        for names, total in ((worker.SHARED, "team_bytes"), (worker.PRIVATE, "member_bytes")):
            offsets = accumulate((rounded_up(elements[name] * itemsize, FLAG_BYTES) for name in names), initial=0)
            found |= dict(zip((*names, total), offsets, strict=True))
        each_team = found["team_bytes"] + plan.team * (FLAG_BYTES + found["member_bytes"])
        return found | {"workspace_bytes": LINE_BYTES + plan.teams * each_team}
