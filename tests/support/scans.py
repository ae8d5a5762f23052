"""Checking `Scan` against the loop around its step in float64: the results, and every gradient."""

import copy
from contextlib import nullcontext

import torch
from torch.utils._pytree import tree_leaves, tree_map

import ostinato
from ostinato.testing.accuracy import is_accurate, relative_error
from steps import STEPS, unrolled


class Inline(torch.nn.Module):
    """A step that is `function(self, x, state)`, with these attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, state):
        return self.function(self, x, state)


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.tanh())
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0] ** 2)


def example(name, hidden=20, steps=5, batch=3):
    """A step of the benchmark, its inputs, and a state that is not zero."""
    torch.manual_seed(0)
    step = STEPS[name](hidden)
    xs, state = step.example(steps, batch)
    return step, xs, tree_map(lambda own: own + torch.rand_like(own) / 2, state)


def masks(steps, batch, device="cpu"):
    """With a full sequence and an empty one, and resets at both ends."""
    generator = torch.Generator().manual_seed(steps + batch)
    lengths = torch.randint(1, steps + 1, (batch,), generator=generator)
    resets = torch.rand(steps, batch, generator=generator) < 0.25
    lengths[-1], lengths[0], resets[0, 0], resets[-1, 0] = 0, steps, True, True
    return {"lengths": lengths, "resets": resets.to(device)}


def reference(step, xs, state, reverse=False, lengths=None, resets=None):
    """With masks, each sequence runs alone."""
    if lengths is None and resets is None:
        turned = (lambda tree: tree_map(lambda own: own.flip(0), tree)) if reverse else (lambda tree: tree)
        ys, state = unrolled(step, turned(xs), state)
        return turned(ys), state
    steps, batch = tree_leaves(xs)[0].shape[:2]
    y, new = step(tree_map(lambda x: x[0, :1], xs), first := tree_map(lambda own: own[:1], state))
    changes, blank, results = tree_map(lambda a, b: a is not b, new, first), tree_map(torch.zeros_like, y), []
    for row in range(batch):
        own, ys = tree_map(lambda each, row=row: each[row : row + 1], state), [blank] * steps
        length = steps if lengths is None else int(lengths[row])
        for time in range(length)[:: -1 if reverse else 1]:
            if resets is not None and time + reverse < length and resets[time + reverse, row]:
                own = tree_map(lambda each, is_changed: torch.zeros_like(each) if is_changed else each, own, changes)
            ys[time], own = step(tree_map(lambda x, time=time, row=row: x[time, row : row + 1], xs), own)
        results.append((tree_map(lambda *each: torch.stack(each), *ys), own))
    ys, states = zip(*results, strict=True)
    return tree_map(lambda *each: torch.cat(each, 1), *ys), tree_map(lambda *each: torch.cat(each), *states)


def converted(tree, dtype, device):
    def leaf(tensor):
        return tensor.detach().to(device, dtype).requires_grad_() if tensor.is_floating_point() else tensor.to(device)

    return tree_map(leaf, tree)


def outcome(run, step, xs, state, used=None):
    """The results, and the gradients of a random sum of the `used` ones."""
    results, generator = tree_leaves(run(xs, state)), torch.Generator().manual_seed(1)
    terms = [(own * torch.randn(own.shape, generator=generator).bfloat16().to(own)).sum() for own in results]
    terms = [term for place, term in enumerate(terms) if term.requires_grad and (used is None or place in used)]
    wanted = [own for own in (*tree_leaves((xs, state)), *step.parameters()) if own.requires_grad]
    if not terms:
        return [*results, *map(torch.zeros_like, wanted)]
    return [*results, *torch.autograd.grad(sum(terms), wanted, allow_unused=True, materialize_grads=True)]


def check(step, xs, state, dtype=torch.float64, device="cpu", algorithm="simd", used=None, tf32=False, **options):
    """By the accuracy rule, with the loop as its baseline. A forced algorithm cannot fall back. Returns `explain`."""
    reverse, step = options.pop("reverse", False), copy.deepcopy(step).to(device, dtype)
    arguments = converted((xs, state), dtype, device)
    exact_step, exact_arguments = copy.deepcopy(step).double(), converted(arguments, torch.float64, device)
    want = outcome(lambda *own: reference(exact_step, *own, reverse, **options), exact_step, *exact_arguments, used)
    baseline = want
    if dtype != torch.float64:
        baseline = outcome(lambda *own: reference(step, *own, reverse, **options), step, *arguments, used)
    if (lengths := options.get("lengths")) is not None:
        for x in filter(torch.is_floating_point, tree_leaves(arguments[0])):
            x.data[torch.arange(len(x))[:, None] >= lengths] = torch.nan
    scan = ostinato.Scan(step, reverse=reverse)
    with ostinato.algorithm(algorithm) if algorithm else nullcontext():
        got = outcome(lambda *own: scan(*own, **options), step, *arguments, used)
        with torch.no_grad():
            inferred = tree_leaves(scan(*arguments, **options))
        explanation = ostinato.explain(scan, *arguments, **options)
    # What should cancel to nothing has no relative error to speak of.
    noise = 1e-13 * max(float(own.detach().double().norm()) for own in want)
    for found in (got, inferred):
        for place, (own, exact, other) in enumerate(zip(found, want, baseline, strict=False)):
            assert (own.dtype, own.shape) == (other.dtype, other.shape), place
            error, allowed = relative_error(own, exact), relative_error(other, exact)
            is_nothing = exact.double().norm() < noise and own.double().norm() < noise * torch.finfo(dtype).eps * 1e14
            assert is_nothing or is_accurate(error, allowed, dtype, tf32=tf32), (
                place,
                error,
                allowed,
                str(explanation),
            )
    return explanation
