"""The products outside the time loop, with and without the copies that make them faster."""

import ctypes
from itertools import chain
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ostinato.backends import blas
from ostinato.backends.gemm import INPUT_GRADIENT, INPUT_PRODUCT, WEIGHT_GRADIENT
from ostinato.backends.replay import RUNS_BEFORE_RECORDING, Replays
from ostinato.testing.accuracy import relative_error

SIZES = st.integers(1, 13)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(SIZES, SIZES, SIZES, st.tuples(*[st.booleans()] * 5), st.integers(0, 4))
def test_copying_changes_neither_the_result_nor_its_neighbours(rows, width, depth, flags, margin):
    transpose_left, transpose_right, accumulate, pads, turns = flags
    generator = torch.Generator().manual_seed(0)

    def view(height, length):
        whole = torch.full((height, length + 2 * margin), torch.nan)
        return whole[:, margin : margin + length].normal_(generator=generator)

    left = view(*(rows, depth)[:: -1 if transpose_left else 1])
    right = view(*(depth, width)[:: -1 if transpose_right else 1])
    out = view(rows, width)
    want = (left.T if transpose_left else left) @ (right.T if transpose_right else right) + out * accumulate
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(blas.GAIN_PER_MULTIPLY, "tf32", 1e3 * pads)
        monkeypatch.setattr(blas, "_repays_turning", lambda out, multiplies: turns and out.shape[0] > out.shape[1])
        blas.matmul(out, left, right, "tf32", transpose_left, transpose_right, accumulate)
    torch.testing.assert_close(out, want)
    assert out._base.isnan().sum() == 2 * margin * rows


@pytest.mark.parametrize("transpose_right", [False, True])
@pytest.mark.parametrize("copies", [False, True])
def test_bound_products_read_their_left_factors_afresh(transpose_right, copies, monkeypatch):
    monkeypatch.setattr(blas, "_repays_transposing", lambda *arguments: copies)
    torch.manual_seed(0)
    out, lefts, right = torch.empty(3, 8), torch.empty(2, 3, 8), torch.randn(8, 8)
    (bound,) = blas.bind_matmuls([(out, lefts.unbind(), right)], "tf32", transpose_right)
    for left, multiply in zip(lefts, bound, strict=True):
        left.normal_()
        multiply()
        torch.testing.assert_close(out, left @ (right.T if transpose_right else right))


@pytest.mark.parametrize(
    ("rows", "width", "depth", "turns"),
    [(1536, 384, 20_000, True), (384, 1536, 20_000, False), (1536, 384, 500, False), (768, 192, 10**6, False)],
)
def test_only_large_products_that_fill_their_tiles_badly_are_turned(rows, width, depth, turns):
    assert blas._repays_turning(torch.empty(rows, width), rows * width * depth) == turns


@pytest.mark.gpu
@pytest.mark.parametrize("width", [301, 384])
def test_a_turned_product_on_a_replay(width):
    """Small integers are exact in TF32."""
    replays = Replays()

    def product(left, right):
        blas.matmul(out := left.new_empty(1530, width), left[:, 5:1535], right, "tf32", transpose_left=True)
        return out

    for _ in range(RUNS_BEFORE_RECORDING + 2):
        left, right = (torch.randint(-3, 4, (50_000, size), device="cuda").float() for size in (1544, width))
        out = replays.run(product, left, right)
        assert torch.equal(out.double(), left[:, 5:1535].double().T @ right.double())
    assert replays.replays and blas._repays_turning(out, out.numel() * len(left))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_long_sum_is_rounded_once(dtype):
    """On an H200 cuBLAS splits this contraction, and left to itself rounds each part."""
    left, right = (torch.randn(rows, 1943, device="cuda", dtype=dtype) for rows in (10764, 15))
    blas.matmul(out := left.new_empty(10764, 15), left, right, "half", transpose_right=True)
    exact = left.double() @ right.double().T
    assert relative_error(out, exact) < 1.02 * relative_error(exact.to(dtype), exact)


@pytest.mark.gpu
def test_pytorchs_handle_is_left_as_it_was():
    def math_mode():
        blas._cublas().cublasGetMathMode(handle, ctypes.byref(mode := ctypes.c_int()))
        return mode.value

    handle, square = ctypes.c_void_p(torch.cuda.current_blas_handle()), torch.ones(64, 64, device="cuda").half()
    before = math_mode()
    blas.matmul(out := torch.empty_like(square), square, square, "half")
    assert math_mode() == before
    assert (out == 64).all()


class OnGpu(torch.Tensor):
    is_cuda = True


@pytest.fixture
def workspaces(monkeypatch):
    """The address and size that cuBLAS would get in each call whose result is `OnGpu`."""
    given = []
    handle = SimpleNamespace(multiply=lambda gemm, stream, address, size, *others: given.append((address, size)))
    for name, result in {"_has_cublas": True, "_gemm": None, "current_stream": 0, "_handle": handle}.items():
        monkeypatch.setattr(blas, name, lambda *arguments, result=result: result)
    return given


@pytest.mark.parametrize(
    ("depth", "form", "mebibytes"),
    [(1025, WEIGHT_GRADIENT, 32), (2560, INPUT_GRADIENT, 32), (1024, WEIGHT_GRADIENT, 1), (2560, INPUT_PRODUCT, 1)],
)
def test_only_a_long_sum_of_backward_gets_the_full_workspace(workspaces, depth, form, mebibytes):
    left = torch.zeros((depth, 4) if form.transposes_left else (4, depth))
    right = torch.zeros((8, depth) if form.transposes_right else (depth, 8))
    blas.matmul(torch.zeros(4, 8).as_subclass(OnGpu), left, right, "tf32", *form)
    assert [size for _, size in workspaces] == [mebibytes << 20]


def test_both_directions_of_a_scan_share_one_workspace(workspaces):
    directions = [(torch.zeros(4, 8).as_subclass(OnGpu), torch.zeros(2, 4, 2560), torch.zeros(2560, 8)) for _ in "ab"]
    for multiply in chain(*blas.bind_matmuls(directions, "tf32", False)):
        multiply()
    assert workspaces == [(workspaces[0][0], 32 << 20)] * 4
