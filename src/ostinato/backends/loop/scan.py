"""The scans as PyTorch operations, for any device and dtype. Autograd can differentiate the forward one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato.backends.blas import matmul
from ostinato.backends.interface import Scan, ScanArgs
from ostinato.cells.tracing import trace
from ostinato.spec.layer import Layer, Precision
from ostinato.spec.network import Weights
from ostinato.spec.sequences import Sequences

States = tuple[Tensor, ...]


class Grid:
    """A batch seen as [steps, batch, width], whatever its layout."""

    def __init__(self, sequences: Sequences, device: torch.device) -> None:
        self.sequences = sequences
        self.coordinates = sequences.coordinates(device)
        every_row = torch.ones(sequences.rows, 1, dtype=torch.bool, device=device)
        active = sequences.active_rows(device)
        self.is_ragged = active is not None or sequences.offsets is not None
        self.active = self._scatter(every_row if active is None else active)

    def _scatter(self, rows: Tensor) -> Tensor:
        grid = rows.new_zeros(self.sequences.steps, self.sequences.batch, rows.shape[-1])
        return grid.index_put(self.coordinates, rows)

    def spread(self, data: Tensor) -> Tensor:
        """From the batch's own layout, with zeros for padding."""
        return torch.where(self.active, self._scatter(data.reshape(self.sequences.rows, -1)), 0)

    def collect(self, steps: Sequence[Tensor]) -> Tensor:
        """To the batch's rows, with zeros for padding."""
        return torch.where(self.active, torch.stack(list(steps)), 0)[self.coordinates]

    def restarts(self, is_reversed: int) -> Tensor | None:
        """Where the states are zeroed before the step."""
        if self.sequences.resets is None:
            return None
        marked = self._scatter(self.sequences.resets.reshape(-1, 1)) & self.active
        return torch.cat([marked[1:], torch.zeros_like(marked[:1])]) if is_reversed else marked

    def hold(self, step: int, new: States, old: States) -> States:
        if not self.is_ragged:
            return new
        return tuple(torch.where(self.active[step], *pair) for pair in zip(new, old, strict=True))


def _cleared(states: States, restarts: Tensor | None, step: int, kept: int) -> States:
    if restarts is None:
        return states
    return tuple(
        state if index == kept else torch.where(restarts[step], 0, state) for index, state in enumerate(states)
    )


def _as_tensors(gradients: Sequence[Tensor | float], like: Tensor) -> States:
    """A structural zero comes as a number."""
    return tuple(each if isinstance(each, Tensor) else torch.full_like(like, each) for each in gradients)


