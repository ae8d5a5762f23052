"""The scans as PyTorch operations, for any device and dtype. Autograd can differentiate the forward one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ostinato.cells.tracing import trace
from ostinato.layer import Layer, Precision, Scan, Sweep
from ostinato.matmul import matmul
from ostinato.network import Weights
from ostinato.sequences import Sequences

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


def _cleared(states: States, restarts: Tensor | None, step: int, kept: int = -1) -> States:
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

    def __call__(self, sweep: Sweep) -> Tensor | None:
        if sweep.gradients is not None:
            return self._backward(sweep, sweep.gradients)
        output, finals, histories = self.forward(sweep, sweep.histories is not None)
        for target, values in zip((sweep.output, *(sweep.histories or ())), (output, *histories), strict=True):
            if target is not None:
                target.copy_(values.view_as(target))
        self._leave(sweep, finals)
        return None

    def forward(self, sweep: Sweep, all_states: bool) -> tuple[Tensor, list[States], States]:
        """The output [rows, directions * width], each direction's final states, and the histories if wanted."""
        assert sweep.x is not None
        grid, chosen = Grid(sweep.sequences, sweep.x.device), self.layer.cell.output
        x = grid.spread(sweep.x).to(self.dtype)
        passes = [self._forward_direction(sweep, grid, x, direction) for direction in range(self.layer.directions)]

        def history(index: int) -> Tensor:
            own = [grid.collect([states[index] for states in steps]) for steps, _ in passes]
            return torch.cat(own, 1).to(self.layer.dtype)

        histories = tuple(map(history, range(self.layer.cell.states * all_states)))
        return history(chosen), [final for _, final in passes], histories

    def _forward_direction(self, sweep: Sweep, grid: Grid, x: Tensor, direction: int) -> tuple[list[States], States]:
        """The states after each step, and at the end."""
        cell, weights, is_reversed = self.layer.cell, self._widened(sweep, direction), direction or self.layer.reverse
        products = self._input_products(x.flatten(0, 1), weights).unflatten(0, x.shape[:2])
        if sweep.mask is not None:
            products = torch.cat([products, grid.spread(sweep.mask[:, direction]).to(self.dtype)], 2)
        inputs, restarts = products.unbind(), grid.restarts(is_reversed)
        states = self._enter(sweep, direction, x.device)
        vectors = tuple(vector.expand(x.shape[1], -1) for vector in weights.vectors)
        outputs, records = [], []
        for step in range(len(inputs))[:: -1 if is_reversed else 1]:
            before = _cleared(states, restarts, step, cell.kept_state)
            slots = list(inputs[step].chunk(cell.inputs, 1))
            recurrent = self._linear(before[0], weights.weight_hh, weights.bias_hh).chunk(cell.gates, 1)
            for slot, product in zip(self.cell.recurrent_slots, recurrent, strict=True):
                if slot < cell.gates:
                    slots[slot] = slots[slot] + product
                else:  # the cell reads this product by itself, and such slots come last
                    slots.append(product)
            pre, read = (*slots, *vectors), before
            if self.differentiable:  # a slope that is not finite in the padding must not reach the weights
                pre, read = (grid.hold(step, own, tuple(map(Tensor.detach, own))) for own in (pre, read))
            unprojected, *memory = self.cell.step(pre, read)
            output = unprojected if weights.weight_hr is None else self._linear(unprojected, weights.weight_hr)
            states = grid.hold(step, (output, *memory), states)
            outputs.append(states)
            if sweep.saves:
                records.append((torch.cat(slots, 1), *before, *([unprojected] if self.layer.proj_size else [])))
        if is_reversed:
            outputs.reverse()
            records.reverse()
        if sweep.saves and sweep.record is not None:
            layout = self.layer.record
            sweep.record[:, direction, layout.statistics :] = 0
            for column, steps in zip((0, *layout.states, layout.unprojected), zip(*records, strict=True), strict=False):
                sweep.record[:, direction, column : column + steps[0].shape[1]] = grid.collect(steps)
        return outputs, states

    def _backward(self, sweep: Sweep, gradients: Tensor) -> Tensor:
        grid = Grid(sweep.sequences, gradients.device)
        results = [self._backward_direction(sweep, grid, gradients, d) for d in range(self.layer.directions)]
        self._leave(sweep, [states for states, _ in results])
        return torch.stack([bias_sums for _, bias_sums in results])[None]

    def _backward_direction(self, sweep: Sweep, grid: Grid, gradients: Tensor, direction: int) -> tuple[States, Tensor]:
        assert sweep.record is not None
        layer, layout, hidden = self.layer, self.layer.record, self.layer.hidden_size
        weights, is_reversed = self._widened(sweep, direction), direction or layer.reverse
        record, restarts = grid.spread(sweep.record[:, direction]).to(self.dtype), grid.restarts(is_reversed)
        slots = record[..., : self.cell.slots * hidden].chunk(self.cell.slots, -1)
        pre = (*slots, *(vector.expand_as(slots[0]) for vector in weights.vectors))
        slopes = self.cell.slopes(pre, tuple(record[..., column : column + hidden] for column in layout.states))
        given = [
            (index, grid.spread(gradient).chunk(layer.directions, -1)[direction])
            for index, gradient in ((layer.cell.output, sweep.output), *enumerate(sweep.histories or ()))
            if gradient is not None
        ]
        states = self._enter(sweep, direction, gradients.device)
        slot_steps, output_steps = [], []
        for step in range(len(record))[:: 1 if is_reversed else -1]:
            after = list(states)
            for index, gradient in given:
                after[index] = after[index] + gradient[step]
            output = after[0]
            unprojected = output if weights.weight_hr is None else self._product(output, weights.weight_hr, False)
            of_pre, of_states = self.cell.pullback(tuple(slope[step] for slope in slopes), (unprojected, *after[1:]))
            of_pre, memory, direct = (
                _as_tensors(of_pre, unprojected),
                _as_tensors(of_states[1:], unprojected),
                of_states[0],
            )
            of_products = torch.cat([of_pre[slot] for slot in self.cell.recurrent_slots], 1)
            before = (self._product(of_products, weights.weight_hh, False) + direct, *memory)
            states = _cleared(grid.hold(step, before, states), restarts, step)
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

    def _widened(self, sweep: Sweep, direction: int) -> Weights:
        own = sweep.weights[direction]
        widened = [None if weight is None else weight.to(self.dtype) for weight in own[:-1]]
        return Weights._make([*widened, tuple(vector.to(self.dtype) for vector in own.vectors)])

    def _enter(self, sweep: Sweep, direction: int, device: torch.device) -> States:
        widths = (self.layer.output_size,) + (self.layer.hidden_size,) * (self.layer.cell.states - 1)
        batch = sweep.sequences.batch
        return tuple(
            torch.zeros(batch, width, dtype=self.dtype, device=device)
            if states is None
            else states.reshape(-1, batch, width)[sweep.first_slot + direction].to(self.dtype)
            for states, width in zip(sweep.entering, widths, strict=True)
        )

    def _leave(self, sweep: Sweep, directions: list[States]) -> None:
        for slot, states in enumerate(directions, sweep.first_slot):
            for target, state in zip(sweep.leaving, states, strict=True):
                if target is not None:
                    target.view(-1, *state.shape)[slot] = state

    def _input_products(self, x: Tensor, weights: Weights) -> Tensor:
        if weights.weight_ih is not None:
            return self._linear(x, weights.weight_ih, weights.bias_ih)
        repeated = x.repeat(1, self.layer.cell.gates)
        return repeated if weights.bias_ih is None else repeated + weights.bias_ih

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
