"""GPUs for planning without one: what the driver reports of them, and a driver that launches nothing."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ostinato.backends.cards import CARDS
from ostinato.backends.triton.backend import TritonBackend
from ostinato.backends.triton.device import Device
from ostinato.backends.triton.rates import with_rates
from ostinato.backends.triton.runtime.driver import Driver, Loaded

H200 = Device.of("cuda", 90, 132, 232448, (132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7))


def device_of(name: str) -> Device:
    """Only a driver knows how many clusters fit. This takes groups of 16 processors."""
    card = CARDS[name]
    clusters = tuple(card.processors // 16 * (16 // width) for width in range(2, 17)) if card.arch >= 90 else ()
    sizes = card.processors, card.shared_bytes, (card.processors, *clusters)
    return with_rates(Device.of("cuda", card.arch, *sizes), card.rates)


class PretendedDriver(Driver):
    """`on_load(kernel, arguments)` may return a function, which then gets each launch's arguments."""

    def __init__(self, on_load: Callable[..., Any]) -> None:
        self.on_load, self.current_stream = on_load, 0
        self.prepared: list[Any] = []

    def stream(self, gpu: int) -> int:
        return self.current_stream

    stream_identity = stream

    def prepare(self, kernel: Any, arguments: tuple[Any, ...]) -> None:
        self.prepared.append(kernel)

    def load(self, kernel: Any, arguments: tuple[Any, ...]) -> Loaded:
        return Loaded(self.on_load(kernel, arguments) or (lambda *given: None), (), kernel.device.processors, None)


def pretended(on_load: Callable[..., Any], device: Device = H200) -> TritonBackend:
    """For `Choice.backend`. It is new, so no plan or kernel is cached for it."""
    return TritonBackend(replace(device, driver=PretendedDriver(on_load)))
