"""The elementary functions, against float64 and at the edges of their domains."""

import math

import pytest
import torch

from ostinato.backends.simd import functions
from ostinato.backends.simd.cell import OPERATIONS
from ostinato.backends.simd.compiler import compiled
from ostinato.backends.simd.memory import Floats, tensor, vectors_in
from ostinato.backends.simd.threads import launcher, write_entry
from ostinato.cells.primitives import PRIMITIVES
from support.cpus import VECTOR_BITS, simd

EXPECTED = {name: getattr(torch, name) for name in ("exp", "expm1", "log", "log1p", "erf", "sqrt", "sigmoid", "tanh")}
EXPECTED |= {"sigmoid_complement": lambda x: torch.sigmoid(-x), "tanh_slope": lambda x: x.cosh() ** -2}
SATURATING = ("sigmoid", "sigmoid_complement", "tanh_slope")


def write_every_function(names):
    def work(args, worker):
        for index, count in vectors_in(0, args.size):
            x = tensor(args.addresses[1]).load(index, count)
            for place, name in enumerate(names):
                tensor(args.addresses[2]).store(place * args.size + index, getattr(functions, name)(x), count)

    write_entry(["size"], work)


def evaluate(x, bits):
    results = x.new_empty(len(EXPECTED), len(x))
    entry = compiled(write_every_function, simd(bits).backend.cpu, x.dtype, tuple(EXPECTED))
    launcher(entry, ["size"], {"size": len(x)}, 2, 1, 1)(0, x.data_ptr(), results.data_ptr())
    return dict(zip(EXPECTED, results, strict=True))


@pytest.mark.parametrize("bits", VECTOR_BITS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_errors_are_a_few_units_in_the_last_place(dtype, bits):
    limits = torch.finfo(dtype)
    sizes = torch.cat([torch.logspace(-36, 36, 20001), torch.linspace(0, 8, 20000), torch.linspace(0, 720, 20000)])
    x = torch.cat([sizes, -sizes]).to(dtype)
    for name, got in evaluate(x, bits).items():
        want = EXPECTED[name](x.double())
        is_normal = (want.abs() > 16 * limits.tiny) & (want.abs() < limits.max)
        # Far out on a tail, the rounding of x itself moves the result by |x| units.
        units = (got / want - 1).abs() / limits.eps / (1 + x.abs() / 4 * (name in SATURATING))
        assert units[is_normal].max() < (12 if name == "erf" else 5), name
        assert (got[want.abs() <= 16 * limits.tiny].abs() <= 17 * limits.tiny).all(), name
        assert torch.equal(got.isinf(), want.to(dtype).isinf()), name
        assert torch.equal(got.isnan(), want.isnan()), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_special_values(dtype):
    x = torch.tensor([0.0, -0.0, -1.0, math.inf, -math.inf, math.nan, 6e4, -6e4], dtype=dtype)
    for name, got in evaluate(x, 512).items():
        want = EXPECTED[name](x.double()).to(dtype)
        torch.testing.assert_close(got, want, equal_nan=True, rtol=4 * torch.finfo(dtype).eps, atol=1e-36, msg=name)


def write_conversion(source, target):
    def work(args, worker):
        for index, count in vectors_in(0, args.size):
            Floats(args.addresses[2], target).store(index, Floats(args.addresses[1], source).load(index, count), count)

    write_entry(["size"], work)


@pytest.mark.parametrize("bits", VECTOR_BITS)
def test_float16_converts_as_in_pytorch(bits):
    """Every value, and every tie with its two neighbours."""
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    ties = torch.cat([(every[1:].float() + every[:-1]) / 2, torch.tensor([65520.0, 1e5, 3e38, 1e-30])])
    singles = torch.cat([every.float(), ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties)])
    for x, dtype in ((every, torch.float32), (singles, torch.float16)):
        entry = compiled(write_conversion, simd(bits).backend.cpu, torch.float32, x.dtype, dtype)
        got = torch.empty_like(x, dtype=dtype)
        launcher(entry, ["size"], {"size": len(x)}, 2, 1, 1)(0, x.data_ptr(), got.data_ptr())
        torch.testing.assert_close(got, x.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_every_primitive_has_code():
    assert OPERATIONS.keys() == {name for name, primitive in PRIMITIVES.items() if not primitive.reduces}
