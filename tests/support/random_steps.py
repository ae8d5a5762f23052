"""Random steps, made of the operations that the kernels take, in many spellings."""

import random

import torch
from torch import nn
from torch.nn import functional as F

from steps import Spike

WIDTHS = (1, 4, 6, 12, 18, 36)
UNARY = (
    *(torch.tanh, torch.sigmoid, torch.sin, torch.cos, F.silu, F.gelu, F.softplus, F.logsigmoid, F.elu, F.mish),
    *(lambda a: 1 - a, lambda a: a.clamp(-0.7, 0.9), lambda a: Spike.apply(a - 0.1), lambda a: a.detach() + a / 2),
    *(lambda a: (a * 2).sigmoid_(), lambda a: (a**2 + 1).rsqrt(), lambda a: (a + 0.3 > 0).to(a.dtype) * a),
)
BINARY = (
    *(torch.add, torch.mul, torch.sub, lambda a, b: a / (1 + b * b), lambda a, b: torch.lerp(a, b, b.sigmoid())),
    *(lambda a, b: torch.maximum(a, b + 0.01), lambda a, b: torch.where(a > 0.05, a, b)),
    *(
        lambda a, b: torch.stack(torch.broadcast_tensors(a, b), 1).mean(1),
        lambda a, b: torch.addcmul(a, a, b, value=0.5),
    ),
)
ACROSS = (
    *(lambda a: a.softmax(-1), lambda a: a.log_softmax(-1), lambda a: F.layer_norm(a, a.shape[-1:], eps=0.1)),
    *(lambda a: a - a.mean(-1, keepdim=True), lambda a: F.rms_norm(a, a.shape[-1:], eps=0.1), lambda a: a.softmax(1)),
    *(lambda a: a / (1 + a.var(-1, correction=0, keepdim=True)), lambda a: a / (1 + a.norm(dim=-1, keepdim=True))),
    lambda a: a + F.one_hot((a + torch.arange(a.shape[-1], device=a.device) / 97).argmax(-1), a.shape[-1]),
)


class RandomStep(nn.Module):
    """A list of lines, each a function of some earlier tensors [batch, width]."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.random, self.learned, self.lines = random.Random(seed), nn.ParameterList(), []
        pick = self.random.choice
        usual = pick(WIDTHS[1:])
        self.inputs = [pick((usual, *WIDTHS)) for _ in range(pick((1, 2)))]
        self.states = [pick((usual,) * 6 + WIDTHS) for _ in range(pick((1, 1, 2, 3)))]
        self.widths = [*self.inputs, pick((usual, 4)), *self.states]  # the one between is only carried
        kinds = [self.unary, self.binary, self.binary, self.scaled]
        kinds += pick(([], [self.product], [self.product, self.across, self.joined, self.sliced, self.turned]))
        for _ in range(self.random.randint(1, 9)):
            pick(kinds)(self.recent())
        self.ends = []
        for width in self.states:
            self.binary(self.fitted(self.recent(), width), len(self.inputs) + 1 + len(self.ends))
            self.ends.append(self.add(lambda step, a: a.tanh(), width, len(self.widths) - 1))
        self.product(self.recent())
        self.outputs = [self.recent() for _ in range(pick((1, 2)))]

    def example(self, steps, batch):
        xs = [torch.randn(steps, batch, width) for width in self.inputs]
        carried, *states = (torch.randn(batch, width) for width in self.widths[len(xs) :][: 1 + len(self.states)])
        return xs, {"carried": carried, "changed": tuple(states)}

    def forward(self, x, state):
        tensors = [*x, state["carried"], *state["changed"]]
        for function, operands in self.lines:
            tensors.append(function(self, *(tensors[place] for place in operands)))
        changed = tuple(tensors[place] for place in self.ends)
        return [tensors[place] for place in self.outputs], {"carried": state["carried"], "changed": changed}

    def recent(self):
        return max(self.random.randrange(len(self.widths)) for _ in range(2))

    def add(self, function, width, *operands):
        self.lines.append((function, operands))
        self.widths.append(width)
        return len(self.widths) - 1

    def parameter(self, *shape):
        self.learned.append(torch.randn(shape) / (shape or [1])[-1] ** 0.5)
        return len(self.learned) - 1

    def divisor(self, width):
        return self.random.choice([own for own in (1, 2, 3, 6) if not width % own])

    def fitted(self, a, width):
        return a if self.widths[a] == width else self.product(a, width)

    def unary(self, a):
        function = self.random.choice(UNARY)
        self.add(lambda step, a: function(a), self.widths[a], a)

    def binary(self, a, b=None):
        b, function = self.recent() if b is None else b, self.random.choice(BINARY)
        b = b if self.widths[b] == 1 else self.fitted(b, self.widths[a])
        self.add(lambda step, a, b: function(a, b), self.widths[a], a, b)

    def scaled(self, a):
        groups = self.divisor(width := self.widths[a])
        at = self.parameter(*self.random.choice(((), (groups, 1), (width // groups,), (groups, width // groups))))
        self.add(lambda step, a: (a.unflatten(1, (groups, -1)) * step.learned[at]).flatten(1), width, a)

    def product(self, a, width=None):
        depth, width = self.widths[a], width or self.random.choice(WIDTHS)
        blocks = self.divisor(depth)
        blocks = 1 if width % blocks else blocks
        at, bias = self.parameter(width, depth), self.parameter(width)
        each = self.parameter(blocks, width // blocks, depth // blocks)
        spellings = (
            lambda step, a: F.linear(a, step.learned[at], step.learned[bias]),
            lambda step, a: a @ step.learned[at].T,
            lambda step, a: (step.learned[at] @ a.T).T + step.learned[bias],
            lambda step, a: torch.einsum("bgd,gwd->bgw", a.unflatten(1, (blocks, -1)), step.learned[each]).flatten(1),
            lambda step, a: F.linear(a.reshape(len(a), blocks, -1), step.learned[each][0]).flatten(1),
        )
        return self.add(self.random.choice(spellings), width, a)

    def across(self, a):
        groups, function = self.divisor(self.widths[a]), self.random.choice(ACROSS)
        self.add(lambda step, a: function(a.unflatten(1, (groups, -1))).flatten(1), self.widths[a], a)

    def joined(self, a):
        b = self.recent()
        self.add(lambda step, a, b: torch.cat([a, b], -1), self.widths[a] + self.widths[b], a, b)

    def sliced(self, a):
        parts = self.divisor(self.widths[a])
        part = self.random.randrange(parts)
        spellings = (lambda step, a: a.chunk(parts, 1)[part], lambda step, a: a[:, part::parts])
        self.add(self.random.choice(spellings), self.widths[a] // parts, a)

    def turned(self, a):
        groups = self.divisor(self.widths[a])
        self.add(lambda step, a: a.unflatten(1, (groups, -1)).mT.flatten(1), self.widths[a], a)
