"""A covering design: a few cases that together pair the value of each option with those of most others."""

import random
from itertools import combinations

from support.cases import CELLS, GRADIENTS, LAYOUTS, PRECISIONS
from support.variants import VARIANTS

KERNEL_PRECISIONS = ("exact", "tf32", "float16", "bfloat16")
OPTIONS = {
    "cell": CELLS,
    "layout": LAYOUTS,
    "depth": ((1, 0.0), (2, 0.0), (2, 0.3)),
    "bidirectional": (False, True),
    "bias": (True, False),
    "batch_first": (False, True),
    "initial_states": (True, False),
    "gradients": GRADIENTS,
}
CANDIDATES = 40
GROUP_WEIGHT = 10  # to see every value in every group matters more than any other pair


class Design:
    """Picks each case greedily from seeded candidates, so every process sees the same ones."""

    def __init__(self):
        self.random = random.Random(0)
        self.covered = set()

    def options(self, groups, precision, **narrowed):
        """Arguments for a `Case`. `narrowed` limits some options to fewer values."""

        def pairs(candidate):
            values = [*candidate.items(), ("precision", precision)]
            within = {(group, value): GROUP_WEIGHT for group in groups for value in values}
            return dict.fromkeys(combinations(values, 2), 1) | within

        def gain(candidate):
            return sum(weight for pair, weight in pairs(candidate).items() if pair not in self.covered)

        choices = OPTIONS | narrowed
        drawn = ({name: self.random.choice(values) for name, values in choices.items()} for _ in range(CANDIDATES))
        best = max(drawn, key=gain)
        self.covered.update(pairs(best))
        best["layers"], best["dropout"] = best.pop("depth")
        return best | PRECISIONS[precision]


def kernel_cases(device):
    """(variant, case): each variant trains in every precision, on every cell that it takes, and infers once."""
    design = Design()
    for index, variant in enumerate(VARIANTS):
        layouts = [layout for layout in LAYOUTS if layout != "unbatched" or variant.batch < 50]
        runs = [(precision, True) for precision in KERNEL_PRECISIONS] + [(KERNEL_PRECISIONS[index % 4], False)]
        for turn, (precision, trains) in enumerate(runs):
            precision = variant.nearest_precision(precision)
            cell = "lstm" if variant.proj_size else CELLS[(index + turn) % 4 if trains else index // 4 % 4]
            options = design.options([(variant.family, trains), variant], precision, cell=[cell], layout=layouts)
            yield variant, variant.case(**options, trains=trains, device=device)
