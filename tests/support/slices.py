"""The accuracy rule for each row and column of a weight's gradient, and each step, sequence and feature.

Adam gives every row its own step, so a small slice must be as right as a large one. Each tensor is first balanced, so
that the exact slices along every axis have one size. Otherwise a few values would make up a slice, and their errors
are luck.
"""

import torch

from ostinato.testing.accuracy import BASELINE_FACTOR, error_limit

# Among thousands of slices some nearly cancel. Plain TF32 then missed the rule by up to 11 times against itself.
SLICE_ALLOWANCE, DRAWS, BEYOND_LUCK = 2.0, 3, 100.0
FEWEST_VALUES = 16  # that are not zero, in a slice that is judged


def _with_biases_as_columns(results):
    """A bias is the weight of a constant feature."""
    tensors = {name: tensor.detach().double().cpu() for name, tensor in results.items()}
    for name in [name for name in tensors if name.startswith("dbias")]:
        matrix = name.replace("bias", "weight")
        tensors[matrix] = torch.cat([tensors[matrix], tensors.pop(name)[:, None]], 1)
    return tensors


def _slices(tensor, axis):
    return (tensor[None] if axis is None else tensor.movedim(axis, 0)).flatten(1)


def _balancing_factors(exact):
    factors = torch.ones_like(exact)
    for axis in [*range(exact.dim())] * 3:
        sizes = _slices(exact * factors, axis).norm(dim=1)
        factors.movedim(axis, -1).div_(torch.where(sizes > 0, sizes, 1))
    return factors


def _errors(got, exact):
    distances, sizes = (got - exact).norm(dim=1), exact.norm(dim=1)
    return torch.where(distances == 0, 0, distances / sizes).nan_to_num(torch.inf, torch.inf)


def misses(results, baseline, expected, *, tf32):
    """{(result, axis, index): (our error, the most allowed)}, where the axis None is the whole."""
    found, limit = {}, error_limit(torch.float32, tf32=tf32)
    results, baseline, expected = map(_with_biases_as_columns, (results, baseline, expected))
    for name, got in results.items():
        factors = _balancing_factors(exact := expected[name].float().double())  # what float32 cannot hold is no error
        for axis in (None, *range(got.dim())):
            ours, theirs, wanted = (_slices(own * factors, axis) for own in (got, baseline[name], exact))
            errors, excuses = _errors(ours, wanted), _errors(theirs, wanted).nan_to_num(posinf=0)
            bounds = (BASELINE_FACTOR * excuses).clamp(min=limit) * (1 if axis is None else SLICE_ALLOWANCE)
            is_missed = (errors > bounds) & (wanted.count_nonzero(1) >= FEWEST_VALUES)
            found |= {(name, axis, at): (errors[at], bounds[at]) for at in is_missed.nonzero().flatten().tolist()}
    return found


def assert_slices_accurate(trial, run, run_baseline):
    """A near miss counts if it stays when the given gradients take other signs, as a loss of range does.

    With TF32 the input does too, since a saturated gate's slope magnifies how forward happened to round its sum.
    """
    lasting = None
    for draw in range(DRAWS):
        found = misses(run(), run_baseline(), trial.expected(), tf32=trial.case.tf32)
        lasting = {place: figures for place, figures in found.items() if lasting is None or place in lasting}
        if gross := {place: pair for place, pair in found.items() if pair[0] > BEYOND_LUCK * pair[1]}:
            lasting |= gross
            break
        if not lasting:
            return
        generator = torch.Generator().manual_seed(draw)
        for given in (trial.dy, *trial.final_gradients, *[trial.x] * trial.case.tf32):
            given *= (2 * torch.randint(2, given.shape, generator=generator) - 1).to(given)
        trial.bind()
    worst = sorted(lasting.items(), key=lambda item: item[1][1] / item[1][0])[:4]
    lines = [f"{place}: {error:.1e}, allowed {bound:.1e}" for place, (error, bound) in worst]
    raise AssertionError("\n  ".join([f"{len(lasting)} slices are wrong in {trial.case}", *lines]))


def check_slices(trial, choice):
    assert_slices_accurate(trial, lambda: trial.run(choice), lambda: trial.baseline(choice))
