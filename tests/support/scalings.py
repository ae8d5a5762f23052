"""Scaling a trial's features, units and gates against each other. The factors are powers of two."""

import torch

CANDIDATE_GATES = {"lstm": 2, "gru": 2, "tanh": 0, "relu": 0}


def _weights(trial, *prefixes):
    return [weight for name, weight in trial.module.named_parameters() if name.startswith(prefixes)]


def _powers(like, size, low, high):
    return (2.0 ** torch.randint(low, high + 1, (size,))).to(like)


def _upper_input_weights(trial):
    return [weight for weight in _weights(trial, "weight_ih") if not any(weight is own for own in _first_inputs(trial))]


def _first_inputs(trial):
    return _weights(trial, "weight_ih_l0")


def _scale_outputs(trial, factors):
    """Make all that reads the layers' outputs take them times these factors."""
    for reader in (*_weights(trial, "weight_hh"), *_upper_input_weights(trial), trial.dy, trial.final_gradients[0]):
        reader /= factors.repeat(reader.shape[-1] // len(factors))
    for state in trial.initial[:1]:
        state *= factors


def features(trial):
    factors = _powers(trial.x, trial.case.input_size, -40, 40)
    trial.x *= factors
    for weight in _first_inputs(trial):
        weight /= factors


def ignored_feature(trial):
    """Such as the time in milliseconds."""
    trial.x[..., 0] += 1.7e12
    for weight in _first_inputs(trial):
        weight[:, 0] = 0


def partly_ignored_feature(trial):
    """It saturates the gates that do read it."""
    trial.x[..., -1] = trial.x[..., -1].sign() * 2.0**40
    for weight in _first_inputs(trial):
        weight[torch.arange(len(weight)) % trial.case.hidden_size % 3 != 0, -1] = 0


def units(trial):
    """A tanh passes a tiny sum on as it is, so a unit with a tiny candidate has tiny states."""
    case = trial.case
    factors = _powers(trial.x, case.hidden_size, -45, -15)
    factors[torch.rand(case.hidden_size) < 0.5] = 1
    for weight in _weights(trial, "weight_ih", "weight_hh", "bias"):
        weight.view(-1, case.hidden_size, weight[0].numel())[CANDIDATE_GATES[case.cell]] *= factors[:, None]
    for memory, gradient in zip(trial.initial[1:], trial.final_gradients[1:], strict=False):
        memory *= factors
        gradient /= factors
    projected = _powers(trial.x, case.proj_size, -20, 20)
    for weight in _weights(trial, "weight_hr"):
        weight *= projected[:, None] / factors
    _scale_outputs(trial, projected if case.proj_size else factors)


def separate_gradients(trial):
    """Even and odd units are two networks, whose gradients are of very different size."""
    case = trial.case
    width = case.proj_size or case.hidden_size

    def parities(size, period):
        return torch.arange(size, device=case.device) % period % 2

    for weight in (*_weights(trial, "weight_hh"), *_upper_input_weights(trial)):
        weight *= parities(len(weight), case.hidden_size)[:, None] == parities(weight.shape[1], width)
    for weight in _weights(trial, "weight_hr"):
        weight *= parities(width, width)[:, None] == parities(case.hidden_size, case.hidden_size)
    factor = 2.0 ** int(torch.randint(20, 50, ()))
    for gradient, period in zip((trial.dy, *trial.final_gradients), (width, width, case.hidden_size), strict=False):
        gradient *= torch.where(parities(gradient.shape[-1], period) == 0, factor, 1)


def saturated_gates(trial):
    for bias in _weights(trial, "bias_ih" if trial.case.bias != "recurrent" else "bias_hh"):
        bias += 7 * torch.randn(bias.shape).to(bias).abs() * bias.sign()  # a ReLU's sum keeps its sign


def pruned_and_saturated(trial):
    saturated_gates(trial)
    for weight in _weights(trial, "weight_ih", "weight_hh"):
        weight *= (torch.rand(weight.shape) < 0.3).to(weight)


def steps(trial):
    trial.dy *= _powers(trial.dy, len(trial.dy), -30, 30)[:, None, None]


def sequences(trial):
    """Three sizes, so that many sequences share the largest."""
    factors = _powers(trial.dy, trial.case.batch, -1, 1)[:, None] ** 40
    for gradient in (trial.dy, *trial.final_gradients):
        gradient *= factors


SCALINGS = {
    scaling.__name__: scaling
    for scaling in (
        features,
        units,
        separate_gradients,
        ignored_feature,
        partly_ignored_feature,
        saturated_gates,
        pruned_and_saturated,
        steps,
        sequences,
    )
}


def scaled(trial, name):
    with torch.no_grad():
        SCALINGS[name](trial)
    trial.bind()
    return trial
