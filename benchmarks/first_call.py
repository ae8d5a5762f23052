"""Print the seconds that first calls lose, with an empty cache and in a second process.

The clock starts before `import ostinato`, and the time of the same work when repeated is taken off.
"""

import os
import subprocess
import sys
import tempfile

from measuring import DEVICE, OURS, print_table

CHILD = f"""
import time, torch
{{setup}}
torch.ones(8, 8, device={DEVICE!r}).sum().item()  # CUDA has started
start = time.perf_counter()
import ostinato
with ostinato.algorithm({OURS!r}):
    ostinato.accelerate(model)
    work()
    middle = time.perf_counter()
    work()
print(2 * middle - start - time.perf_counter())
"""
ONE_CALL = f"""
model = torch.nn.LSTM(80, 256, 2, bidirectional=True, device={DEVICE!r})
x = torch.randn(200, 32, 80, device={DEVICE!r})
def work():
    with torch.set_grad_enabled({{0}}):
        loss = model(x)[0].sum()
    if loss.requires_grad:
        loss.backward()
    loss.item()
"""
# PyTorch's own first calls, such as Adam's, come before the clock starts.
TEXT_EPOCH = f"""
from job_models import TextClassifier, texts
model = TextClassifier({{0}}).to({DEVICE!r})
optimizer = torch.optim.Adam(model.parameters())
batches = [texts(size, {{0}}, seed) for seed, size in enumerate([32] * 150 + [11] + [128] * 8 + [40])]
def work(training=batches[:151], validation=batches[151:]):
    for batch in training:
        model.train()(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        sum(model.eval()(*batch) for batch in validation).item()
work(batches[:2], batches[-1:])
"""


def seconds_lost(setup: str, cache: str) -> str:
    environment = os.environ | dict.fromkeys(("TRITON_CACHE_DIR", "OSTINATO_CACHE_DIR"), cache)
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    return f"{float(subprocess.check_output([sys.executable, '-c', CHILD.format(setup=setup)], env=environment)):.2f}"


def row(label: str, setup: str) -> list[str]:
    with tempfile.TemporaryDirectory() as cache:
        return [label, seconds_lost(setup, cache), seconds_lost(setup, cache)]


WORK = {
    "An inference call": ONE_CALL.format(False),
    "A training call": ONE_CALL.format(True),
    "An epoch of the text classifier": TEXT_EPOCH.format(1 if DEVICE == "cuda" else 8),
}


def main(labels: list[str]) -> None:
    print_table(["Work", "Empty cache", "Filled cache"], (row(label, WORK[label]) for label in labels))


if __name__ == "__main__":
    main(list(WORK))
