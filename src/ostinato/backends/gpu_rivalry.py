"""The calls that PyTorch's operator runs faster than the GPU kernels do."""

# Up to these, a step is one launch where PyTorch's has three. Beyond, cuBLAS's products are as fast as ours on an
# H200, and PyTorch calls it from C++.
MOST_WEIGHTS, MOST_MULTIPLICATIONS = 2**22, 2**27


def cell_advantage(weights: int, batch: int, trains: bool) -> str:
    if trains:
        return "autograd costs PyTorch's cell less than one in Python"
    is_large = weights > MOST_WEIGHTS or weights * batch > MOST_MULTIPLICATIONS
    return "one large step is two library products, which PyTorch starts sooner" if is_large else ""
