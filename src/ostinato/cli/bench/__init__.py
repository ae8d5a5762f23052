"""`ostinato bench`: race `torch.nn` on the same weights and inputs. Its parts also serve scripts.

A script picks a `Workload`, passes it and `draw_inputs` to `build_contenders`, and times each contender's `infer` or
`train` under `precision`.
"""

from ostinato.cli.bench.check import check_accuracy
from ostinato.cli.bench.contenders import Contender, build_contenders, draw_inputs, precision
from ostinato.cli.bench.timing import peak_memory, time_eager, time_replayed
from ostinato.cli.bench.workloads import Workload, draw_sweep, load_workloads

__all__ = [
    "Contender",
    "Workload",
    "build_contenders",
    "check_accuracy",
    "draw_inputs",
    "draw_sweep",
    "load_workloads",
    "peak_memory",
    "precision",
    "time_eager",
    "time_replayed",
]
