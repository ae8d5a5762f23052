"""The calls that the evidence tests share. Batch, length and values are no part of a kernel, so those may vary."""

from contextlib import contextmanager
from unittest import mock

import torch

from ostinato.backends.registry import backend_for
from support.cases import PRECISIONS, Case
from support.variants import VARIANTS, families_on

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BY_NAME = {str(variant): variant for variant in VARIANTS}
STYLES = {
    "tf32": PRECISIONS["tf32"],
    "exact": PRECISIONS["exact"],
    "ragged": PRECISIONS["float16"] | {"layout": "both", "bidirectional": True},
    "relu": PRECISIONS["tf32"] | {"cell": "relu"},
    "exact relu": PRECISIONS["exact"] | {"cell": "relu"},
}
LONG_STACK = Case(tf32=True, input_size=128, hidden_size=128, batch=8, steps=600, layers=3, device=DEVICE)


def standard_case(variant, style, **options):
    return variant.case(**STYLES[style] | options, device=DEVICE)


def facts_of(device):
    return backend_for(torch.zeros(0, device=device).device, torch.float32, "persistent").device


def families_here():
    return families_on(facts_of(DEVICE))


def on_cpu(results):
    """Each wait for a shared GPU may cost a time slice, and judging results there would wait several times for each."""
    return {name: tensor.cpu() for name, tensor in results.items()}


def bits_of(tensor):
    return tensor.view({2: torch.int16, 4: torch.int32}[tensor.itemsize])


@contextmanager
def watching_launches(watch):
    """Call `watch(kernel, grid, arguments)` before each launch. It may return another grid."""
    from ostinato.backends.triton.runtime.launch import Kernel

    bind = Kernel.bind

    def watched(kernel, grid, where, arguments, *others, **options):
        other_grid = where.type != "meta" and watch(kernel, grid, arguments)  # a rehearsal launches nothing
        return bind(kernel, other_grid or grid, where, arguments, *others, **options)

    with mock.patch.object(Kernel, "bind", watched):
        yield


class Failures:
    """Lets a test that owns some kernels go through all its cases, and then report every one that failed."""

    def __init__(self):
        self.messages = []

    @contextmanager
    def of(self, label):
        try:
            yield
        except AssertionError as error:
            self.messages.append(f"{label}: {error}")
        except Exception as error:
            error.add_note("\n".join([f"in {label}", *self.messages]))
            raise

    def report(self, most=4):
        labels = [message.splitlines()[0][:200] for message in self.messages[most:]]
        if self.messages:
            raise AssertionError("\n".join([f"{len(self.messages)} failed", *self.messages[:most], *labels]))
