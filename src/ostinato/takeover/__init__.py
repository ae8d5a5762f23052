"""`ostinato.enable`: Ostinato's kernels under PyTorch's own operators."""
