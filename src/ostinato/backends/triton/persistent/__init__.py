"""The persistent scan in plain Triton, for any GPU and the interpreter."""
