"""The CPU back end: vector code that llvmlite builds from the cell's graph, run on PyTorch's OpenMP threads."""
