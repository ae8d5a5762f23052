"""PyTorch's private names, each in one place."""
