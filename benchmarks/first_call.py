"""Print the seconds from `import ostinato` to a first result, with an empty cache and in a second process."""

import os
import subprocess
import sys
import tempfile

from measuring import DEVICE, OURS, print_table

CHILD = f"""
import time, torch
x = torch.randn(200, 32, 80, device={DEVICE!r})
x.sum().item()  # CUDA has started
start = time.perf_counter()
import ostinato
with ostinato.algorithm({OURS!r}):
    y, _ = ostinato.LSTM(80, 256, 2, bidirectional=True, device=x.device)(x.requires_grad_())
y.sum().item()
print(time.perf_counter() - start)
y.sum().backward()
x.grad.sum().item()
print(time.perf_counter() - start)
"""


def row(label: str, cache: str) -> list[str]:
    environment = os.environ | dict.fromkeys(("TRITON_CACHE_DIR", "OSTINATO_CACHE_DIR"), cache)
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    seconds = subprocess.check_output([sys.executable, "-c", CHILD], env=environment)
    return [label, *(f"{float(each):.2f}" for each in seconds.split())]


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        print_table(["Cache", "Forward", "With backward"], (row(label, cache) for label in ("Empty", "Filled")))


if __name__ == "__main__":
    main()
