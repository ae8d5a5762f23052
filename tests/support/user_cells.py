"""Layers of any cell and with any option, against a loop over single steps that shares no code with them."""

import math
from dataclasses import dataclass, fields

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import ostinato
from ostinato import cells
from ostinato.backends.masks import mask_bits, mix
from ostinato.engine.choice import chosen
from ostinato.testing.accuracy import error_limit, is_accurate, relative_error
from support.cases import CREDIBLE_BASELINE, LOOP, as_tuple, rnn_tf32
from support.variants import VARIANTS


@ostinato.cell(gates=2, states=1, vectors=("gain",))
def minimal_gated(x, r, state, *, gain):
    (h,) = state
    z = torch.sigmoid(x[0] + r[0])
    return ((1 - z) * h + z * torch.tanh(x[1] + gain * r[1]),)


@ostinato.cell(gates=3, states=3, vectors=("bias_c", "unused"))
def lopsided(x, r, state, *, bias_c, unused):
    """It ignores a product, a whole gate, a state and a vector, and one state is the same for every unit."""
    h = torch.tanh(x[0] + r[0]) * torch.sigmoid(x[1]) + 0.5 * state[1]
    return h, (h * bias_c).mean(-1, keepdim=True).expand_as(h), h / (1 + h.std(-1, keepdim=True))


# The formulas of the papers. `x` and `r` are [gates, hidden].


def peephole_lstm(x, r, state, peephole_i, peephole_f, peephole_o):
    a, c = x + r, state[1]
    c = (a[1] + peephole_f * c).sigmoid() * c + (a[0] + peephole_i * c).sigmoid() * a[2].tanh()
    return (a[3] + peephole_o * c).sigmoid() * c.tanh(), c


def coupled_lstm(x, r, state):
    a = x + r
    c = (-a[0]).sigmoid() * state[1] + a[0].sigmoid() * a[1].tanh()
    return a[2].sigmoid() * c.tanh(), c


def light_gru(x, r, state):
    a = x + r
    return (torch.lerp(a[1].clamp(min=0), state[0], a[0].sigmoid()),)


def slstm(x, r, state):
    """Without the stabiliser, which only scales c and n."""
    a, (_, c, n, m) = x + r, state
    c = a[1].sigmoid() * c * m.exp() + a[0].exp() * a[2].tanh()
    total = a[1].sigmoid() * n * m.exp() + a[0].exp()
    m = torch.where(n == 0, a[0], torch.maximum(a[1].sigmoid().log() + m, a[0]))
    return a[3].sigmoid() * c / total, c / m.exp(), total / m.exp(), m


def layer_norm_lstm(x, r, state, **vectors):
    def normalised(value, k):
        centred = value - value.mean()
        return centred / (centred.square().mean() + 1e-5).sqrt() * vectors[f"gain_{k}"] + vectors[f"shift_{k}"]

    a = x + r
    c = normalised(a[1], "f").sigmoid() * state[1] + normalised(a[0], "i").sigmoid() * normalised(a[2], "g").tanh()
    return normalised(a[3], "o").sigmoid() * (normalised(c, "c") if "gain_c" in vectors else c).tanh(), c


SHIPPED = {each.__name__: each for each in (peephole_lstm, coupled_lstm, light_gru, slstm, layer_norm_lstm)}
SHIPPED["gate_norm_lstm"] = layer_norm_lstm
DEFINITIONS = {name: getattr(cells, name) for name in (*SHIPPED, "LSTM", "GRU")}
DEFINITIONS |= {"minimal_gated": minimal_gated, "lopsided": lopsided}


@dataclass(frozen=True)
class CellCase:
    cell: str  # in capitals for a built-in module
    hidden_size: int = 12
    input_size: int = 7
    batch: int = 3
    steps: int = 5
    dtype: torch.dtype = torch.float32
    tf32: bool = False
    layout: str = "dense"  # or "both" (lengths and resets), or "packed"
    num_layers: int = 1
    bidirectional: bool = False
    batch_first: bool = False
    bias: bool = True
    proj_size: int = 0
    reverse: bool = False
    heads: int = 1
    recurrent_dropout: float = 0.0
    zoneout: float = 0.0
    all_states: bool = False
    initial_states: bool = True
    trains: bool = True  # if not, in evaluation mode and without gradients
    device: str = "cpu"

    def __str__(self):
        changed = [field.name for field in fields(self)[1:] if getattr(self, field.name) != field.default]
        return ",".join([self.cell, *(f"{name}={getattr(self, name)}" for name in changed)]).replace("torch.", "")

    def build(self):
        names = (
            "num_layers",
            "bidirectional",
            "batch_first",
            "bias",
            "reverse",
            "heads",
            "recurrent_dropout",
            "zoneout",
        )
        options = {name: getattr(self, name) for name in names + ("proj_size",) * (self.proj_size > 0)}
        if self.cell.isupper():
            return getattr(ostinato, self.cell)(self.input_size, self.hidden_size, **options)
        return ostinato.Recurrent(DEFINITIONS[self.cell], self.input_size, self.hidden_size, **options)


