"""`--as-gpu`: another card's plans, and no more processors than it has for either side."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ostinato.backends.cards import EMULATION_VARIABLE
from ostinato.backends.registry import backend_for
from ostinato.cli.usage import UsageError


@contextmanager
def emulating(card: str, device: torch.device) -> Iterator[None]:
    """A process looks at its GPU once, so it must not have run a kernel yet, and it keeps that card's plans."""
    if device.type != "cuda" or torch.version.hip:
        raise UsageError("--as-gpu needs an NVIDIA GPU")
    index, os.environ[EMULATION_VARIABLE] = torch.cuda.current_device(), card
    with ExitStack() as stack:
        backend: Any = backend_for(torch.device("cuda", index), torch.float32, "auto")
        if isinstance(backend, str):
            raise UsageError(f"--as-gpu cannot run: {backend}")
        if backend.device.processors < torch.cuda.get_device_properties(index).multi_processor_count:
            context: Any = torch.cuda.GreenContext.create(num_sms=backend.device.processors, device_id=index)
            context.set_context()  # so that the streams that cuDNN makes for itself belong to it too
            stack.callback(context.pop_context)
            stack.enter_context(torch.cuda.stream(context.Stream()))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # a context is one thread's
        yield
