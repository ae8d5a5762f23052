"""Launching the plain-Triton scan a step at a time."""

from typing import NamedTuple

from torch import Tensor

from ostinato.backends.interface import ScanArgs
from ostinato.backends.triton.runtime.launch import Kernel
from ostinato.backends.triton.step.stage import KernelScan, Stage
from ostinato.backends.triton.stepwise.factors import add_last_product, library_multiplier, matrices_for, new_operands
from ostinato.backends.triton.stepwise.kernel import stepwise_scan
from ostinato.backends.triton.tiles.block import StepRange
from ostinato.backends.triton.tiles.buffers import new_parked_states
from ostinato.backends.triton.tiles.config import configs_of
from ostinato.backends.triton.tiles.plan import TiledPlan


class Buffers(NamedTuple):
    """A stage's weights, and the buffers that join it to the stage before and after."""

    matrices: tuple[Tensor, ...]
    input_matrices: tuple[Tensor, ...] | None
    first_operand: Tensor | None  # the initial output, if step 0 reads it in place
    products: Tensor | None  # [directions, batch, pitch], if a library makes them
    operands: Tensor  # [2, directions, batch, pitch]
    published: Tensor
    publications: int  # later ones have no reader
    parked: Tensor


class StepwiseScan(KernelScan):
    plan: TiledPlan

    def configure(self, stages: tuple[Stage, ...]) -> None:
        plan, device = self.plan, self.device
        self.configs = configs_of(stages, plan, device)
        options = {"num_warps": plan.warps, "num_stages": plan.pipelining, "launch_pdl": device.starts_kernels_early}
        self.kernels = [Kernel.shared(stepwise_scan, config, device, **options) for config in self.configs]

    def __call__(self, args: ScanArgs) -> Tensor | None:
        initial_gradient = args.leaving[0] if self.configs[0].stage.backward else None
        bias_sums = self.new_bias_sums(args, self.plan.teams)
        matrices = [matrices_for(config, args, self.device) for config in self.configs]
        for span in args.spans:
            all_buffers, stages = self._buffers(args, matrices, span.steps + (initial_gradient is not None)), []
            for config, kernel, buffers in zip(self.configs, self.kernels, all_buffers, strict=True):
                grid = (self.plan.teams * config.tile.blocks, self.layer.directions, 1)
                arguments = config.stage.arguments(args, bias_sums), buffers
                launch = kernel.bind(grid, args.like.device, arguments, (StepRange(0, 0, 0), span))
                multiply = None
                if buffers.products is not None:
                    multiply = library_multiplier(config, buffers.products, buffers.operands, buffers.matrices)
                stages.append((multiply, launch))
            for step in range(span.steps):
                run = StepRange(step, step + 1, span.steps)
                for multiply, launch in stages:
                    if multiply:
                        multiply(step)
                    launch(run, span)
            if initial_gradient is not None:
                add_last_product(self.configs[0], args, all_buffers[0].operands[span.steps % 2], initial_gradient)
        return bias_sums

    def _buffers(self, args: ScanArgs, matrices: list[tuple[Tensor, ...]], publications: int) -> tuple[Buffers, ...]:
        operands, all_buffers = [new_operands(config, args, publications) for config in self.configs], []
        for index, config in enumerate(self.configs):
            stage, parked = config.stage, new_parked_states(config.stage, args, args.sequences.steps > 1)
            reads_in_place = config.method == "direct" and stage.opens and not stage.backward
            first_operand, products = args.entering[0] if reads_in_place else None, None
            if config.method == "library":
                products = args.like.new_empty(stage.directions, args.sequences.batch, config.products_pitch)
            buffer = (products, operands[index], operands[index - 1], publications, parked)
            all_buffers.append(Buffers(matrices[index], stage.input_matrices(args), first_operand, *buffer))
        return tuple(all_buffers)
