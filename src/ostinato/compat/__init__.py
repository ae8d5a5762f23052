"""What depends on PyTorch's insides: its private names, each in one place, and its threads."""
