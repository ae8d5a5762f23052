"""A `Trial` run through the three public phases instead of its module."""

import torch

from ostinato import phases
from ostinato.backends.masks import Dropout


def through_phases(trial, choice):
    """The results of `trial.run`, for a padded trial without resets."""
    case, given = trial.case, trial.cotangents
    x, _ = trial.arguments
    torch.manual_seed(case.seed)
    seed = int(Dropout.draw_seed(x.device))
    with trial.settings(choice):
        outputs = phases.forward(
            phases.Description.of(trial.module),
            dict(trial.module.named_parameters()),
            x,
            *trial.initial,
            layout="batch_major" if case.batch_first else "time_major",
            lengths=trial.options.get("lengths"),
            training=case.trains,
            seed=seed,
        )
    results = {"y": outputs.y, "hy": outputs.hy, "cy": outputs.cy}
    if case.trains:
        gradients = phases.backward_data(outputs.reserve, given["y"], given.get("hy"), given.get("cy"))
        results |= {name: value for name, value in vars(gradients).items() if name in trial.leaves}
        results |= {f"d{name}": value for name, value in phases.backward_weights(gradients.workspace).items()}
    return {name: value for name, value in results.items() if value is not None}
