"""Launching the warp scan."""

from dataclasses import replace

from torch import Tensor

from ostinato.backends.interface import ScanArgs
from ostinato.backends.triton.runtime.launch import Kernel
from ostinato.backends.triton.step.stage import KernelScan, Stage
from ostinato.backends.triton.warp.kernel import WarpConfig, warp_scan
from ostinato.backends.triton.warp.plan import WarpPlan
from ostinato.spec.sequences import Span


class WarpScan(KernelScan):
    plan: WarpPlan

    def configure(self, stages: tuple[Stage, ...]) -> None:
        self.stage = replace(stages[0], overruns=True)
        options = {"num_warps": 1, "maxnreg": 255}  # or it saves registers by serialising loads
        self.kernel = Kernel.shared(warp_scan, WarpConfig(self.stage, self.plan.lanes), self.device, **options)

    def __call__(self, args: ScanArgs) -> Tensor | None:
        stage, plan = self.stage, self.plan
        bias_sums = self.new_bias_sums(args, plan.warps * 32 // plan.lanes)
        arguments = stage.arguments(args, bias_sums), stage.matrices(args), stage.input_matrices(args)
        launch = self.kernel.bind((plan.warps, stage.directions, 1), args.like.device, arguments, (Span(0, 0),))
        for span in args.spans:
            launch(span)
        return bias_sums