class LoopScan(Scan):
    """`differentiable` makes the forward scan use only operations that autograd and `torch.func` can follow."""

    fuses_input = True

    def __init__(self, layer: Layer, differentiable: bool = False, in_float64: bool = False) -> None:
        self.layer = layer
        self.cell = trace(layer.cell)
        self.differentiable = differentiable
        self.dtype = torch.promote_types(layer.dtype, torch.float64 if in_float64 else torch.float32)

    def __call__(self, args: ScanArgs) -> Tensor | None:
        if args.gradients is not None:
            return self._backward(args, args.gradients)
        output, finals, histories = self.forward(args, args.histories is not None)
        for target, values in zip((args.output, *(args.histories or ())), (output, *histories), strict=True):
            if target is not None:
                target.copy_(values.view_as(target))
        self._leave(args, finals)
        return None

    def forward(self, args: ScanArgs, all_states: bool) -> tuple[Tensor, list[States], States]:
        """The output [rows, directions * width], each direction's final states, and the histories if wanted."""
        assert args.x is not None
        grid, chosen = Grid(args.sequences, args.x.device), self.layer.cell.output
        x = grid.spread(args.x).to(self.dtype)
        passes = [self._forward_direction(args, grid, x, direction) for direction in range(self.layer.directions)]

        def history(index: int) -> Tensor:
            own = [grid.collect([states[index] for states in steps]) for steps, _ in passes]
            return torch.cat(own, 1).to(self.layer.dtype)

        histories = tuple(map(history, range(self.layer.cell.states * all_states)))
        return history(chosen), [final for _, final in passes], histories

    def _forward_direction(self, args: ScanArgs, grid: Grid, x: Tensor, direction: int) -> tuple[list[States], States]:
        """The states after each step, and at the end."""
        cell, weights, is_reversed = self.layer.cell, self._widened(args, direction), self._is_reversed(direction)
        if self.layer.is_fed:
            products = x.chunk(self.layer.directions, 2)[direction]
            products = products if weights.input_bias is None else products + weights.input_bias
        else:
            products = self.input_products(x.flatten(0, 1), weights).unflatten(0, x.shape[:2])
        if args.mask is not None:
            products = torch.cat([products, grid.spread(args.mask[:, direction]).to(self.dtype)], 2)
        inputs, restarts = products.unbind(), grid.restarts(is_reversed)
        states = self._enter(args, direction, x.device)
        vectors = tuple(vector.expand(x.shape[1], -1) for vector in weights.vectors)
        outputs, records = [], []
        for step in range(len(inputs))[:: -1 if is_reversed else 1]:
            before = _cleared(states, restarts, step, cell.kept_state)
            slots = self.slots(inputs[step], before, weights)
            pre, read = (*slots, *vectors), before
            if self.differentiable:  # a slope that is not finite in the padding must not reach the weights
                pre, read = (grid.hold(step, own, tuple(map(Tensor.detach, own))) for own in (pre, read))
            unprojected, new = self.advance(pre, read, weights)
            states = grid.hold(step, new, states)
            outputs.append(states)
            if args.saves:
                records.append((torch.cat(slots, 1), *before, *([unprojected] if self.layer.proj_size else [])))
        if is_reversed:
            outputs.reverse()
            records.reverse()
        if args.saves and args.record is not None:
            layout = self.layer.record
            args.record[:, direction, layout.statistics :] = 0
            for column, steps in zip((0, *layout.states, layout.unprojected), zip(*records, strict=True), strict=False):
                args.record[:, direction, column : column + steps[0].shape[1]] = grid.collect(steps)
        return outputs, states

    def slots(self, inputs: Tensor, states: States, weights: Weights) -> list[Tensor]:
        """A step's pre-activations, from its input products and the states that enter it."""
        cell = self.layer.cell
        slots = list(inputs.chunk(cell.inputs, 1))
        recurrent = self._linear(states[0], weights.matrices[0], weights.recurrent_bias).chunk(cell.gates, 1)
        for slot, product in zip(self.cell.recurrent_slots, recurrent, strict=True):
            if slot < cell.gates:
                slots[slot] = slots[slot] + product
            else:  # the cell reads this product by itself, and such slots come last
                slots.append(product)
        return slots

    def advance(self, pre: States, states: States, weights: Weights) -> tuple[Tensor, States]:
        """The rest of a step, from its slots and the cell's vectors: the cell's first result, and the new states."""
        unprojected, *memory = self.cell.step(pre, states)
        output = unprojected if not self.layer.proj_size else self._linear(unprojected, weights.matrices[1])
        return unprojected, (output, *memory)

    def _backward(self, args: ScanArgs, gradients: Tensor) -> Tensor:
        grid = Grid(args.sequences, gradients.device)
        results = [self._backward_direction(args, grid, gradients, d) for d in range(self.layer.directions)]
        self._leave(args, [states for states, _ in results])
        return torch.stack([bias_sums for _, bias_sums in results])[None]

    def _backward_direction(
        self, args: ScanArgs, grid: Grid, gradients: Tensor, direction: int
    ) -> tuple[States, Tensor]:
        assert args.record is not None
        layer, layout, hidden = self.layer, self.layer.record, self.layer.hidden_size
        weights, is_reversed = self._widened(args, direction), self._is_reversed(direction)
        record, restarts = grid.spread(args.record[:, direction]).to(self.dtype), grid.restarts(is_reversed)
        slots = record[..., : self.cell.slots * hidden].chunk(self.cell.slots, -1)
        pre = (*slots, *(vector.expand_as(slots[0]) for vector in weights.vectors))
        slopes = self.cell.slopes(pre, tuple(record[..., column : column + hidden] for column in layout.states))
        given = [
            (index, grid.spread(gradient).chunk(layer.directions, -1)[direction])
            for index, gradient in ((layer.cell.output, args.output), *enumerate(args.histories or ()))
            if gradient is not None
        ]
        states = self._enter(args, direction, gradients.device)
        slot_steps, output_steps = [], []
        for step in range(len(record))[:: 1 if is_reversed else -1]:
            after = list(states)
            for index, gradient in given:
                after[index] = after[index] + gradient[step]
            output = after[0]
            unprojected = output if not layer.proj_size else self._product(output, weights.matrices[1], False)
            of_pre, of_states = self.cell.pullback(tuple(slope[step] for slope in slopes), (unprojected, *after[1:]))
            of_pre, memory, direct = (
                _as_tensors(of_pre, unprojected),
                _as_tensors(of_states[1:], unprojected),
                of_states[0],
            )
            of_products = torch.cat([of_pre[slot] for slot in self.cell.recurrent_slots], 1)
            before = (self._product(of_products, weights.matrices[0], False) + direct, *memory)
            states = _cleared(grid.hold(step, before, states), restarts, step, layer.cell.kept_state)
            slot_steps.append(torch.cat(of_pre, 1))
            output_steps.append(output)
        order = slice(None, None, 1 if is_reversed else -1)
        of_all = grid.collect(slot_steps[order])
        gradients[:, direction, : len(slots) * hidden] = of_all[:, : len(slots) * hidden]
        if layer.proj_size:
            gradients[:, direction, layout.projected :][:, : layer.proj_size] = grid.collect(output_steps[order])
        sums = of_all.sum(0).chunk(len(pre))
        biases = [*sums[: layer.cell.gates], *(sums[slot] for slot in self.cell.recurrent_slots)]
        return states, torch.cat([*biases, *sums[len(slots) :]])

    def _is_reversed(self, direction: int) -> bool:
        return self.layer.reverse or (direction > 0 and not self.layer.is_fed)

    def _widened(self, args: ScanArgs, direction: int) -> Weights:
        *singles, matrices, vectors = args.weights[direction]
        widened: list[Any] = [None if own is None else own.to(self.dtype) for own in singles]
        return Weights._make([*widened, *(tuple(own.to(self.dtype) for own in each) for each in (matrices, vectors))])

    def _enter(self, args: ScanArgs, direction: int, device: torch.device) -> States:
        batch = args.sequences.batch
        return tuple(
            torch.zeros(batch, width, dtype=self.dtype, device=device)
            if states is None
            else states.reshape(-1, batch, width)[args.first_slot + direction].to(self.dtype)
            for states, width in zip(args.entering, self.layer.state_sizes, strict=True)
        )

    def _leave(self, args: ScanArgs, directions: list[States]) -> None:
        for slot, states in enumerate(directions, args.first_slot):
            for target, state in zip(args.leaving, states, strict=True):
                if target is not None:
                    target.view(-1, *state.shape)[slot] = state

    def input_products(self, x: Tensor, weights: Weights) -> Tensor:
        if weights.input_matrix is not None:
            return self._linear(x, weights.input_matrix, weights.input_bias)
        repeated = x.repeat(1, self.layer.cell.gates)
        return repeated if weights.input_bias is None else repeated + weights.input_bias

    def _linear(self, operand: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        product = self._product(operand, weight, True)
        return product if bias is None else product + bias

    def _product(self, operand: Tensor, weight: Tensor, transposed: bool) -> Tensor:
        if self.differentiable:
            return operand @ (weight.T if transposed else weight)
        result = operand.new_empty(len(operand), weight.shape[0 if transposed else 1])
        precision: Precision = "exact" if self.layer.precision == "exact" else "tf32"
        matmul(result, operand.contiguous(), weight, precision, transpose_right=transposed)
        return result