class CellTrial:
    def __init__(self, case):
        torch.manual_seed(0)
        self.case, self.definition, self.directions = case, DEFINITIONS[case.cell], 1 + case.bidirectional
        self.module = case.build().train(case.trains)
        with torch.no_grad():
            for name, weight in self.module.named_parameters():
                weight += 0.2 * torch.randn_like(weight) * name.startswith(self.definition.vectors)
        self.module.to(case.device, case.dtype)
        self.widths = [case.proj_size or case.hidden_size] + [case.hidden_size] * (self.definition.states - 1)
        self.state_shape = (case.num_layers * self.directions, case.batch)
        self.x = torch.randn(case.steps, case.batch, case.input_size).to(case.device, case.dtype)
        self.initial = [(torch.rand(*self.state_shape, width) + 0.25).to(self.x) for width in self.widths]
        self.lengths = torch.full((case.batch,), case.steps)
        if case.layout != "dense":
            self.lengths = torch.randint(1, case.steps + 1, (case.batch,))
            self.lengths[0], self.lengths[1] = int(case.layout == "packed"), case.steps
        self.resets = (torch.rand(case.steps, case.batch) < 0.25) & (case.layout == "both")
        self.x[torch.arange(case.steps)[:, None] >= self.lengths] = torch.nan

    def _with_gradients(self, forward, x, initial, weights):
        """The results of `forward(x, initial)`, and the gradients of a random sum of them."""
        leaves = {
            "x": x.clone(),
            **{f"state {k}": own.clone() for k, own in enumerate(initial) if self.case.initial_states},
        }
        x, *initial = (leaf.requires_grad_() for leaf in leaves.values())
        torch.manual_seed(1)
        with torch.set_grad_enabled(self.case.trains):
            results = forward(x, initial)
        found = {f"result {index}": result for index, result in enumerate(results)}
        if self.case.trains:
            generator, leaves = torch.Generator().manual_seed(2), leaves | weights
            given = [torch.randn(own.shape, generator=generator).to(self.case.dtype).to(own) for own in results]
            gradients = torch.autograd.grad(results, list(leaves.values()), given, materialize_grads=True)
            found |= zip(leaves, gradients, strict=True)
        return found

    def run(self, choice, module=None):
        case, module = self.case, self.module if module is None else module

        def laid_out(steps):
            return steps.transpose(0, 1).contiguous() if case.batch_first else steps

        def forward(x, initial):
            hx = (initial[0] if case.cell == "GRU" else tuple(initial)) if initial else None
            options = {"return_all_states": case.all_states}
            if case.layout == "packed":
                y, states = module(pack_padded_sequence(x, self.lengths, enforce_sorted=False), hx, **options)
                return pad_packed_sequence(y)[0], *as_tuple(states)
            if case.layout == "both":
                options |= {"lengths": self.lengths, "resets": laid_out(self.resets).to(x.device)}
            y, states = module(laid_out(x), hx, **options)
            return laid_out(y), *as_tuple(states)

        with chosen(choice), rnn_tf32(case.tf32):
            return self._with_gradients(forward, self.x, self.initial, dict(self.module.named_parameters()))

    def expected(self):
        weights = {name: own.detach().cpu().double().requires_grad_() for name, own in self.module.named_parameters()}
        x, *initial = (tensor.cpu().double() for tensor in (self.x, *self.initial))
        return self._with_gradients(lambda *data: self._loop(*data, weights), x.nan_to_num(), initial, weights)

    def _masks(self):
        """Drawn as the layer draws them: the factors of recurrent dropout, and the seed of zoneout."""
        case, factors = self.case, torch.ones(*self.state_shape, self.widths[0], dtype=torch.float64)
        if case.recurrent_dropout and case.trains:
            keeps = torch.rand(factors.shape, device=case.device).cpu() >= case.recurrent_dropout
            factors = keeps * factors / (1 - case.recurrent_dropout)
        return factors, torch.randint(2**62, (1,), device=case.device).cpu()

    def _loop(self, x, initial, weights):
        case, (factors, seed), finals, histories = self.case, self._masks(), [], []
        initial = initial or [x.new_zeros(*self.state_shape, width) for width in self.widths]
        for layer in range(case.num_layers):
            for direction in range(self.directions):
                slot, suffix = len(finals), f"_l{layer}" + "_reverse" * direction
                own = {name.removesuffix(suffix): weight for name, weight in weights.items() if name.endswith(suffix)}
                units = torch.arange(case.hidden_size) + direction * case.hidden_size
                states, steps = [state[slot] for state in initial], [None] * case.steps
                is_reversed = direction or case.reverse
                for t in range(case.steps)[:: -1 if is_reversed else 1]:
                    start = min(t + is_reversed, case.steps - 1)
                    restarts = (self.resets[start] & (t + is_reversed < self.lengths))[:, None]
                    active, old = (t < self.lengths)[:, None], [state * ~restarts for state in states]
                    new = torch.vmap(self._step, (0, 0, 0, None))(x[t], old, factors[slot], own)
                    bits = mask_bits(mix, seed, 2**30 + layer, t, torch.arange(case.batch)[:, None], units)
                    if case.zoneout:
                        share = (bits < round(case.zoneout * 2**32)).double() if case.trains else case.zoneout
                        new = [share * before + (1 - share) * after for before, after in zip(old, new, strict=True)]
                    states = [torch.where(active, *pair) for pair in zip(new, states, strict=True)]
                    steps[t] = [state * active for state in states]
                finals.append(states)
                histories.append([torch.stack(state) for state in zip(*steps, strict=True)])
            x = torch.cat([history[0] for history in histories[-self.directions :]], 2)
        states = zip(*(histories if case.all_states else finals), strict=True)
        return x, *(torch.stack(state, int(case.all_states)) for state in states)

    def _step(self, x, state, factors, weights):
        """Of one sequence."""
        case, gates = self.case, self.definition.gates
        blocks = weights["weight_hh"].view(gates, case.heads, case.hidden_size // case.heads, -1)
        r = torch.einsum("ghij,hj->ghi", blocks, (state[0] * factors).view(case.heads, -1)).flatten()
        x, r = weights["weight_ih"] @ x + weights.get("bias_ih", 0), r + weights.get("bias_hh", 0)
        vectors = {name: weights[name] for name in self.definition.vectors}
        h, *others = SHIPPED.get(case.cell, self.definition)(x.view(gates, -1), r.view(gates, -1), state, **vectors)
        return weights["weight_hr"] @ h if case.proj_size else h, *others

    def errors(self, results):
        expected = self.expected()
        assert results.keys() == expected.keys()
        return {name: relative_error(results[name].cpu(), expected[name]) for name in expected}

    def check(self, choice, module=None):
        """The accuracy rule, with the loop as the baseline of the kernels."""
        errors, limit = self.errors(self.run(choice, module)), error_limit(self.case.dtype, tf32=self.case.tf32)
        if max(errors.values()) >= limit:
            baseline = self.errors(self.run(LOOP)) if choice != LOOP else dict.fromkeys(errors, math.inf)
            precision = {"dtype": self.case.dtype, "tf32": self.case.tf32}
            excuses = {name: own if own < CREDIBLE_BASELINE * limit else math.inf for name, own in baseline.items()}
            wrong = {name: own for name, own in errors.items() if not is_accurate(own, excuses[name], **precision)}
            assert not wrong, f"{self.case}: {wrong}, baseline {baseline}"


def kernel_cases(device):
    """(variant, case): every family, with each new path in a step: vectors, masks, histories and reductions."""
    variants = {str(variant): variant for variant in VARIANTS}
    ragged = {"layout": "both", "bidirectional": True}
    every_option = {"layout": "both", "reverse": True, "zoneout": 0.3, "recurrent_dropout": 0.3, "all_states": True}
    cases = [
        ("warp_fused", "lopsided", ragged),
        ("warp", "GRU", every_option),
        ("triton_persistent", "peephole_lstm", every_option | {"dtype": torch.bfloat16}),
        ("triton_stepwise_library", "layer_norm_lstm", {"layout": "packed"}),
        ("mma_block_48_units", "lopsided", ragged),
        ("mma_cluster_32_units", "layer_norm_lstm", ragged),
        ("mma_cluster_48_units", "lopsided", {"layout": "packed", "reverse": True}),
        ("mma_cluster_16_units", "LSTM", every_option),
        ("mma_cluster_fused", "slstm", {"initial_states": False, "all_states": True}),
        ("mma_cluster_several_tiles", "layer_norm_lstm", {"dtype": torch.float16, "heads": 4}),
        ("mma_grid_in_clusters", "minimal_gated", every_option | {"tf32": True}),
        ("mma_grid_projection", "LSTM", {"layout": "both", "reverse": True, "all_states": True}),
        ("hopper_wide_unfused", "peephole_lstm", every_option | {"tf32": True}),
        ("hopper_wide", "minimal_gated", {"tf32": True, "layout": "packed", "all_states": True}),
    ]
    for name, cell, options in cases:
        variant = variants[name]
        sizes = {size: getattr(variant, size) for size in ("hidden_size", "input_size", "batch", "steps", "proj_size")}
        yield variant, CellCase(cell, **sizes, **options, device=device)
