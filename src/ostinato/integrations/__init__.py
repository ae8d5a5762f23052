"""Working under PyTorch's compilers, exporters and function transforms."""
