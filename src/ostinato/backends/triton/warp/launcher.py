"""Launching the warp scan."""

from dataclasses import replace
from functools import cache

from torch import Tensor

from ostinato.backends.interface import Scan, ScanArgs
from ostinato.backends.problem import Problem
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.runtime.launch import Kernel
from ostinato.backends.triton.step.stage import arguments_of, input_matrices_of, matrices_of, new_bias_sums, stages_of
from ostinato.backends.triton.warp.kernel import WarpConfig, warp_scan
from ostinato.backends.triton.warp.plan import WarpPlan
from ostinato.spec.layer import Layer
from ostinato.spec.sequences import Span


@cache
def _kernel(config: WarpConfig, device: Device) -> Kernel:
    return Kernel(warp_scan, config, device, num_warps=1, maxnreg=255)  # or it saves registers by serialising loads


class WarpScan(Scan):
    def __init__(self, layer: Layer, problem: Problem, plan: WarpPlan, device: Device) -> None:
        self.layer = layer
        self.plan = plan
        self.fuses_input = plan.fuses_input
        self.stage = replace(stages_of(layer, problem, device, plan.fuses_input)[0], overruns=True)
        self.kernel = _kernel(WarpConfig(self.stage, plan.lanes), device)

    def __call__(self, args: ScanArgs) -> Tensor | None:
        stage, plan = self.stage, self.plan
        bias_sums = new_bias_sums(self.layer, args, plan.warps * 32 // plan.lanes)
        arguments, matrices = arguments_of(stage, args, bias_sums), matrices_of(stage, args)
        grid, tensors = (plan.warps, stage.directions, 1), (arguments, matrices, input_matrices_of(stage, args))
        launch = self.kernel.bind(grid, args.like.device, tensors, (Span(0, 0),))
        for span in args.spans:
            launch(span)
        return bias_sums
