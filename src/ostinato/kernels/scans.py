"""From a plan to the scan that runs it."""

from ostinato.kernels.hopper.host import HopperScan
from ostinato.kernels.portable.resident_host import ResidentScan
from ostinato.kernels.portable.stepwise_host import StepwiseScan
from ostinato.kernels.row import RowScan
from ostinato.kernels.wide.host import WideScan
from ostinato.layer import Layer, Scan
from ostinato.plan import Device, Plan, Problem

SCANS = {"warp": RowScan, "triton persistent": ResidentScan, "triton stepwise": StepwiseScan, "hopper wide": WideScan}
SCANS |= dict.fromkeys(("hopper block", "hopper cluster", "hopper grid"), HopperScan)


def scan_for(layer: Layer, problem: Problem, plan: Plan, device: Device) -> Scan:
    return SCANS[plan.family](layer, problem, plan, device)
