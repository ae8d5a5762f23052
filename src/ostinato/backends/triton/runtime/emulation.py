"""Running another card's plans on the GPU at hand. That proves the code, and not that card's speed."""

from dataclasses import replace
from typing import Any

from ostinato.backends.cards import Card
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.rates import with_rates
from ostinato.backends.triton.runtime.driver import Driver
from ostinato.errors import DoesNotFitError

PROCESSOR_STEP = 8  # a context on Hopper can own only a multiple of this


class EmulatingDriver(Driver):
    def __init__(self, assembles_ptx: bool) -> None:
        self.assembles_ptx = assembles_ptx

    def loadable(self, kernel: Any, arguments: tuple[Any, ...]) -> Any:
        compiled = super().loadable(kernel, arguments)
        if compiled.metadata.shared > kernel.device.shared_bytes:
            raise DoesNotFitError(f"it needs {compiled.metadata.shared} bytes of shared memory")
        if self.assembles_ptx:
            compiled.kernel = compiled.asm["ptx"].encode()
        return compiled


def emulated(card: Card, actual: Device) -> Device:
    """The driver assembles the PTX of an older target. For a newer one, its plans are compiled for this GPU."""
    is_older = card.arch < int(actual.arch)
    is_smaller = card.processors < actual.processors
    processors = card.processors // PROCESSOR_STEP * PROCESSOR_STEP if is_smaller else actual.processors
    widths = enumerate(actual.resident_clusters if card.arch >= 90 else (), 1)
    clusters = tuple(min(count, processors // width) for width, count in widths)
    sizes = processors, min(card.shared_bytes, actual.shared_bytes), clusters
    device = with_rates(Device.of("cuda", card.arch, *sizes), card.rates)
    if not is_older:
        device = replace(Device.of("cuda", actual.arch, *sizes), costs=device.costs, l2_bytes=device.l2_bytes)
    return replace(device, has_wgmma=False, has_run=False, driver=EmulatingDriver(is_older))
